import re

import pytest

from octavo import LLM, OctavoError
from octavo.planning import accelerators
from octavo.spec.devices import CHIPS


def fixes(refusal):
    return [line.split() for line in refusal.splitlines() if line.startswith("  -")]


@pytest.mark.parametrize(
    ("shape", "flags", "expected"),
    [
        ("8b", "--device l4 --max-model-len 48K", ["--max-model-len", "--kv-cache-dtype", "-tp"]),
        ("8b", "--device t4", ["-tp"]),
        ("8b", "--device a100 --gpu-memory-utilization 0.1", ["--gpu-memory-utilization"]),
        ("8b", "--device tpu-v6e --max-model-len 128K", ["int8"]),
        ("72b-gptq", '--device t4 -tp 8 --hf-overrides {"quantization_config":{}}', ["-pp"]),
        ("8b", "--device l4 --no-enable-chunked-prefill --max-model-len 24K", ["--max-model-len"]),
        ("8b", "--kv-cache-memory-bytes 1T", ["--kv-cache-memory-bytes"]),
        ("8b", "--num-gpu-blocks-override 2g", ["--num-gpu-blocks-override"]),
        ("8b", "--max-num-batched-tokens 1M", ["--max-num-batched-tokens"]),
        ("1b", "--kv-cache-memory-bytes 1", ["--kv-cache-memory-bytes"]),
        ("1b", "--kv-cache-memory-bytes 1G --max-model-len 60k", ["--max-model-len", "int8"]),
        ("gpt2", "--num-gpu-blocks-override 8 --max-model-len 300", ["128", "19"]),
    ],
)
def test_a_refusal_is_short_and_each_of_its_fixes_fits(octavo, model, shape, flags, expected):
    command = [model(shape), *flags.split()]
    refusal = octavo.refusal(*command)
    assert re.search(r"\d [KMG]iB (short|more)", refusal)
    assert len(refusal.splitlines()) <= 10
    assert set(expected) <= {word for fix in fixes(refusal) for word in fix}
    for fix in fixes(refusal):
        plan = octavo.plan(*command, *fix)
        assert plan["warnings"] == []
        assert plan["device"] != "cpu" or plan["tensor_parallel_size"] == 1


@pytest.mark.parametrize(
    ("shape", "flags", "order"),
    [
        ("8b", "l4 --max-model-len 32K", "--gpu-memory-utilization --kv-cache-dtype"),
        ("8b", "l4 --max-model-len 48K", "--kv-cache-dtype --max-model-len -q -tp"),
        ("8b", "l4 --max-model-len 40K", "--gpu-memory-utilization+--max-num-batched-tokens"),
        ("8b", "t4", "-q+--max-model-len -tp"),
        (
            "72b-gptq",
            "h100",  # where the last leaves too short a length to chat
            "--kv-cache-dtype+--gpu-memory-utilization -tp "
            "--gpu-memory-utilization+--max-model-len",
        ),
    ],
)
def test_the_cheapest_fix_comes_first(octavo, model, shape, flags, order):
    offered = fixes(octavo.refusal(model(shape), "--device", *flags.split()))
    assert " ".join("+".join(fix[::2]) for fix in offered).startswith(order)


def test_the_shortfall_is_exact(octavo, model):
    command = [model("1b"), "--max-model-len", "64K", "--kv-cache-memory-bytes"]
    assert "needs 512 KiB more" in octavo.refusal(*command, "2G")  # for the null block
    assert octavo.plan(*command, 2**31 + 2**19)["kv_cache_tokens"] == 2**16


def test_what_no_setting_can_save_says_so(octavo, model):
    refusal = octavo.refusal(model("72b-gptq"))
    assert fixes(refusal) == []
    assert "smaller model" in refusal


@pytest.mark.parametrize("chunking", ["--enable-chunked-prefill", "--no-enable-chunked-prefill"])
def test_auto_and_unset_take_the_longest_length_that_fits(octavo, model, chunking):
    command = [model("8b"), "--device", "l4", chunking]
    auto, unset = octavo.plan(*command, "--max-model-len", "auto"), octavo.plan(*command)
    longest = auto["max_model_len"]
    assert longest == unset["max_model_len"] < 131072
    assert auto["warnings"] == []
    assert f"--max-model-len is {longest}" in unset["warnings"][0]
    assert octavo.plan(*command, "--max-model-len", longest)["max_concurrency"] >= 1
    refusal = octavo.refusal(*command, "--max-model-len", longest + 1)
    assert ["--max-model-len", str(longest)] in fixes(refusal)


def test_ranks_that_do_not_divide_the_model_get_the_sizes_that_do(octavo, model):
    assert "Pass one of 1, 3, 9." in octavo.refusal(model("135m"), "-tp", 2)
    assert "Pass 30 or less." in octavo.refusal(model("135m"), "-pp", 31)
    assert octavo.plan(model("tiny"), "-tp", 2)["tensor_parallel_size"] == 2


@pytest.mark.parametrize(
    ("shape", "flags"),
    [
        ("8b", {"max_model_len": 100_000, "kv_cache_memory_bytes": "1G"}),
        ("72b-gptq", {"device": "w7900"}),
        ("72b-gptq", {}),
        ("135m", {"tensor_parallel_size": 2}),
    ],
)
def test_every_way_to_start_refuses_in_the_plans_words(octavo, model, shape, flags):
    folder = model(shape)  # with no weights and no tokenizer, which would be the next complaint
    words = [f"--{name}={value}" for name, value in flags.items()]
    refusal = octavo.refusal(folder, *words)
    assert octavo("serve", folder, "--port=0", *words, status=2) == refusal
    assert octavo("generate", folder, "hello", *words, status=2) == refusal
    with pytest.raises(OctavoError) as raised:
        LLM(folder, **flags)
    assert f"octavo: error: {raised.value}\n" == refusal


def test_an_absent_chip_is_planned_but_not_started(octavo, model):
    command = [model("1b"), "--device", "h100"]
    assert octavo.plan(*command)["device"] == "h100"
    assert "Pass --device cuda" in octavo("serve", *command, "--port=0", status=2)


def test_too_few_gpus_are_counted_before_any_rank_starts(octavo, model, monkeypatch):
    monkeypatch.setitem(accelerators.FINDERS, "cuda", lambda root: [CHIPS["h100"].device] * 3)
    command = [model("1b"), "--device", "cuda", "-tp", 2, "-pp", 2, "--port=0"]
    assert "needs 4 GPUs, and this process may use 3" in octavo("serve", *command, status=2)


@pytest.mark.parametrize(
    ("changes", "flags", "words"),
    [
        ({}, "--device tpu-v6", "did you mean tpu-v6e"),
        ({}, "--kv-cache-dtype fp8_5m2", "did you mean fp8_e5m2"),
        ({}, "--kv-cache-dtype fp8_e4m3fnuz", "the nearest format here is fp8"),
        ({}, "--device h100 --block-size 24", "Pass 32"),
        ({}, "--device tpu-v6e -pp 2", "Leave out --pipeline-parallel-size"),
        ({}, "--device tpu-v6e --distributed-executor-backend ray", "one process drives"),
        ({}, "--device reference -tp 2", "pass --device cpu"),
        ({}, "-q awq", "no quantized weights"),
        ({"quantization_config": {"quant_method": "gptq"}}, "-q awq", "quantized with gptq"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "", "bitsandbytes"),
        ({"quantization_config": {"quant_method": "gptq", "bits": "4"}}, "", "bits must be"),
        ({"quantization_config": {"quant_method": "fp8", "ignore": ["re:("]}}, "", "'re:('"),
    ],
)
def test_a_bad_value_is_named(octavo, model, changes, flags, words):
    assert words in octavo.refusal(model("1b", **changes), *flags.split())
