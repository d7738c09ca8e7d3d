"""Run in llama.cpp's environment, as `to_gguf.py FOLDER TYPE OUTPUT`.

It converts Llama, Granite MoE, and a Qwen3.5 whose delta nets have a key head for each head.
llama.cpp's own converter is not in its wheel, and needs a tokenizer, which the 1B shape lacks.
Rotary scaling is left out: only that shape has it, its weights are random, and it costs no time.
A quantized type is made from the folder's bf16.gguf by llama.cpp itself, with its defaults.
"""

import ctypes
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import gguf
import llama_cpp
import ml_dtypes
import numpy as np
from safetensors import safe_open

_FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


def _tensors(folder: str) -> Iterator[tuple[str, np.ndarray]]:
    for path in sorted(Path(folder).glob("*.safetensors")):
        with safe_open(path, "np") as file:
            for key in file.keys():  # noqa: SIM118 (no dict)
                values = file.get_tensor(key).astype(np.float32)
                if "input_linear" not in key:
                    yield key, values
                    continue
                for half, each in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
                    yield f"blk.{key.split('.')[2]}.ffn_{half}_exps.weight", each.copy()


def _from_qwen3_5(key: str, values: np.ndarray) -> tuple[str, np.ndarray]:
    if key.endswith("A_log"):
        return key, -np.exp(values)
    if key.endswith("norm.weight") and "linear_attn" not in key:
        return key, values + 1
    key = key.replace("dt_bias", "dt_proj.bias")
    return key, values.squeeze(1) if "conv1d" in key else values


def _describe_qwen3_5(writer: gguf.GGUFWriter, config: dict) -> None:
    heads, rope = config["linear_num_value_heads"], config["rope_parameters"]
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(config["head_dim"] * rope["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    writer.add_full_attention_interval(config["full_attention_interval"])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_inner_size(heads * config["linear_value_head_dim"])


def convert(folder: str, kind: str, output: str) -> None:
    config = json.loads(Path(folder, "config.json").read_text())
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    head_size = config["hidden_size"] // heads
    hybrid = config["model_type"] == "qwen3_5_text"
    family = "qwen35" if hybrid else config["model_type"]
    writer = gguf.GGUFWriter(output, family, use_temp_file=True)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if hybrid:
        _describe_qwen3_5(writer, config)
    else:
        writer.add_rope_freq_base(config["rope_theta"])
        writer.add_rope_dimension_count(head_size)
    if family == "granitemoe":
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])
    arch = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(arch, layers)
    for key, values in _tensors(folder):
        if hybrid:
            key, values = _from_qwen3_5(key, values)
        elif "q_proj" in key or "k_proj" in key:
            # Its rotary embedding pairs neighbouring channels, not the two halves of a head.
            halves = values.reshape(-1, 2, head_size // 2, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        plain = values.ndim == 1 or "router" in key or "conv1d" in key
        stored = gguf.GGMLQuantizationType["F32" if plain else kind]
        name = names.get_name(key, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(name, values.astype(_FLOATS[stored.name]), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(folder: str, kind: str, output: str) -> None:
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    source = f"{folder}/bf16.gguf"
    if llama_cpp.llama_model_quantize(source.encode(), output.encode(), ctypes.byref(params)):
        sys.exit(f"llama.cpp cannot quantize {source}")


def main(folder: str, kind: str, output: str) -> None:
    (convert if kind.upper() in _FLOATS else quantize)(folder, kind.upper(), output)


if __name__ == "__main__":
    main(*sys.argv[1:])
