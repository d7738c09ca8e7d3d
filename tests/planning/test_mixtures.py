"""Plans for mixtures of experts and for Gemma 4, at their published sizes."""

import json

import pytest

_COMMON = {"torch_dtype": "bfloat16", "max_position_embeddings": 32768}
_GEMMA = {"model_type": "gemma4_text", "vocab_size": 262144, "head_dim": 256}
_SHAPES = {
    "qwen3-30b": {"model_type": "qwen3_moe", "hidden_size": 2048, "intermediate_size": 6144}
    | {"num_hidden_layers": 48, "num_attention_heads": 32, "head_dim": 128, "vocab_size": 151936},
    "gpt-oss-20b": {"model_type": "gpt_oss", "hidden_size": 2880, "intermediate_size": 2880}
    | {"num_hidden_layers": 24, "num_attention_heads": 64, "vocab_size": 201088}
    | {"num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}},
    "gemma-e2b": _GEMMA
    | {"hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 35}
    | {"num_key_value_heads": 1, "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
    | {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7},
    "gemma-26b": _GEMMA
    | {"hidden_size": 2816, "intermediate_size": 2112, "hidden_size_per_layer_input": 0}
    | {"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2}
    | {"attention_k_eq_v": True, "enable_moe_block": True, "num_experts": 128}
    | {"top_k_experts": 8, "moe_intermediate_size": 704},
}
# Qwen3-30B-A3B: its published count of parameters, and those of its experts.
ALL, EXPERTS = 30_532_122_624, 48 * 128 * 3 * 2048 * 768
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


@pytest.fixture
def mixture(tmp_path):
    def make(shape, **changes):
        (tmp_path / "config.json").write_text(json.dumps(_COMMON | _SHAPES[shape] | changes))
        return tmp_path

    return make


def test_every_expert_counts_in_the_weights(octavo, mixture):
    plan = octavo.plan(folder := mixture("qwen3-30b"), "--device", "h100")
    assert plan["parameters"] == ALL
    assert plan["active_parameters"] == ALL - EXPERTS + EXPERTS * 8 // 128
    assert plan["weights_bytes"] == pytest.approx(2 * ALL, rel=1e-4)
    text = octavo("plan", folder, "--device", "h100")
    assert "Experts   8 of 128 for a token: 3.4B of 30.5B parameters" in text


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", _SHAPES)
def test_parameters_are_as_transformers_counts_them(octavo, mixture, shape):
    import torch
    import transformers

    folder = mixture(shape, quantization_config=None)
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config)
    scalars = sum(name.endswith("layer_scalar") for name, _ in model.named_buffers())
    assert octavo.plan(folder, "--device", "h100")["parameters"] == model.num_parameters() + scalars


def test_4_bit_floats_are_planned_packed(octavo, mixture):
    experts = 24 * 32 * 3 * 2880 * 2880
    plan = octavo.plan(mixture("gpt-oss-20b"), "--device", "h100")
    least = experts * 4.25 / 8 + 2 * (plan["parameters"] - experts)  # as the files have it
    assert least <= plan["weights_bytes"] < 1.08 * least


@pytest.mark.exhaustive
def test_the_report_names_the_commonest_width_first(octavo, mixture):
    layers = {"self_attn": {"quant_algo": "FP8"}, "experts": {"quant_algo": "NVFP4"}}
    mixed = NVFP4 | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    text = octavo("plan", mixture("qwen3-30b", quantization_config=mixed), "--device", "h100")
    assert "modelopt_fp4, 4 and 8 bits; the rest in bfloat16" in text


@pytest.mark.exhaustive
def test_a_mixture_that_does_not_fit_is_offered_more_devices(octavo, mixture):
    assert "\n  -tp 4\n" in octavo.refusal(mixture("qwen3-30b"), "--device", "l4")


def test_layers_that_share_a_cache_take_no_room_in_it(octavo, mixture):
    flags = mixture("gemma-e2b"), "--device", "h100"
    groups = octavo.plan(*flags)["kv_cache_groups"]
    assert sorted(layer for each in groups for layer in each["layers"]) == list(range(15))
    full = sum(each["bytes_per_sequence"] for each in groups if not each["window"])
    assert full == pytest.approx(3 * 32768 * 2 * 512 * 2, rel=1e-3)
    assert "Shared    20 of the layers read another's cache" in octavo("plan", *flags)


def test_they_have_the_format_of_the_cache_that_they_read(octavo, mixture):
    def plan(skipped):
        flags = "--device", "h100", "--kv-cache-dtype", "int8", "--kv-cache-dtype-skip-layers"
        return octavo.plan(mixture("gemma-e2b"), *flags, skipped)

    owner, reader = plan(14), plan(19)
    assert owner["kv_cache_dtype"] == "int8 except bfloat16 in layers 14,19,24,29,34"
    assert (reader["kv_cache_dtype"], owner["warnings"]) == ("int8", [])
    assert "no effect on layer 19, whose cache is that of layer 14" in reader["warnings"][0]


@pytest.mark.exhaustive
def test_pipeline_stages_keep_them_with_that_cache(octavo, mixture):
    flags = mixture("gemma-e2b"), "--device", "h100", "-pp"
    assert octavo.plan(*flags, 14)["pipeline_parallel_size"] == 14
    assert "the cache that they share. Pass 14 or less" in octavo.refusal(*flags, 15)
