"""Tokenizers that are read without Transformers, which is their oracle."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
import transformers
from frontend.families import PROSE, load_both, save_byte_level
from support import GPT2, GRANITE, SMOL

from octavo.checkpoint.source import Source
from octavo.frontend import direct
from octavo.frontend.tokenizer import FILES, Tokenizer
from octavo.models.registry import FAMILIES, WRAPPERS

END = "<|endoftext|>"
TEXT = f"{PROSE} I'LL pay  12345 for Ko\u0308ln .\r\n\t²½ a </s> b <s>{END}quayside <think>\n"
CLASSES = ["PreTrainedTokenizerFast", "TokenizersBackend", "GPT2Tokenizer", "Qwen2TokenizerFast"]
SHOWN = ("model_max_length", "padding_side", "truncation_side", "chat_template")

FIRST_TOKEN = """
import sys
from octavo import LLM, SamplingParams
from octavo.cli.main import main

main(["generate", sys.argv[1], "Hi", "--max-tokens", "1", "--kv-cache-dtype", "fp8"])
print(sorted({"jax", "torch", "transformers"} & sys.modules.keys()))
LLM(sys.argv[1]).chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=1))
print(sorted({"jax", "torch", "transformers"} & sys.modules.keys()))
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The text of a `tokenizer.json`, and its config."""
    folder = save_byte_level(tmp_path_factory.mktemp("direct"))
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens([END])
    return backend.to_str(), json.loads((folder / "tokenizer_config.json").read_text())


@pytest.fixture
def save(saved, tmp_path):
    def write(name, kind="llama", change=lambda definition: None, files=(), **config):
        definition = json.loads(saved[0])
        definition["normalizer"] = {"type": "NFC"} if "Qwen" in str(name) else None
        change(definition)
        config = saved[1] | {"tokenizer_class": name} | config
        written = {"tokenizer.json": definition, "tokenizer_config.json": config, **dict(files)}
        for file, value in (written | {"config.json": {"model_type": kind}}).items():
            (tmp_path / file).parent.mkdir(exist_ok=True)
            (tmp_path / file).write_text(value if isinstance(value, str) else json.dumps(value))
        return tmp_path

    return write


def is_direct(tokenizer):
    return isinstance(tokenizer._inner, direct.DirectTokenizer)


def steps(definition):
    """Less what changes no id: an empty affix for none, and a frame that adds nothing."""
    found = json.loads(definition)
    found["model"] = {key: value or None for key, value in found["model"].items()}
    if (found["post_processor"] or {}).get("special_tokens") == {}:
        found["post_processor"] = None
    return found


def check(tokenizer, oracle):
    for framed in (True, False):
        ids = oracle.encode(TEXT, add_special_tokens=framed)
        assert tokenizer.encode(TEXT, framed) == ids
        assert tokenizer.decode(ids) == oracle.decode(ids, clean_up_tokenization_spaces=False)
    assert steps(tokenizer.definition()) == steps(oracle.backend_tokenizer.to_str())
    added = oracle.added_tokens_decoder
    assert tokenizer.special == {*oracle.all_special_ids, *(i for i in added if added[i].special)}
    assert tokenizer.token_for("eos_token") == oracle.eos_token_id
    assert tokenizer.token_for("bos_token") == oracle.bos_token_id
    assert tokenizer.size == len(oracle)
    shown = {key: getattr(oracle, key) for key in SHOWN} | oracle.special_tokens_map
    assert tokenizer.info() == shown | {"tokenizer_class": type(oracle).__name__}


@pytest.mark.parametrize("name", [SMOL, GPT2, GRANITE])
def test_published_tokenizers_are_read_directly(name):
    files = Source(name).find_all(FILES)
    tokenizer = Tokenizer(name, files)
    check(tokenizer, transformers.AutoTokenizer.from_pretrained(files[0].parent))
    assert is_direct(tokenizer)


@pytest.mark.parametrize("name", [*CLASSES, None, "LlamaTokenizer"])
def test_every_family_gets_the_class_that_transformers_gives_it(save, name):
    taken = 0
    for kind in [*FAMILIES, *WRAPPERS]:
        folder = save(name, kind)
        if direct.load(list(folder.iterdir())) is not None:
            check(*load_both(folder))
            taken += 1
    assert taken >= (25 if name in CLASSES else 1)


def listed(definition, **changes):
    """The added tokens as a config lists them, with changes to the second."""
    tokens = {str(each.pop("id")): each for each in json.loads(definition)["added_tokens"]}
    list(tokens.values())[1].update(changes)
    return tokens


def model_with(**options):
    return lambda definition: definition["model"].update(options)


def step(**changes):
    return lambda definition: definition.update(changes)


CUT = {"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Left"}
NAMED = "additional_chat_templates/tool_use.jinja"
SAME = [
    {"add_bos_token": False, "add_eos_token": True},
    {"add_bos_token": True, "change": step(post_processor=None)},
    {"unk_token": None, "pad_token": "<s>", "additional_special_tokens": ["[INST]"]},
    {"padding_side": "left", "model_max_length": None, "clean_up_tokenization_spaces": True},
    {"change": step(decoder=None, pre_tokenizer={"type": "Whitespace"})},
    {"chat_template": "a"},
    {"chat_template": "a", "files": {"chat_template.jinja": "b"}},
    {"chat_template": "a", "files": {NAMED: "c"}},
    {"files": {"chat_template.jinja": "b", NAMED: "c"}},
]
OTHER = [
    {"add_prefix_space": True},
    {"split_special_tokens": True},
    {"pad_token": "<new>"},
    {"eos_token": "<think>"},
    {"image_token": "<new>"},
    {"extra_special_tokens": ["<new>"]},
    {"extra_special_tokens": {"image_token": "[INST]"}},
    {"eos_token": {"__type": "AddedToken", "content": "</s>", "lstrip": True}},
    {"chat_template": [{"name": "default", "template": "a"}]},
    {"files": {"special_tokens_map.json": {"eos_token": "<|im_end|>"}}},
    {"files": {"added_tokens.json": {"<new>": 999}}},
    {"change": step(truncation=CUT)},
    {"change": lambda definition: definition["added_tokens"].reverse()},
    {"change": step(normalizer={"type": "Lowercase"})},
    {"change": model_with(ignore_merges=True)},
    {"change": lambda definition: definition["added_tokens"][1].update(lstrip=True)},
]


@pytest.mark.parametrize("name", CLASSES[1:])
@pytest.mark.parametrize("settings", SAME + OTHER, ids=lambda each: "-".join(each))
def test_no_setting_is_lost(save, name, settings):
    tokenizer, oracle = load_both(save(name, **settings))
    check(tokenizer, oracle)
    assert is_direct(tokenizer) or settings in OTHER


@pytest.mark.parametrize("name", CLASSES[1:])
@pytest.mark.parametrize("changes", [{}, {"lstrip": True}, {"content": "<new>"}], ids=str)
def test_the_configs_added_tokens_win_over_older_files(save, saved, name, changes):
    older = {"special_tokens_map.json": {"eos_token": "<|im_end|>"}}
    folder = save(name, files=older, added_tokens_decoder=listed(saved[0], **changes))
    tokenizer, oracle = load_both(folder)
    check(tokenizer, oracle)
    assert is_direct(tokenizer) == (not changes)


def test_transformers_tokenizer_takes_over_once_it_is_asked_for(save):
    tokenizer, oracle = load_both(folder := save("GPT2Tokenizer"))
    shutil.rmtree(folder)
    messages = [{"role": "user", "content": "Hi"}]
    tokenizer.use_template("{{ eos_token }}")
    assert tokenizer.render_chat(messages) == "</s>"
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: tokenizer.hf, range(2))
    assert first is second
    assert type(first) is type(oracle)
    assert first.encode(TEXT) == oracle.encode(TEXT)
    assert tokenizer.hf.apply_chat_template(messages, tokenize=False) == "</s>"
    tokenizer.hf.eos_token = END
    assert tokenizer.render_chat(messages) == END


def test_the_first_token_needs_no_heavy_import():
    done = subprocess.run([sys.executable, "-c", FIRST_TOKEN, SMOL], capture_output=True, text=True)
    assert done.stdout.splitlines()[-2:] == ["[]", "['transformers']"], done.stderr
