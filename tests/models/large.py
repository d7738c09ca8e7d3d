"""The shapes of large models with recurrent layers or latent attention."""

_COMMON = {"dtype": "bfloat16", "max_position_embeddings": 131072}
HYBRIDS = {
    "qwen3.5-27b": _COMMON
    | {"model_type": "qwen3_5_text", "vocab_size": 248320, "num_hidden_layers": 64}
    | {"hidden_size": 5120, "intermediate_size": 17408, "num_attention_heads": 24}
    | {"linear_num_value_heads": 48},
    "nemotron-3-nano": _COMMON
    | {"model_type": "nemotron_h", "vocab_size": 131072, "hybrid_override_pattern": "MEMEM*E" * 7}
    | {"hidden_size": 2688, "intermediate_size": 1856, "num_attention_heads": 32}
    | {"num_key_value_heads": 2, "mamba_num_heads": 64, "n_routed_experts": 128}
    | {"num_experts_per_tok": 6, "moe_intermediate_size": 1856}
    | {"moe_shared_expert_intermediate_size": 3712},
    "deepseek-v3": _COMMON
    | {"model_type": "deepseek_v3", "vocab_size": 129280, "num_hidden_layers": 61}
    | {"hidden_size": 7168, "intermediate_size": 18432, "num_attention_heads": 128}
    | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
}
