"""Compiles for chips that are absent. libtpu enforces their memory limits."""

import json

import pytest
from tpu.rig import (
    ENCODINGS,
    GPTQ,
    LARGE,
    LLAMA_8B,
    NEEDS_LIBTPU,
    OTHER_EXPERTS,
    TPUS,
    case,
    compile_kernels,
    heads,
    plan_for,
    python,
)

from octavo.spec.errors import OctavoError

pytestmark = NEEDS_LIBTPU
_KERNEL = {
    "settings": {"num_hidden_layers": 1},
    "kv_cache_memory_bytes": "10G",
    "max_num_batched_tokens": 128,  # a whole tile
}


def _check_kernels(cases):
    for each, found in zip(cases, compile_kernels(cases), strict=True):
        assert "error" not in found, (each, found)
        assert found["on_chip_bytes"] <= found["bound_bytes"] <= found["on_chip_limit_bytes"], each
        assert 0 <= found["aliased_bytes"] - found["cache_bytes"] < 2**16, each
        assert found["temporary_bytes"] < found["cache_bytes"] / 256, each  # less than scales


def test_the_kernel_compiles_for_old_and_new_chips():
    formats = {"tpu-v4": "k=fp8_e4m3,v=int4", "tpu-v7x": "k=int8,v=fp8_per_token_head"}
    _check_kernels([_KERNEL | {"device": c, "kv_cache_dtype": f} for c, f in formats.items()])


@pytest.mark.exhaustive
@pytest.mark.parametrize("chip", TPUS)
def test_the_kernel_compiles_with_every_format_for_keys_and_for_values(chip):
    names = [f"k={ENCODINGS[i - 1]},v={each}" for i, each in enumerate(ENCODINGS)]
    _check_kernels([_KERNEL | {"device": chip, "kv_cache_dtype": name} for name in names])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("chip", "shape"),
    [
        ("tpu-v4", (heads(9, 3, 64), "k=fp8,v=int4", "bfloat16", 16)),
        ("tpu-v5e", (heads(16, 2, 256), "k=int4,v=fp8_e5m2", "float32", 512)),
        ("tpu-v5p", (heads(25, 25, 80), "int8", "float16", 128)),
        ("tpu-v6e", (heads(10, 5, 192), "float16", "bfloat16", 16)),
        ("tpu-v7x", (heads(7, 1, 64), "k=int8,v=bfloat16", "bfloat16", 32)),
    ],
)
def test_the_kernel_compiles_for_awkward_heads_and_pages(chip, shape):
    common = _KERNEL | {"device": chip, "max_model_len": 4096, "window": 1000}
    keys = ("settings", "kv_cache_dtype", "dtype", "block_size")
    _check_kernels([common | dict(zip(keys, shape, strict=True))])


@pytest.mark.exhaustive
@pytest.mark.parametrize("chip", TPUS)
def test_the_kernel_compiles_with_sinks_and_with_heads_of_512(chip):
    common = _KERNEL | {"device": chip, "max_model_len": 4096}
    cases = [{"settings": heads(64, 8, 64), "sinks": True, "window": 128}]
    cases += [{"settings": heads(32, 4, 512), "kv_cache_dtype": name} for name in ENCODINGS]
    _check_kernels([common | each for each in cases])


def test_oversized_tiles_do_fail_in_the_compiler():
    wide = {"pages": 32, "heads": 8}  # two buffers of 8,192 keys and values in bfloat16: 64 MiB
    common = _KERNEL | {"device": "tpu-v7x", "block_size": 256, "max_num_batched_tokens": 16}
    [oversized] = compile_kernels([common | {"tiles": wide}])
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
        (
            LLAMA_8B,
            "--device tpu-v6e -tp 2 --quantization int4 --kv-cache-dtype k=int8,v=int4 "
            "--kv-cache-dtype-skip-layers 0,7,31",
        ),
        (LLAMA_8B, "--device tpu-v7x --quantization int8"),
        (LLAMA_8B | {"quantization_config": GPTQ}, "--device tpu-v4"),
    ],
    ids=["gpt2", "eight-chips", "int4-and-mixed-layers", "int8-weights", "gptq"],
)
def test_other_steps_fit_their_plans(tmp_path, config, flags):
    _check_step(tmp_path, config, *flags.split())


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", LARGE)
def test_the_steps_of_mixtures_and_of_gemma_4_fit_their_plans(tmp_path, name):
    config, ranks = LARGE[name]
    _check_step(tmp_path, config, "--device", "tpu-v6e", "-tp", ranks)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("chip", "settings", "options"), OTHER_EXPERTS)
def test_experts_compile_in_other_formats_and_for_other_chips(tmp_path, chip, settings, options):
    config = LARGE["qwen3-30b-a3b"][0] | settings | {"num_hidden_layers": 2}
    flags = (f"--{name}={value}" for name, value in options.items())
    _check_step(tmp_path, config, "--device", f"tpu-{chip}", *flags)
