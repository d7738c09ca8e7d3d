"""Quantizes a model for vLLM: `python to_compressed.py MODEL_FOLDER w8a8|w4a16 OUTPUT_FOLDER`.

These are compressed-tensors' schemes, rounded to nearest. As usual there, the head keeps 16 bits.
"""

import sys

import torch
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import AutoModelForCausalLM

GROUP = 32  # of four-bit weights, as in the other engines


@torch.no_grad()
def main(folder: str, weights: str, output: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16")
    scheme = quantization.preset_name_to_scheme(weights.upper(), ["Linear"])
    if scheme.weights.group_size:
        scheme.weights.group_size = GROUP
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            groups = module.weight.view(*module.weight_scale.shape, -1)
            scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
            module.weight_scale.copy_(scale)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(output)
    compressor.update_config(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
