import errno
import json
import random
import tempfile

import pytest
import transformers
from frontend.families import PROSE, load_both, save_byte_level, save_sentencepiece
from support import GPT2, load

from octavo import SamplingParams
from octavo.checkpoint.source import Source
from octavo.frontend import windows
from octavo.frontend.tokenizer import FILES, Tokenizer
from octavo.spec.errors import OctavoError, RequestError

RUNS = ["a", "1", "1,", " ", "\n ", "-", "abc", "語", "😀", "</s>", "<|im_end|> ", PROSE]


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(windows, "WINDOW", 1024)
    monkeypatch.setattr(windows, "_MARGIN", 128)


def long_text(seed):
    draw = random.Random(seed)
    units = draw.choices(RUNS, k=8)
    return "".join(unit * (1 + draw.randrange(2000) // len(unit)) for unit in units)


def check_windows(tokenizer, oracle, text):
    assert tokenizer.encode(text) == oracle.encode(text, verbose=False)
    oracle.truncation_side = "left"
    for count in (2, 40, 700):
        expected = oracle.encode(text, truncation=True, max_length=count)
        assert tokenizer.encode_cut(text, count, "left")[0] == expected


@pytest.mark.usefixtures("small_windows")
def test_windows_give_the_ids_of_the_whole_text(both):
    for seed in range(10):
        check_windows(*both, long_text(seed))


@pytest.mark.usefixtures("small_windows")
def test_windows_give_the_ids_of_a_real_vocabulary(gpt2):
    oracle = transformers.AutoTokenizer.from_pretrained(GPT2)
    for seed in range(10, 15):
        check_windows(gpt2._offline.frontend.tokenizer, oracle, long_text(seed))


def test_truncation_keeps_the_start_token(both):
    tokenizer, oracle = both
    whole = oracle.encode(PROSE)
    assert tokenizer.encode_cut(PROSE, 4, "left") == ([oracle.bos_token_id, *whole[-3:]], True)
    assert tokenizer.encode_cut(PROSE, 1, "left") == ([oracle.bos_token_id], True)
    assert tokenizer.encode_cut(PROSE, len(whole), "left") == (whole, False)


@pytest.mark.parametrize("unit", ["1,", PROSE], ids=["digits", "prose"])
def test_no_more_is_tokenized_than_can_matter(both, monkeypatch, unit):
    tokenizer, sizes, reserved = both[0], [], []
    plain = tokenizer._plain
    monkeypatch.setattr(tokenizer, "_plain", lambda text: sizes.append(len(text)) or plain(text))
    text = unit * (2**24 // len(unit))
    assert len(tokenizer.encode_cut(text, 100, "left", reserve=reserved.append)[0]) == 100
    assert tokenizer.encode_within(text, 8192, reserve=reserved.append) is None
    assert sum(sizes) < 2**17
    assert max(reserved) < 2**28


def test_a_budget_can_refuse_before_any_work(both, monkeypatch):
    def refuse(size):
        raise MemoryError

    monkeypatch.setattr(both[0], "_plain", None)
    with pytest.raises(MemoryError):
        both[0].encode_within(PROSE, 10, reserve=refuse)
    messages = [{"role": "user", "content": "Hi"}]
    with pytest.raises(MemoryError):
        both[0].render_chat(messages, chat_template="{{ 1 / 0 }}", reserve=refuse)


def test_a_prompt_far_beyond_the_context_is_refused_uncounted(gpt2):
    with pytest.raises(RequestError, match="has over 1024 tokens"):
        gpt2.generate("1," * 8_000_000)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tokenizer_class": "PreTrainedTokenizerFast", "model_type": "unigram"},
        {"tokenizer_class": "PreTrainedTokenizerFast", "add_dummy_prefix": False},
        {"tokenizer_class": "PreTrainedTokenizerFast", "remove_extra_whitespaces": True},
        {"byte_fallback": False, "user_defined_symbols": ["\n", "▁▁▁"]},
    ],
    ids=str,
)
def test_a_sentencepiece_model_alone_gives_the_texts_of_transformers(tmp_path, settings):
    tokenizer, oracle = load_both(save_sentencepiece(tmp_path, **settings))
    start = oracle.encode("The ferry")
    assert tokenizer.encode(PROSE) == oracle.encode(PROSE)
    for answer in (oracle.encode(PROSE), *([token] for token in range(len(oracle)))):
        text = b"".join(map(tokenizer.token_bytes, answer)).decode(errors="replace")
        assert oracle.decode(start) + text == oracle.decode(start + answer)


def test_a_damaged_sentencepiece_model_is_named(tmp_path):
    (save_sentencepiece(tmp_path) / "tokenizer.model").write_bytes(b"<html>")
    with pytest.raises(OctavoError, match="not a SentencePiece model"):
        load_both(tmp_path)


def test_a_chat_with_tools_takes_the_template_for_them(tmp_path):
    hf = load_both(save_byte_level(tmp_path))[1]
    hf.chat_template = {"default": "plain", "tool_use": "with tools"}
    hf.save_pretrained(tmp_path)
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "vocab_size": 512}
    config |= {"n_layer": 1, "n_embd": 32, "n_head": 2, "n_positions": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    messages, params = [{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=1)
    with load(tmp_path, load_format="dummy") as llm:
        assert llm.chat(messages, params)[0].prompt == "plain"
        assert llm.chat(messages, params, tools=[{"type": "function"}])[0].prompt == "with tools"


@pytest.mark.parametrize("own", [None, "the tokenizer's"])
def test_the_processors_template_serves_a_tokenizer_that_has_none(folder, tmp_path, own):
    hf = load_both(folder)[1]
    hf.chat_template = own
    hf.save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text('{"chat_template": "the processor\'s"}')
    tokenizer = Tokenizer("small", Source(str(tmp_path)).find_all(FILES))
    assert tokenizer.render_chat([{"role": "user", "content": "Hi"}]) == (own or "the processor's")


def test_a_full_temporary_folder_costs_nothing_or_one_line(folder, monkeypatch):
    def full(*arguments, **settings):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("pathlib.Path.write_bytes", full)
    assert load_both(folder)[0].encode("a")
    monkeypatch.setattr(tempfile, "mkdtemp", full)
    with pytest.raises(OctavoError, match=r"^cannot .*No space left on device.*TMPDIR.*\Z"):
        load_both(folder)[0].hf.encode("a")
