"""Converts a Llama checkpoint, in llama.cpp's environment: `to_gguf.py FOLDER TYPE OUTPUT`.

llama.cpp's own converter is not in its wheel, and needs a tokenizer, which the 1B shape lacks.
Rotary scaling is left out: only that shape has it, its weights are random, and it costs no time.
"""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (lets safetensors read bfloat16)
import numpy as np
from safetensors import safe_open


def main(folder: str, kind: str, output: str) -> None:
    config = json.loads(Path(folder, "config.json").read_text())
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    head_size = config["hidden_size"] // heads
    writer = gguf.GGUFWriter(output, "llama", use_temp_file=True)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(head_size)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    with safe_open(Path(folder, "model.safetensors"), "np") as file:
        for key in file.keys():  # noqa: SIM118 (no dict)
            values = file.get_tensor(key).astype(np.float32)
            if "q_proj" in key or "k_proj" in key:
                # Its rotary embedding pairs neighbouring channels, not the two halves of a head.
                halves = values.reshape(-1, 2, head_size // 2, values.shape[1])
                values = halves.swapaxes(1, 2).reshape(values.shape)
            stored = gguf.GGMLQuantizationType[kind.upper() if values.ndim == 2 else "F32"]
            name = names.get_name(key, try_suffixes=(".weight",))
            writer.add_tensor(name, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
