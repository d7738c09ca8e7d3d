"""The families with experts, and Gemma 4: what their checkpoints hold besides, and bad configs."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models.matrix import MODELS
from support import edit_json, load, random_tokens, score
from weights.made import edit_tensors
from weights.test_variants import ODD, places

from octavo import OctavoError, models
from octavo.graph.sharding import weight_table

SMALL = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 4}
SMALL |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 16}
_ROUTING = {"router_aux_loss_coef": 0.001, "output_router_logits": False, "num_experts_per_tok": 2}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
# The keys that published configs have beyond Llama's, with small values.
KEYS = {
    "gemma4_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "attention_k_eq_v": True,
        "enable_moe_block": True,
        "expert_intermediate_size": None,
        "final_logit_softcapping": 30.0,
        "global_head_dim": 32,
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size_per_layer_input": 8,
        "moe_intermediate_size": 16,
        "num_experts": 4,
        "num_global_key_value_heads": 1,
        "num_kv_shared_layers": 2,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
        "sliding_window": 8,
        "top_k_experts": 2,
        "use_bidirectional_attention": "vision",
        "use_double_wide_mlp": True,
        "vocab_size_per_layer_input": 99,
    },
    "glm4_moe": {"n_routed_experts": 8, "n_shared_experts": 1, "n_group": 2, "topk_group": 1}
    | {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
    | {"attention_bias": True, "partial_rotary_factor": 0.5, "routed_scaling_factor": 2.5}
    | {"norm_topk_prob": True, "use_qk_norm": True, "num_nextn_predict_layers": 1},
    "gpt_oss": _ROUTING
    | {"experts_per_token": 2, "initial_context_length": 4096, "num_local_experts": 4}
    | {"attention_bias": True, "hidden_act": "silu", "sliding_window": 8, "swiglu_limit": 7.0}
    | {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}},
    "granitemoe": _ROUTING | {"num_local_experts": 4, "residual_multiplier": 0.2},
    "minimax_m2": _ROUTING
    | {"attn_type_list": [1] * 4, "mlp_intermediate_size": 99, "num_local_experts": 4}
    | {f"layernorm_{each}_beta": 1.0 for each in ("full_attention", "linear_attention", "mlp")}
    | {"use_mtp": True, "num_mtp_modules": 3, "mtp_transformer_layers": 1, "rotary_dim": 8}
    | {"qk_norm_type": "per_layer", "use_qk_norm": True, "use_routing_bias": True}
    | {"scoring_func": "sigmoid", "shared_moe_mode": "sigmoid", "shared_intermediate_size": 0}
    | {"quantization_config": _FP8 | {"fmt": "float8_e4m3fn", "modules_to_not_convert": ["gate"]}},
    "mixtral": _ROUTING | {"num_local_experts": 4, "sliding_window": None},
    "olmoe": _ROUTING | {"num_experts": 4, "clip_qkv": None, "norm_topk_prob": False},
    "qwen2_moe": _ROUTING
    | {"num_experts": 4, "shared_expert_intermediate_size": 16, "decoder_sparse_step": 1}
    | {"max_window_layers": 2, "sliding_window": 32768, "use_sliding_window": False},
    "qwen3_moe": _ROUTING
    | {"num_experts": 4, "mlp_only_layers": [0], "moe_intermediate_size": 16, "use_qk_norm": True}
    | {"qkv_bias": False, "norm_topk_prob": True, "quantization_config": _FP8 | {"fmt": "e4m3"}},
}


def raw(family, **changes):
    return json.loads(json.dumps({"model_type": family} | SMALL | KEYS[family] | changes))


@pytest.mark.parametrize("family", KEYS)
def test_the_keys_of_published_configs_are_all_understood(family):
    config = models.read_config(raw(family), "m")
    assert config.warnings == ()
    stacks = [each for each in weight_table(config) if each.experts and each.columns]
    assert {bool(each.format) for each in stacks} == {"quantization_config" in KEYS[family]}


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok is 5, but there are 4"),
        ("mixtral", {"num_local_experts": 0}, "num_local_experts must be a whole number from 1"),
        ("olmoe", {"clip_qkv": 8.0}, "does not clip"),
        ("qwen3_moe", {"use_qk_norm": False}, "use_qk_norm is False"),
        ("qwen3_moe", {"mlp_only_layers": ["0"]}, "mlp_only_layers must list numbers"),
        ("glm4_moe", {"n_group": 3}, "8 experts do not make 3 groups"),
        ("glm4_moe", {"num_experts_per_tok": 5}, "1 of which hold a token's 5"),
        ("minimax_m2", {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ("minimax_m2", {"attn_type_list": [1, 0, 1, 1]}, "attn_type_list asks for linear"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha must be 1.702"),
        ("gemma4_text", {"top_k_experts": None}, "top_k_experts is missing"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "no cache of their kind"),
        ("gemma4_text", {"num_global_key_value_heads": 3}, "3 KV heads of layer 1"),
        ("gemma4_text", {"vocab_size_per_layer_input": 9}, "less than vocab_size"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "only causal"),
        ("gemma4_text", {"per_layer_config": {"1": {"hidden_size": 8}}}, "cannot vary"),
        ("gemma4_text", {"per_layer_config": {"1": {"head_dim": 8}}}, "has other heads"),
    ],
)
def test_a_bad_config_is_named(family, changes, message):
    with pytest.raises(OctavoError, match=f"config.json of m: .*{message}.*--hf-overrides"):
        models.read_config(raw(family, **changes), "m")


@settings(max_examples=100)
@given(family=st.sampled_from(list(KEYS)), at=st.integers(0, 999), value=ODD)
def test_any_value_anywhere_gives_a_model_or_a_refusal(family, at, value):
    found = places(config := raw(family))
    container, key = found[at % len(found)]
    container[key] = value
    try:
        outcome = str(weight_table(models.read_config(config, "acme"), 2)[0].role)
    except OctavoError as error:
        outcome = str(error)
    assert outcome == "Role.TOKENS" or "acme" in outcome


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "changes", "tensors"),
    [
        (
            "glm4_moe",
            {"num_nextn_predict_layers": 2},
            ["2.eh_proj", "2.embed_tokens", "2.mlp.experts.0.up_proj", "3.shared_head.head"],
        ),
        ("gemma4_text", {}, ["3.self_attn.k_proj", "4.self_attn.v_proj", "4.self_attn.k_norm"]),
    ],
)
def test_what_a_published_checkpoint_holds_to_no_use_is_passed_over(
    random_model, tmp_path, caplog, name, changes, tensors
):
    def scores():
        llm = load(folder, device="reference", kv_cache_memory_bytes="4M")
        return score(llm, random_tokens(9))

    folder = shutil.copytree(random_model(MODELS[name][0], **MODELS[name][1]), tmp_path / "copy")
    before = scores()
    edit_json(folder / "config.json", **changes)
    extra = {f"model.layers.{each}.weight": torch.ones(3) for each in tensors}
    edit_tensors(folder, lambda stored: stored.update(extra))
    np.testing.assert_array_equal(scores(), before)
    assert "WARNING" not in caplog.text


def test_only_layers_with_a_cache_of_their_own_need_scales_for_it(random_model, tmp_path):
    folder = shutil.copytree(
        random_model("gemma4_text", **MODELS["gemma4_text"][1]), tmp_path / "m"
    )
    scales = {
        f"model.layers.{layer}.self_attn.{side}_proj.{side}_scale": torch.tensor(layer + 2.0)
        for layer in range(3)
        for side in "kv"
    }
    edit_tensors(folder, lambda stored: stored.update(scales))
    llm = load(folder, kv_cache_dtype="fp8", kv_cache_memory_bytes="4M")
    found = [{*k, *v} for k, v in llm._offline.plan.kv_scales]
    assert found == [{2.0}, {3.0}, {4.0}, set(), set()]
    assert np.isfinite(score(llm, random_tokens(30))).all()
