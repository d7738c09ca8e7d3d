"""The plan's figures, against published ones and against sums worked out from the shapes."""

import re

import numpy as np
import pytest

from octavo import models
from octavo.backends.arrays import NUMPY_TYPES
from octavo.spec.devices import CHIPS
from octavo.spec.formats import Encoding

GIB = 2**30
# Llama-3.1-8B: its published count of parameters, and where they are.
ALL, NORMS, TABLE = 8_030_261_248, 65 * 4096, 128256 * 4096
MATRICES = ALL - NORMS - 2 * TABLE
LAYER_BYTES = (2 * MATRICES + 4 * 64 * 4096) // 32


def test_llama_on_a_v6e_holds_what_vllm_reports(octavo, model):
    flags = "--device tpu-v6e --kv-cache-dtype fp8 --max-model-len 4096"
    plan = octavo.plan(model("8b"), *flags.split(), "--gpu-memory-utilization", 0.9)
    assert round(plan["weights_bytes"] / GIB, 2) == 14.96
    assert plan["kv_cache_dtype"] == "fp8_e5m2"
    assert plan["kv_cache_tokens"] == pytest.approx(215_552, rel=0.05)
    assert plan["max_concurrency"] == plan["kv_cache_tokens"] / 4096
    assert 0.9 * 31.25 * GIB < plan["peak_bytes"] < 31.25 * GIB


def test_on_a_gpu_the_share_bounds_everything(octavo, model):
    plan = octavo.plan(model("8b"), "--device", "a100", "--gpu-memory-utilization", 0.5)
    assert 39.9 * GIB < plan["peak_bytes"] <= 40 * GIB
    assert plan["weights_bytes"] == 2 * ALL + 2 * NORMS  # norm weights are float32


def test_a_large_gpu_takes_long_steps_unless_the_cache_needs_the_room(octavo, model):
    def step(*flags):
        return re.search(
            r"up to (.*) tokens, (.*) seq", octavo("plan", model("8b"), *flags)
        ).groups()

    assert step("--device", "h100") == ("8,192", "1,024")
    assert step("--device", "a100") == ("2,048", "256")
    assert step("--device", "h100", "--gpu-memory-utilization", 0.43) == ("2,048", "256")


def test_a_72b_model_in_int8_needs_two_w7900(octavo, model):
    plan = octavo.plan(model("72b-gptq"), "--device", "w7900", "-tp", 2)
    assert plan["max_model_len"] == 32768
    assert 72.7e9 / 2 < plan["weights_bytes"] < 78e9 / 2
    assert "\n  -tp 2\n" in octavo.refusal(model("72b-gptq"), "--device", "w7900")


@pytest.mark.parametrize("device", ["cpu", *CHIPS])
def test_fp8_follows_the_device_and_an_explicit_format_is_kept(octavo, model, device):
    def plan(name):
        return octavo.plan(model("1b"), "--device", device, "--kv-cache-dtype", name)

    meaning = {"tpu-v6e": "fp8_e5m2", "mi300x": "fp8_e4m3fnuz"}.get(device, "fp8_e4m3")
    short = plan("fp8")
    assert short["kv_cache_dtype"] == meaning
    advice = [each for each in short["warnings"] if "less accurate" in each and "fp8_e4m3" in each]
    assert len(advice) == (device == "tpu-v6e")
    for name in ("fp8_e4m3", "fp8_e5m2", "float16"):
        explicit = plan(name)
        assert (explicit["kv_cache_dtype"], explicit["warnings"]) == (name, [])


def test_every_encoding_has_a_numpy_type_of_its_size():
    assert {each: 8 * NUMPY_TYPES[each].itemsize for each in Encoding} == {
        each: max(each.bits, 8) for each in Encoding
    }
    assert np.isnan(np.uint8(0x80).view(NUMPY_TYPES[Encoding.E4M3FNUZ]))


@pytest.mark.parametrize(
    ("device", "shape", "dtype"),
    [("t4", "1b", "float16"), ("tpu-v5p", "72b-gptq", "bfloat16"), ("cpu", "gpt2", "bfloat16")],
)
def test_auto_takes_the_16_bit_type_that_the_device_has(octavo, model, device, shape, dtype):
    plan = octavo.plan(model(shape), "--device", device)
    assert plan["dtype"] == plan["kv_cache_dtype"] == dtype


def _tensors(**weights):
    groups = {"0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["lm_head"]}


@pytest.mark.parametrize(
    ("stored", "bits"),
    [
        ({"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}, 4 + 16 / 128),
        ({"quant_method": "GPTQ", "bits": 8, "group_size": 32, "desc_act": True}, 8 + 24 / 32),
        ({"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True}, 4 + 24 / 64),
        ({"quant_method": "fp8", "ignored_layers": ["lm_head"]}, 8),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 8 + 32 / 128),
        (_tensors(num_bits=4, group_size=128, strategy="group"), 4 + 16 / 128),
        (_tensors(num_bits=8, strategy="tensor") | {"ignore": ["re:.*"]}, 16),
    ],
)
def test_quantized_layers_take_their_bits_and_scales(octavo, model, stored, bits):
    plan = octavo.plan(model("8b", quantization_config=stored), "--device", "h100")
    assert plan["weights_bytes"] == pytest.approx(MATRICES * bits / 8 + 4 * TABLE, rel=1e-3)


def test_modules_left_unquantized_stay_in_16_bits(octavo, model):
    def size(*skipped):
        stored = {"quant_method": "fp8", "modules_to_not_convert": list(skipped)}
        folder = model("8b", quantization_config=stored)
        return octavo.plan(folder, "--device", "h100")["weights_bytes"]

    scales = 4 * (6144 + 4096 + 2 * 14336 + 4096)  # of a layer, one for each row
    assert size("down_proj") - size() == 32 * 4096 * (14336 - 4)
    assert size("model.layers.1") - size() == MATRICES // 32 - scales  # and not layers 10 to 19
    assert size("model.layers.*.mlp.down*") == size("down_proj")
    assert octavo.plan(model("8b"), "-q", "fp8", "--device", "h100")["weights_bytes"] == size()


@pytest.mark.parametrize("device", ["cpu", "h100", "tpu-v6e"])
@pytest.mark.parametrize("shape", ["135m", "1b", "8b", "gpt2"])
def test_int8_and_int4_take_at_most_55_and_30_percent(
    octavo, model, shapes, request, shape, device
):
    """The head of int4 counts as int8."""
    if (shape, device) == ("135m", "tpu-v6e"):
        request.applymarker(pytest.mark.xfail(reason="576 rows are padded to 640: int8 is 55.1%"))
    flags = (model(shape), "--device", device, "--max-model-len", 1024)
    plain, int8, int4 = (
        octavo.plan(*flags, "-q", method)["weights_bytes"] for method in ("none", "int8", "int4")
    )
    assert 0.5 * plain < int8 <= 0.55 * plain
    config = models.read_config(shapes[shape], shape)
    head = 2 * config.vocab_size * config.hidden_size
    assert 0.25 * plain < int4 <= 0.3 * (plain - head) + 0.55 * head


def test_a_ranks_share_of_the_mlp_is_padded_to_whole_groups(octavo, model):
    def size(mlp):
        folder = model("72b-gptq", intermediate_size=mlp)
        return octavo.plan(folder, "--device", "h100", "-tp", 8)["weights_bytes"]

    assert size(28 * 1024) < size(28 * 1024 + 128) == size(29 * 1024)


@pytest.mark.parametrize(("ranks", "kv_heads"), [(1, 8), (4, 2), (8, 1), (16, 1)])
def test_tensor_ranks_share_the_kv_heads_or_copy_them(octavo, model, ranks, kv_heads):
    plan = octavo.plan(model("8b"), "--device", "h100", "-tp", ranks)
    tokens = plan["kv_cache_tokens"] + plan["block_size"]
    assert plan["kv_cache_bytes"] == tokens * 32 * 2 * kv_heads * 128 * 2
    copied = 32 * 2 * 128 * 4096 * (kv_heads * ranks - 8)
    assert plan["weights_bytes"] == 2 * (ALL - NORMS + copied) // ranks + 4 * NORMS


@pytest.mark.parametrize(("stages", "layers"), [(2, 16), (3, 11), (32, 1)])
def test_a_pipeline_is_sized_by_its_fullest_stage(octavo, model, stages, layers):
    plan = octavo.plan(model("8b"), "--device", "h100", "-pp", stages)
    expected = layers * LAYER_BYTES + 2 * TABLE
    assert plan["weights_bytes"] == pytest.approx(expected, abs=4 * 4096)
    assert plan["kv_cache_bytes"] == (plan["kv_cache_tokens"] + 16) * layers * 4096


def test_the_last_stage_has_its_own_copy_of_a_tied_table(octavo, model):
    def size(tied):
        folder = model("1b", tie_word_embeddings=tied)
        return octavo.plan(folder, "--device", "h100", "-pp", 2)["weights_bytes"]

    assert size(tied=True) == size(tied=False)


def test_ranks_on_a_cpu_share_its_memory(octavo, model):
    plan = octavo.plan(model("135m"), "-tp", 3, "-pp", 2, "--gpu-memory-utilization", 0.75)
    assert 47 * GIB < 6 * plan["peak_bytes"] <= 48 * GIB


def test_the_cpus_cache_is_4_gib_or_one_sequence_within_half_of_memory(octavo, model, machine):
    assert octavo.plan(model("135m"))["kv_cache_bytes"] == pytest.approx(4 * GIB, rel=1e-3)
    assert octavo.plan(model("8b"))["kv_cache_tokens"] == 131072
    machine({"proc/meminfo": f"MemTotal: {6 * 2**20} kB"})
    assert octavo.plan(model("135m"))["kv_cache_bytes"] == pytest.approx(3 * GIB, rel=1e-3)


def test_the_memory_for_requests_is_planned_and_shrinks_on_a_small_machine(octavo, model, machine):
    assert octavo.plan(model("135m"))["request_bytes"] == GIB
    machine({"proc/meminfo": f"MemTotal: {2 * 2**20} kB"})
    usual, asked = (octavo.plan(model("135m"), *f) for f in ([], ["--request-memory-bytes", "1G"]))
    assert GIB / 8 <= usual["request_bytes"] <= GIB / 4
    assert asked["request_bytes"] == GIB < asked["server_bytes"]
    for plan in (usual, asked):
        assert plan["peak_bytes"] + plan["server_bytes"] <= 2 * GIB


def test_vllms_variable_sizes_the_cache_of_a_cpu_alone(octavo, model, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    assert octavo.plan(model("1b"))["kv_cache_bytes"] == GIB
    assert octavo.plan(model("1b"), "--device", "h100")["kv_cache_bytes"] > 60 * GIB
