"""A small random model of every registered family, and of some of their unusual settings."""

import pytest

from octavo.models.registry import ARCHITECTURES

SHORT = {"original_max_position_embeddings": 32}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_MIXED = {"num_hidden_layers": 3, "sliding_window": 21}
_MIXED |= {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **settings}}


def longrope(pairs):
    factors = {
        "short_factor": [1 + i / 9 for i in range(pairs)],
        "long_factor": [*range(2, 2 + pairs)],
    }
    return rope("longrope", **factors) | SHORT


def _by_layer(full):
    local = {"rope_type": "default", "rope_theta": 300.0}
    return {
        "rope_parameters": {"full_attention": full["rope_parameters"], "sliding_attention": local}
    }


_GEMMA3 = _MIXED | _by_layer(rope("linear", factor=8.0)) | {"query_pre_attn_scalar": 31}
_MINISTRAL3 = rope("yarn", factor=32.0, llama_4_scaling_beta=0.3, **SHORT)
_HALF = {"head_dim": 20}  # of which RoPE takes half
_GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 0.7}
_GRANITE |= {"residual_multiplier": 0.4, "attention_multiplier": 0.13}
_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 42}
_LOCAL = {"num_experts_per_tok": 3, "num_local_experts": 5, "intermediate_size": 42}
_GEMMA4 = {"sliding_window": 21, "global_head_dim": 40, "vocab_size_per_layer_input": 211}
_GEMMA4 |= {
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 0,
}
_GEMMA4_K_IS_V = _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_SHARED = _GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", *_GEMMA4["layer_types"] * 2],
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 7,
    "use_double_wide_mlp": True,
}
_HYBRID = {"num_hidden_layers": 3}
_HYBRID |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_DELTA = _HYBRID | {"head_dim": 24, "linear_key_head_dim": 20, "linear_value_head_dim": 35}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA_MOE = _DELTA | _EXPERTS | {"num_experts": 5, "shared_expert_intermediate_size": 50}
_QWEN3_5 = _DELTA | rope("default", mrope_section=[1, 1, 1], partial_rotary_factor=0.25)
_GRANITE4 = _GRANITE | _HYBRID | _LOCAL | {"shared_intermediate_size": 50}
_GRANITE4 |= {"mamba_n_heads": 6, "mamba_d_state": 19}
_NEMOTRON = _EXPERTS | {"mamba_num_heads": 8, "mamba_head_dim": 11, "ssm_state_size": 33}
_NEMOTRON |= {"n_groups": 2, "moe_shared_expert_intermediate_size": 50, "num_hidden_layers": 5}
_NEMOTRON |= {"hybrid_override_pattern": "M*EM-", "routed_scaling_factor": 1.5}
_LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_LATENT = _EXPERTS | {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "head_dim": 10}
_LATENT |= {"kv_lora_rank": 44, "q_lora_rank": 37, "qk_rope_head_dim": 10, "v_head_dim": 19}
_LATENT |= {"qk_nope_head_dim": 21, "first_k_dense_replace": 1, "num_key_value_heads": 6}
_LATENT |= {"routed_scaling_factor": 1.5}
_LATENT_YARN = rope("yarn", factor=32.0, mscale=0.8, mscale_all_dim=0.6, **SHORT)

# What a family needs beyond `save_random_model` to show all that it does.
_SETTINGS = {
    "deepseek_v3": _LATENT | _LATENT_YARN,
    "gemma2": _MIXED | {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 2.5},
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3 | {"final_logit_softcapping": 9.0},
    "gemma4": _GEMMA4_K_IS_V
    | {"pad_token_id": 0}
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 42},
    "gemma4_text": _GEMMA4_SHARED | {"final_logit_softcapping": 9.0},
    "glm": _HALF,
    "glm4": _HALF,
    "glm4_moe": _HALF
    | _EXPERTS
    | {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5}
    | {"use_qk_norm": True, "attention_bias": True},
    "gpt_oss": _LOCAL
    | {"sliding_window": 21, "swiglu_limit": 1.5}
    | rope("yarn", factor=32.0, truncate=False, **SHORT),
    "granite": _GRANITE,
    "granitemoe": _GRANITE | _LOCAL,
    "granitemoehybrid": _GRANITE4,
    "kimi_k25": _LATENT | {"attention_bias": True},
    "lfm2": _LFM2 | {"conv_bias": True, "block_multiple_of": 8},
    "lfm2_moe": _LFM2 | _EXPERTS | {"num_experts": 5, "num_dense_layers": 1},
    "lfm2_vl": _LFM2 | {"conv_L_cache": 2, "wrapper": {"projector_hidden_size": 16}},
    "minimax_m2": _HALF | _LOCAL | {"rotary_dim": 10},
    "ministral": _MIXED,
    "ministral3": _MINISTRAL3,
    "mistral": {"sliding_window": 21},
    "mistral3": {"text_type": "ministral3"} | _MINISTRAL3,
    "mixtral": _LOCAL | {"sliding_window": 21},
    "nemotron_h": _NEMOTRON,
    "olmoe": {"hidden_size": 132, "num_experts": 5, "num_experts_per_tok": 3},
    "olmo3": _MIXED | _by_layer(rope("yarn", factor=32.0, **SHORT)),
    "phi": _HALF,
    "phi3": {"head_dim": 16, "partial_rotary_factor": 0.75, "sliding_window": 33},
    "qwen2": {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1},
    "qwen2_moe": _EXPERTS
    | {"num_experts": 5, "shared_expert_intermediate_size": 50, "use_sliding_window": True}
    | {"sliding_window": 37},
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5 | _DELTA_MOE,
    "qwen3_5_moe_text": _QWEN3_5 | _DELTA_MOE,
    "qwen3_5_text": _QWEN3_5 | {"attention_bias": True, "tie_word_embeddings": True},
    "qwen3_moe": _EXPERTS | {"num_experts": 37, "norm_topk_prob": True, "mlp_only_layers": [0]},
    "qwen3_next": _DELTA_MOE | {"mlp_only_layers": [0], "linear_conv_kernel_dim": 3},
    "qwen3_vl": rope("default", mrope_section=[5, 3, 3], mrope_interleaved=True),
    "smollm3": {"num_hidden_layers": 4, "no_rope_layers": [1, 0, 1, 0]}
    | {"use_sliding_window": True, "sliding_window": 21, "attention_bias": True, "mlp_bias": True},
}
FAMILIES = {kind: (kind, _SETTINGS.get(kind, {})) for kind in ARCHITECTURES.values()}
VARIANTS = {
    "llama, tied and biased": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama3 RoPE": ("llama", rope("llama3", **LLAMA3, original_max_position_embeddings=256)),
    "linear RoPE": ("llama", rope("linear", factor=3.0)),
    "YaRN": ("qwen2", rope("yarn", factor=4.0, original_max_position_embeddings=256)),
    "YaRN, tuned": (
        "llama",
        rope("yarn", factor=32.0, truncate=False, beta_fast=8.0, attention_factor=1.3, **SHORT),
    ),
    "gpt2, unusual": (
        "gpt2",
        {"activation_function": "gelu", "scale_attn_by_inverse_layer_idx": True}
        | {"tie_word_embeddings": False},
    ),
    "phi with QK-norm, tied": (
        "phi",
        {"hidden_size": 120, "head_dim": 20, "qk_layernorm": True, "tie_word_embeddings": True},
    ),
    "olmo2 with one KV head": ("olmo2", {"num_key_value_heads": 1, "attention_bias": True}),
    "mistral3 over mistral": ("mistral3", {"sliding_window": None}),
    "gemma4 with heads of 512": ("gemma4_text", _GEMMA4_K_IS_V | {"global_head_dim": 512}),
    "mixtral, fused": ("mixtral", _LOCAL | {"original_format": False}),
    "granitemoe, renamed": ("granitemoe", _LOCAL | {"original_format": False}),
    "granite 4, dense and with RoPE": (
        "granitemoehybrid",
        _GRANITE4
        | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 2}
        | {"mamba_proj_bias": True, "mamba_conv_bias": False},
    ),
    "nemotron with narrow experts": (
        "nemotron_h",
        _NEMOTRON | {"moe_latent_size": 34, "mlp_bias": True, "original_format": False},
    ),
    "deepseek, unusual": ("deepseek_v3", _LATENT | {"q_lora_rank": None, "rope_interleave": False}),
    "LongRoPE": ("phi3", {"hidden_size": 132, **longrope(11)}),
}
MODELS = FAMILIES | VARIANTS


def every_model(*quick):
    """`make test` runs the quick ones, or all if none is named. `make test-models` runs all."""
    slow = pytest.mark.exhaustive
    cases = [
        pytest.param(each, marks=slow if quick and each not in quick else ()) for each in MODELS
    ]
    return pytest.mark.parametrize("name", cases)
