"""Every flag of vLLM's works, is listed as without effect, or is refused by name."""

import configparser
import functools
import importlib
import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import greedy, load

import octavo
from octavo import OctavoError
from octavo.cli.main import main
from octavo.cli.parser import Parser
from octavo.server.batch.settings import settings_of
from octavo.server.core.options import ApiOptions
from octavo.spec import vllm_flags
from octavo.spec.flags import Flags, flag
from octavo.spec.options import EngineOptions
from octavo.spec.values import integer

VLLM = configparser.ConfigParser(allow_no_value=True, delimiters=["\0"])
VLLM.optionxform = str
VLLM.read(Path(__file__).with_name("vllm-0.32-flags.txt"))
SECRET = "hf_s3cret"


class FoundError(Exception):
    pass


@functools.cache
def parser_of(command):
    """The parser that the command itself makes."""

    def stop(parser, argv):
        raise FoundError(parser)

    module = importlib.import_module("octavo.cli." + re.sub("[ -]", "_", command))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(FoundError) as found:  # noqa: PT012
        patch.setattr(Parser, "read", stop)
        module.run(f"octavo {command}", [])
    return found.value.args[0]


def engine(line, command="serve"):
    words = shlex.split(line) if isinstance(line, str) else line
    return next(each for each in parser_of(command).read(words) if isinstance(each, EngineOptions))


def refusal(line, command="serve"):
    with pytest.raises(OctavoError) as raised:
        engine(line, command)
    return str(raised.value)


@pytest.mark.parametrize("command", ["serve", "bench latency", "bench throughput", "bench serve"])
def test_every_flag_is_known_with_its_number_of_values(command):
    lines = [*VLLM[command], *(VLLM["engine"] if command != "bench serve" else ())]
    entries = " ".join(lines).split()
    assert len(entries) > 100
    for entry in entries:
        name, _, values = entry.partition("=")
        try:
            parser_of(command).read(
                [name, *["2"] * {"": 0, "X": 1, "X...": 2}[values], "--model=m"]
            )
            error = ""
        except OctavoError as raised:
            error = str(raised)
        assert not re.search("unknown|argument", error), entry
        assert not error or re.search(r"^--\w|no model|cannot read 2", error), error


@pytest.mark.parametrize(
    ("line", "options", "ignored"),
    [
        (
            "--tokenizer_mode mistral --config_format mistral --load_format mistral -tp 2 "
            "--tool-call-parser mistral --enable-auto-tool-choice "
            """--limit-mm-per-prompt '{"image":10}'""",
            {"tensor_parallel_size": 2},
            "--tokenizer-mode --config-format --limit-mm-per-prompt",
        ),
        (
            "-tp 8 -ep -dp 1 --language-model-only --reasoning-parser qwen3 --mm-encoder-tp-mode "
            "data --mm-processor-cache-type shm --max-model-len 262144 "
            "--limit-mm-per-prompt.video 0",
            {"tensor_parallel_size": 8, "max_model_len": 262144},
            "--enable-expert-parallel --data-parallel-size --language-model-only "
            "--mm-encoder-tp-mode --mm-processor-cache-type --limit-mm-per-prompt",
        ),
        (
            "--runner generate --model-impl transformers -O3 --no-async-scheduling "
            "--kernel-config.enable_flashinfer_autotune=False -cc.pass_config.fuse_allreduce_rms "
            "true --cudagraph-capture-sizes 1 2 4 --device-memory-utilization 0.8",
            {"gpu_memory_utilization": 0.8, "runner": "generate"},
            "--model-impl --compilation-config --no-async-scheduling "
            "--cudagraph-capture-sizes --kernel-config --optimization-level",
        ),
        (
            "--load-format fastsafetensors --cpu-offload-gb 0.0 --no-enable-lora --max-loras 4 "
            """--kv-events-config '{}' --allowed-methods '["*"]' --task generate """
            "--structured-outputs-config.backend xgrammar --hf-token",
            {"max_loras": 4},
            "--cpu-offload-gb --allowed-methods --task --structured-outputs-config",
        ),
        (
            "--hf-overrides.rope_parameters.rope_type yarn --hf_overrides.rope_parameters.factor=4"
            " --hf-overrides.max_position_embeddings 128K --hf-overrides.architectures+ A,B",
            {
                "hf_overrides": {
                    "rope_parameters": {"rope_type": "yarn", "factor": 4.0},
                    "max_position_embeddings": 131072,
                    "architectures": ["A", "B"],
                }
            },
            "",
        ),
    ],
)
def test_a_launch_line_is_understood(line, options, ignored):
    read, expected = engine("m " + line), EngineOptions(model="m", **options)
    assert all(
        getattr(read, name) == getattr(expected, name)
        for name in expected.flags()
        if name != "disable_log_stats"
    )
    assert sorted(read.ignored) == sorted(ignored.split())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--task embed", "Pass --runner pooling"),
        ("--task generat", "The flag takes auto, generate."),
        ("--runner generat", "did you mean generate?"),
        ("--kv-transfer-config.kv_role kv_both", "--kv-transfer-config asks for a cache that"),
        ("-dc.steps=4", "--diffusion-config asks"),
        ("--lora-modules a=x b", "--lora-modules takes name=path"),
        ("--lora-modules a=x a=y", "has the name 'a' twice"),
        ("--lora-modules a=", "--lora-modules must be some text"),
        ("""--lora-modules '{"name": "a", "pth": "x"}'""", "--lora-modules takes name=path"),
        ("--cpu-offload-gb 8", "--cpu-offload-gb '8' asks for offloading"),
        ("-dp 2", "Start a server for each replica"),
        ("--nnodes 2", "Pass --distributed-executor-backend ray"),
        ("--ssl-cert-reqs 2", "--ssl-cert-reqs '2' asks for TLS"),
        ("--structured-outputs-config.disable_any_whitespace true", "with disable_any_whitespace"),
        ("--tokenizer-mode deepseek_v32", "--tokenizer-mode 'deepseek_v32' asks"),
        ("--load-format tensorizer", "--load-format cannot be 'tensorizer'"),
        ("--trust-remote-code=perhaps", "--trust-remote-code must be true or false"),
        ("--hf-overrides.a --seed 1", "expected one argument"),
        ("--hf-overrides..a 1", "1 to 16 keys"),
        ("--hf-overrides" + ".a" * 17 + " 1", "1 to 16 keys"),
        ("--seed.a 1", "--seed must be a whole number"),
    ],
)
def test_what_is_missing_or_malformed_is_refused_by_name(line, message):
    assert message in refusal("m " + line)


def test_other_benchmarks_are_refused_by_name(capsys):
    assert main(["bench", "sweep", "serve"]) == 2
    assert "does not have vLLM's `bench sweep`" in capsys.readouterr().err


def test_a_hint_never_names_a_refused_flag(tmp_path):
    file = tmp_path / "typo.yaml"
    file.write_text("enable-sleep-mdoe: true")
    assert refusal("m --enable-sleep-mdoe").endswith("see --help")
    assert refusal(f"m --config {file}").endswith("see --help")
    file.write_text("config: other.yaml")
    assert "did you mean config?" not in refusal(f"m --config {file}")
    assert refusal("m --swap-spcae 4").endswith("did you mean --swap-space?")
    with pytest.raises(OctavoError, match="'kv_transfr_config'; see --help"):
        octavo.LLM("m", kv_transfr_config={})


def test_no_message_recommends_a_refused_flag():
    declared = {name for each in parser_of("serve")._sets for name in each.flags()}
    table = vllm_flags.ENGINE | vllm_flags.SERVER
    refused = {name for name, spec in table.items() if spec.missing} - declared
    source = "".join(path.read_text() for path in Path(octavo.__file__).parent.rglob("*.py"))
    advice = " ".join(re.findall(r"(?:[Pp]ass|[Aa]dd|[Tt]ry|[Uu]se|[Rr]aise) --[^.]*", source))
    named = {name.replace("-", "_") for name in re.findall(r"--([a-z0-9-]+)", advice)}
    assert "max_model_len" in named
    assert not named & refused


def test_a_prompt_may_start_like_one_of_vllms_short_flags():
    parser, prompts = parser_of("generate"), ["-Open the door", "-now x=1", "-r is a flag"]
    assert engine(["m", *prompts, '-O={"level": 3}'], "generate").ignored == (
        "--optimization-level",
    )
    assert parser.words == prompts


def test_a_declared_flag_wins_over_the_table():
    @dataclass(frozen=True)
    class Swap(Flags):
        swap_space: int = flag(1, integer(1), "")

    swap, options = Parser("", "", Swap, EngineOptions).read(["m", "--swap-space", "3"])
    assert (swap.swap_space, options.ignored) == (3, ())


def test_a_recipes_yaml_is_understood_and_dots_lie_over_it(tmp_path):
    file = tmp_path / "recipe.yaml"
    text = """
        kv-cache-dtype: fp8
        compilation-config: '{"pass_config": {"eliminate_noops": true}}'
        Attention_Config:
          use_trtllm_attention: true
        no-enable-prefix-caching: true
        enable-lora: false
        lora-modules: []
        stream-interval: 20
        hf-overrides.rope_parameters.Factor: "2"
        hf-overrides: {rope_parameters: {theta: 5}, kept: [a]}
    """
    file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    read = engine(
        f"m --config {file} --hf-overrides.rope_parameters.theta 7 --hf-overrides.kept+ b"
    )
    assert read.hf_overrides == {"rope_parameters": {"Factor": 2, "theta": 7}, "kept": ["a", "b"]}
    assert (read.kv_cache_dtype, read.enable_prefix_caching) == ("fp8", False)
    assert " ".join(read.ignored) == "--compilation-config --attention-config --stream-interval"


def test_a_dotted_value_may_be_pythons_false_or_start_with_dashes():
    read = engine("m --hf-overrides.a False --hf-overrides.b=True --hf-overrides.c=--")
    assert read.hf_overrides == {"a": False, "b": True, "c": "--"}


KEYS = st.text("aB_-1", min_size=1, max_size=3)
LEAVES = (
    st.none() | st.booleans() | st.integers() | st.text("a -=.", max_size=4) | st.just([1, "a"])
)
OBJECTS = st.dictionaries(
    KEYS,
    st.recursive(LEAVES, lambda inner: st.dictionaries(KEYS, inner, min_size=1), max_leaves=4),
    min_size=1,
    max_size=3,
)


def leaves(path, value):
    if not isinstance(value, dict):
        return [(path, json.dumps(value))]
    return [pair for key, inner in value.items() for pair in leaves(f"{path}.{key}", inner)]


@given(value=OBJECTS, joined=st.booleans())
def test_dots_spell_any_json_object(value, joined):
    pairs = leaves("--hf-overrides", value)
    words = [word for pair in pairs for word in (["=".join(pair)] if joined else pair)]
    assert engine([*words, "m"]).hf_overrides == value


PARTS = [
    "--hf-overrides",
    "--enable-lora",
    "--runner",
    "-O",
    "-cc",
    "--no",
    "--structured-outputs-config",
]
PARTS += [".", "=", "+", "a", "{}", "[1]", "1", "-", " "]


@given(words=st.lists(st.lists(st.sampled_from(PARTS), max_size=4).map("".join), max_size=4))
def test_any_words_are_read_or_refused_in_a_line(words):
    try:
        outcome = engine(["--model=m", *words]).model
    except OctavoError as error:
        outcome = str(error)
    assert len(outcome.splitlines()) == 1


def test_keywords_are_sifted_like_flags(random_model, caplog):
    defaults = {
        "runner": "auto",
        "cpu_offload_gb": 0,
        "offload_params": None,
        "pooler_config": None,
    }
    load(random_model(), compilation_config=3, allowed_media_domains=None, **defaults).close()
    assert "Without effect here: --compilation-config, --cpu-offload-gb\n" in caplog.text
    with pytest.raises(OctavoError, match="--logits-processors asks for plug-ins"):
        load(random_model(), logits_processors=[object])


def test_the_hubs_token_is_shown_and_stored_nowhere():
    options = engine(f"m --hf-token ' {SECRET}\n'")
    assert options.hf_token == SECRET
    assert SECRET not in repr(options)
    assert settings_of(ApiOptions(), options) == {"model": "m"}
    for line in ("--hf-token '{} x'", "--hf-tokn={}", "--hf-token={}é"):
        assert SECRET not in refusal("m " + line.format(SECRET))


@pytest.mark.parametrize("name", ["--hf-token", "--api_key"])
@pytest.mark.parametrize("model", [["m"], []])
def test_a_flag_in_one_argument_with_its_value_is_named_without_it(model, name):
    message = refusal([*model, f"{name} {SECRET}"])
    assert message.startswith(f"{name} and its value are one argument")
    assert SECRET not in message


def test_ranks_start_with_a_token(random_model, capfd):
    with load(random_model(), tensor_parallel_size=2, hf_token=SECRET) as llm:
        assert llm.generate([1], greedy(2))[0].finished
    assert SECRET not in capfd.readouterr().err
