"""Compiles for chips that are absent. libtpu enforces their memory limits."""

import json

import pytest
from support import FORMATS
from tpu.rig import LLAMA_8B, TPUS, case, compile_kernels, heads, plan_for, python

from octavo.spec.errors import OctavoError

_KERNEL = {"settings": {"num_hidden_layers": 1}, "kv_cache_memory_bytes": "10G"}


def _check_kernels(cases):
    for each, found in zip(cases, compile_kernels(cases), strict=True):
        assert "error" not in found, (each, found)
        assert found["on_chip_bytes"] <= found["bound_bytes"] <= found["on_chip_limit_bytes"], each
        assert found["aliased_bytes"] == found["cache_bytes"], each
        assert found["temporary_bytes"] < found["cache_bytes"] / 64, each  # less than the scales


def test_the_kernel_compiles_for_each_chip_and_in_each_format():
    chips = ["tpu-v6e", "tpu-v5p", "tpu-v4", "tpu-v7x", "tpu-v6e", "tpu-v5e"]
    pairs = zip(chips, FORMATS, strict=True)
    _check_kernels([_KERNEL | {"device": chip, "kv_cache_dtype": name} for chip, name in pairs])


@pytest.mark.exhaustive
@pytest.mark.parametrize("chip", TPUS)
def test_the_kernel_compiles_in_every_format(chip):
    _check_kernels([_KERNEL | {"device": chip, "kv_cache_dtype": name} for name in FORMATS])


@pytest.mark.exhaustive
@pytest.mark.parametrize("chip", TPUS)
def test_the_kernel_compiles_for_awkward_heads_and_pages(chip):
    shapes = [
        (heads(9, 3, 64), "fp8", "bfloat16", 16),
        (heads(7, 1, 64), "int8", "bfloat16", 32),
        (heads(25, 25, 80), "int8", "float16", 128),
        (heads(10, 5, 192), "float16", "bfloat16", 16),
        (heads(16, 2, 256), "fp8_e5m2", "float32", 512),
    ]
    common = _KERNEL | {"device": chip, "max_model_len": 4096, "window": 1000}
    keys = ("settings", "kv_cache_dtype", "dtype", "block_size")
    _check_kernels([common | dict(zip(keys, each, strict=True)) for each in shapes])


def test_oversized_tiles_do_fail_in_the_compiler():
    wide = {"pages": 32, "heads": 8}  # two buffers of 8,192 keys and values in bfloat16: 64 MiB
    common = _KERNEL | {"device": "tpu-v7x", "block_size": 256, "max_num_batched_tokens": 16}
    fitting, oversized = compile_kernels([common, common | {"tiles": wide}])
    assert "error" not in fitting
    assert "RESOURCE_EXHAUSTED" in oversized["error"]
    assert "vmem" in oversized["error"].lower()


@pytest.mark.exhaustive
def test_the_context_length_does_not_change_the_kernels_scratch():
    common = _KERNEL | {"device": "tpu-v7x", "block_size": 256}
    short, long = compile_kernels([common | {"max_model_len": n} for n in (4096, 131072)])
    assert short["on_chip_bytes"] == long["on_chip_bytes"]


def _ranks(chip, **flags):
    """The fewest chips that hold the model and one sequence."""
    for ranks in (1, 2, 4):
        try:
            return plan_for(chip, tensor_parallel_size=ranks, **flags).ranks
        except OctavoError:
            continue
    raise AssertionError("four chips are too few")


def _check_step(folder, config, *flags):
    (folder / "config.json").write_text(json.dumps(config))
    done = python("-m", "octavo", "plan", folder, *flags, "--compile", "--json")
    assert done.returncode == 0, done.stderr
    plan = json.loads(done.stdout)
    print(*flags, plan["peak_bytes"], plan["compiled"])
    assert len(plan["compiled"]) == 2
    for step in plan["compiled"]:
        assert 0 < step["on_chip_bytes"] <= step["on_chip_limit_bytes"]
        assert step["aliased_bytes"] >= plan["kv_cache_bytes"]
        assert step["temporary_bytes"] < min(plan["kv_cache_bytes"] / 4, plan["working_bytes"])
        held = plan["weights_bytes"] + plan["kv_cache_bytes"]
        assert held < step["device_bytes"] <= plan["peak_bytes"]


@pytest.mark.parametrize(
    ("chip", "name", "length"),
    [
        case(chip, name, length, quick=(chip, name, length) == ("tpu-v6e", "fp8", 8192))
        for length in (8192, 131072, 4096)
        for name in ("fp8", "int8")
        for chip in TPUS
    ],
)
def test_the_whole_llama_step_fits_its_plan(tmp_path, chip, name, length):
    ranks = _ranks(chip, kv_cache_dtype=name, max_model_len=length)
    flags = f"--device {chip} --kv-cache-dtype {name} --max-model-len {length} -tp {ranks}"
    _check_step(tmp_path, LLAMA_8B, *flags.split())


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("config", "flags"),
    [
        ({"model_type": "gpt2"}, "--device tpu-v5e --kv-cache-dtype int8 --dtype float32"),
        (LLAMA_8B, "--device tpu-v6e -tp 8 --dtype float16"),
    ],
)
def test_other_steps_fit_their_plans(tmp_path, config, flags):
    _check_step(tmp_path, config, *flags.split())
