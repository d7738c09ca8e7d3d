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

# What a family needs beyond `save_random_model` to show all that it does.
_SETTINGS = {
    "gemma2": _MIXED | {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 2.5},
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3 | {"final_logit_softcapping": 9.0},
    "glm": _HALF,
    "glm4": _HALF,
    "granite": {"embedding_multiplier": 3.0, "logits_scaling": 0.7}
    | {"residual_multiplier": 0.4, "attention_multiplier": 0.13},
    "ministral": _MIXED,
    "ministral3": _MINISTRAL3,
    "mistral": {"sliding_window": 21},
    "mistral3": {"text_type": "ministral3"} | _MINISTRAL3,
    "olmo3": _MIXED | _by_layer(rope("yarn", factor=32.0, **SHORT)),
    "phi": _HALF,
    "phi3": {"head_dim": 16, "partial_rotary_factor": 0.75, "sliding_window": 33},
    "qwen2": {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1},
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
