import json
import re
import signal
import subprocess
import sys
from importlib.metadata import version

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import GPT2, greedy, load, run_octavo

from octavo import OctavoError
from octavo.cli.main import main
from octavo.cli.parser import Parser
from octavo.spec.options import EngineOptions


def read(*argv):
    return Parser("octavo", "", EngineOptions).read([str(word) for word in argv])[0]


def test_the_version_is_the_packages():
    assert run_octavo("--version").stdout.strip() == version("octavo")


def test_flags_and_keywords_give_the_same_options():
    flags = "m --max_model_len=4K --dtype HALF --no-enable-prefix-caching -tp 1 --enforce-eager=0"
    assert read(*flags.split()) == EngineOptions(
        model="m",
        max_model_len=4096,
        dtype="float16",
        enable_prefix_caching=False,
        enforce_eager=False,
    )


@pytest.mark.parametrize(
    ("text", "size"), [("1k", 1000), ("1K", 1024), ("1.5G", 3 * 2**29), ("2GB", 2 * 10**9)]
)
def test_sizes_take_suffixes(text, size):
    assert read("m", "--kv-cache-memory-bytes", text).kv_cache_memory_bytes == size


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_line_wins_over_the_config_file(tmp_path, encoding):
    file = tmp_path / "options.yaml"
    text = "\nmodel: m\n\nKV_cache-dtype: FP8\nseed: 1\nno-enable-prefix-caching: true\n"
    file.write_text(text, encoding=encoding, newline="\r\n")
    expected = {"kv_cache_dtype": "fp8", "enable_prefix_caching": False}
    assert read("--config", file) == EngineOptions(model="m", seed=1, **expected)
    assert read("n", "--seed", 2, "--config", file) == EngineOptions(model="n", seed=2, **expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max-modle-len: 5", "did you mean max-model-len"),
        ("- a", "flag: value"),
        ("seed: 1\na: [", "line 2"),
        ("seed: 1\nseed: 2", "twice"),
    ],
)
def test_a_bad_config_file_is_named(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(OctavoError, match=f"bad.yaml.*{message}"):
        read("m", "--config", tmp_path / "bad.yaml")


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text('0129.-kKGie{}" '),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


@pytest.mark.parametrize("name", EngineOptions.flags())
@settings(max_examples=50)
@given(value=JUNK)
def test_any_value_is_refused_by_name_or_parses_to_a_fixed_point(name, value):
    try:
        options, refusal = EngineOptions(**{"model": "m", name: value}), None
    except OctavoError as error:
        refusal = str(error)
    if refusal:
        assert name.replace("_", "-") in refusal
    else:
        assert repr(EngineOptions(**vars(options))) == repr(options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--kv-cache-dtpye fp8", "did you mean --kv-cache-dtype"),
        ("--kv-cache-dtype fp8_5m2", "did you mean fp8_e5m2"),
        ("--enable-sleep-mode", "--enable-sleep-mode"),
        ("--max-model-len 2000", "1024"),
        ("--max-num-seqs 0", "--max-num-seqs"),
        ("--block-size 10", "16"),
        ("--gpu-memory-utilization 90", "at most 1"),
        ("--top-p 3", "top_p"),
        ("--seed", "expected one argument"),
        ("--config missing.yaml", "missing.yaml"),
        ("--no-enable-chunked-prefill --max-num-batched-tokens 64", "--max-num-batched-tokens"),
    ],
)
def test_a_bad_option_is_refused_before_weights_load(
    random_model, arguments, message, capsys, monkeypatch
):
    monkeypatch.delattr("octavo.distributed.local.load")
    assert main(["generate", str(random_model()), "token_1", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_flags_without_effect_are_listed_once(random_model, caplog):
    load(random_model(), enforce_eager=True, swap_space=4)
    assert caplog.text.count("--enforce-eager, --swap-space") == 1


def test_generate_prints_each_answer_in_order(gpt2, capsys):
    prompts = ["1, 2, 3, 4,", "a b c d"]
    assert main(["generate", GPT2, *prompts, "--temperature", "0", "--max-tokens", "5"]) == 0
    texts = [each.outputs[0].text for each in gpt2.generate(prompts, greedy(5))]
    assert capsys.readouterr().out == "\n\n".join(texts) + "\n"


def test_generate_streams_and_ctrl_c_ends_it_cleanly():
    command = [sys.executable, "-m", "octavo", "generate", GPT2, "1,", "--max-tokens=1000"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, "--ignore-eos"], **pipes) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=60)
    assert process.returncode == 130
    assert b"Traceback" not in errors


def bench(kind, model, tmp_path, flags):
    file = tmp_path / "results.json"
    arguments = ["bench", kind, "--model", model, "--output-json", file, *flags.split()]
    assert main(list(map(str, arguments))) == 0
    return json.loads(file.read_text())


@pytest.mark.parametrize(
    ("flags", "tokens"),
    [
        ("--dataset-name random --random-input-len 20 --output-len 4 --n 2", 3 * (20 + 8)),
        ("--dataset-name prefix_repetition --output-len 2", 3 * (512 + 2)),
        (
            "--input-len 9 --prefix-len 3 --output-len 2 --num-warmups 2 --disable-detokenize",
            3 * 14,
        ),
        ("--dataset-path {}", 3 * (5 + 6)),
    ],
)
def test_bench_throughput_counts_its_tokens(random_model, tmp_path, capsys, flags, tokens):
    turns = [{"value": "token_1 " * 5}, {"value": "token_2 " * 6}]
    file = tmp_path / "talks.json"
    file.write_text(json.dumps([{"conversations": turns}, {"conversations": []}]), "utf-8-sig")
    results = bench("throughput", random_model(), tmp_path, "--num-prompts 3 " + flags.format(file))
    assert (results["num_requests"], results["total_num_tokens"]) == (3, tokens)
    assert results["tokens_per_second"] == tokens / results["elapsed_time"]
    pattern = r"Throughput: \S+ requests/s, \S+ total tokens/s, \S+ output tokens/s\n$"
    assert re.search(pattern, capsys.readouterr().out)


def test_bench_throughput_refuses_an_adapter_without_lora_before_loading(capsys):
    assert main(["bench", "throughput", "--model", "./absent", "--lora-path", "adapter"]) != 0
    assert "needs --enable-lora" in capsys.readouterr().err


def test_bench_latency_reports_each_round(random_model, tmp_path):
    flags = "--num-iters 3 --num-iters-warmup 1 --output-len 4"
    results = bench("latency", random_model(), tmp_path, flags)
    assert results["percentiles"]["50"] == sorted(results["latencies"])[1]
    assert results["avg_latency"] == pytest.approx(sum(results["latencies"]) / 3)
