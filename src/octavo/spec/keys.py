"""The keys of a config that Octavo need not read, and those that it cannot obey."""

import re

from octavo.spec.fields import Fields


def _any_of(words: str) -> re.Pattern[str]:
    return re.compile("|".join(words.split()))


# They concern training, generation, other heads or other programs, or are read elsewhere.
HARMLESS_IN_CONFIG = _any_of(r"""
    _.* .*_token_id .*dropout.* .*_pdrop .*_version summary_.* output_.* unsloth_.* use_flash_.*
    architectures model_type (torch_)?dtype compression_config transformers_weights auto_map
    initializer_range use_cache pretraining_tp gradient_checkpointing n_ctx is_llama_config
    is_decoder reorder_and_upcast_attn add_cross_attention max_window_layers attn_implementation
    return_dict.* id2label label2id num_labels problem_type finetuning_task task_specific_params
    tokenizer_class name_or_path transformers\.js_config chunk_size_feed_forward use_bfloat16
    (max|min)_length max_(sequence_length|seq_len|new_tokens) model_max_length seq_length do_sample
    temperature top_[kp] typical_p .*_penalty num_beam.* num_return_sequences .*suppress_tokens
    bad_words_ids early_stopping .*no_repeat_ngram_size tie_encoder_decoder
    original_max_position_embeddings n_special predict_special_tokens cache_implementation
    router_(aux_loss_coef|jitter_noise) experts_per_token initial_context_length (num|use)_mtp.*
    mtp_.* num_nextn_predict_layers mlp_intermediate_size shared_moe_mode
    layernorm_(mlp|(full|linear)_attention)_beta aux_loss_alpha seq_aux ep_size num_logits_to_keep
    mamba_ssm(_cache)?_dtype chunk_size time_step_(min|max|floor) residual_in_fp32
    rescale_prenorm_residual moe_shared_expert_overlap qk_head_dim
""")
HARMLESS_IN_ROTARY = _any_of("(rope_)?type finetuned (original_)?max_position_embeddings mrope_.*")
# A wrapper's keys that hold for its text model too, and those that concern images alone.
WHOLE = _any_of("_.* (torch_)?dtype tie_word_embeddings (quantization|compression)_config")
HARMLESS_IN_WRAPPER = _any_of(f"""
    {HARMLESS_IN_CONFIG.pattern} {WHOLE.pattern} (vision|image|video|mm|audio|[be]o[ai])_.*
    .*projector_.* spatial_merge_size ignore_index use_unified_vision_chunk projection_.*
    .*_image_.* downsample_factor (en|de)coder_patch_size (max|min)_(tiles|num_patches|pixels.*)
    tile_size use_thumbnail
""")
# Besides what the readers take, these say how a tool found its codes, or concern activations.
KNOWN_IN_QUANTIZATION = _any_of(r"""
    _.* .*version kv_cache.* act_.* activation_.* modules_.* enable_.* use_.* exllama_config
    (w_)?bits? (q_)?group_size sym zero_point desc_act static_groups lm_head dynamic extra_config
    (checkpoint_|packing_|is_marlin_)?format backend pack_dtype data_type weight_block_size
    ignore ignored_layers exclude exclude_modules quant_method method quantization producer
    quant_library quant_algo config_groups quantization_status global_compression_ratio meta
    damp_.* true_sequential model_(name_or_path|file_base_name|seqlen|free) dataset tokenizer
    batch_size pad_token_id block_name_to_quantize module_name_preceding_first_block
    cache_block_outputs max_input_length do_fuse fuse_max_seq_len mse amp iters n_?samples seqlen
    (minmax_)?lr scale_(dtype|fmt) gradient_accumulate_steps train_bs low_gpu_mem_usage n_?blocks
    to_quant_block_names quant_block_list dequantize expert_dtype quant_mode softmax_quant_spec
    export pack_method log_severity_level
""")

_IMPOSSIBLE = {
    "per_layer_config": "settings for single layers",
    "attention_chunk_size": "chunked attention",
}


def refuse_impossible(fields: Fields, by_layer: bool) -> None:
    """Transformers obeys these in every family. Some here take settings `by_layer`."""
    if not fields.get("is_causal", bool, True):
        fields.refuse("is_causal is false, and Octavo has only causal attention")
    for key, feature in _IMPOSSIBLE.items():
        if fields.raw.get(key) and not (by_layer and key == "per_layer_config"):
            fields.refuse(f"{key} asks for {feature}, which Octavo does not have")
