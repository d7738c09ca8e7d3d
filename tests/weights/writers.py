"""Each format's own tool, for `make_fixtures.py`.

A tool quantizes the model in `base` into `out`, and returns what its loader makes of `out`.
"""

import copy
import json
import os
import random
import re
import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

VOCAB = 64
SAMPLES = [random.Random(seed).choices(range(VOCAB), k=64) for seed in range(2, 10)]


def gptqmodel(base, out, **settings):
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # its default is too low on two cores
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    backend, config = BACKEND.GPTQ_TORCH, QuantizeConfig(offload_to_disk=False, **settings)
    model = GPTQModel.load(base, config, dtype=torch.float16)
    samples = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in SAMPLES]
    model.quantize(samples, backend=backend)
    model.save(out)
    return GPTQModel.load(out, device="cpu", backend=backend, dtype=torch.float16).model


def auto_round(base, out, format, **settings):
    from auto_round import AutoRound

    tool = AutoRound(base, iters=0, disable_opt_rtn=True, device_map="cpu", **settings)
    tool.quantize_and_save(out + "-parent", format=format)
    shutil.copytree(next(Path(out + "-parent").rglob("config.json")).parent, out)
    if format == "fp8":
        return AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    loader = transformers.AutoRoundConfig(backend="torch")
    return AutoModelForCausalLM.from_pretrained(out, quantization_config=loader)


def autoawq(base, out, **settings):
    from awq import AutoAWQForCausalLM
    from awq.modules.linear import gemm

    gemm.TRITON_AVAILABLE = False  # its kernels need a GPU
    model = AutoAWQForCausalLM.from_pretrained(base, device_map="cpu")
    tokenizer = AutoTokenizer.from_pretrained(base)
    model.quantize(tokenizer, settings, calib_data=SAMPLES, max_calib_seq_len=64, apply_clip=False)
    model.save_quantized(out)
    # Its loader needs a GPU or IPEX, so the file goes back into its own packed modules.
    model.model.load_state_dict(load_file(f"{out}/model.safetensors"))
    for module in model.model.modules():
        if hasattr(module, "qweight"):  # they multiply in float16 only
            module.register_forward_pre_hook(lambda module, inputs: module.half() and None)
    return model.model


def _compress(model, base, out, modifier="QuantizationModifier", **settings):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers import quantization

    oneshot(
        model=model,
        processor=AutoTokenizer.from_pretrained(base),
        recipe=getattr(quantization, modifier)(**{"ignore": ["lm_head"]} | settings),
        dataset=Dataset.from_dict({"input_ids": SAMPLES}),
        num_calibration_samples=len(SAMPLES),
        max_seq_length=64,
    )
    model.save_pretrained(out, save_compressed=True)


def llmcompressor(base, out, lazy=False, **settings):
    from compressed_tensors.quantization import disable_quantization

    _compress(AutoModelForCausalLM.from_pretrained(base, dtype="auto"), base, out, **settings)
    loader = transformers.CompressedTensorsConfig(run_compressed=lazy)
    loaded = AutoModelForCausalLM.from_pretrained(
        out, dtype=torch.float32, quantization_config=loader
    )
    return loaded.apply(disable_quantization)  # of activations, which Octavo leaves as they are


def llmcompressor_2025(base, out, **settings):
    """Later releases cannot write act-order, or load a scheme for the cache alone."""
    return llmcompressor(base, out, lazy=True, **settings)


def transformers_fp8(base, out, **settings):
    """Transformers quantizes a whole model only on a GPU, so its operation is called by hand."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    config = transformers.FineGrainedFP8Config(**settings)
    shutil.copytree(base, out)
    tensors = load_file(f"{base}/model.safetensors")
    left = tuple(config.modules_to_not_convert or ())
    matrices = (key for key in tensors if key.endswith(("proj.weight", "proj")))
    chosen = {key: tensors[key] for key in matrices if not key.startswith(left)}
    tensors |= Fp8Quantize(FineGrainedFP8HfQuantizer(config)).convert(chosen)
    _save(out, tensors, config.to_dict())
    if not any(key.endswith("proj") for key in tensors):
        return _plain(out)
    undo = Fp8Dequantize(None)._dequantize_one  # on a CPU, the loader drops fused experts' scales
    return _dequantized(_plain(base), out, lambda own: undo(own["weight"], own["scale_inv"]))


def gpt_oss_mxfp4(base, out):
    """OpenAI's quantizer needs a GPU. ModelOpt's finds the codes, and Transformers reads them."""
    from modelopt.torch.quantization.qtensor import MXFP4QTensor

    shutil.copytree(base, out)
    tensors = load_file(f"{base}/model.safetensors")
    for key in [key for key in tensors if key.endswith("_proj")]:
        rows = tensors.pop(key).mT.contiguous()
        codes, scales = MXFP4QTensor.quantize(rows, 32)
        tensors[f"{key}_blocks"] = codes._quantized_data.reshape(*rows.shape[:2], -1, 16)
        tensors[f"{key}_scales"] = scales.reshape(*rows.shape[:2], -1)
    left = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    _save(out, tensors, {"quant_method": "mxfp4", "modules_to_not_convert": left})
    return _plain(out, quantization_config=transformers.Mxfp4Config(dequantize=True))


def llmcompressor_fp4(base, out, **settings):
    """Its loader rounds to bfloat16, so its decompressor is called by hand, in float32."""
    from compressed_tensors.compressors import BaseCompressor, nvfp4
    from compressed_tensors.quantization import QuantizationConfig
    from llmcompressor.modeling.moe.linearize import load_quantizable_moe
    from llmcompressor.modifiers.quantization.quantization import mixin

    plain = _plain(base)  # before the next line changes how Transformers loads experts
    with load_quantizable_moe():
        model = AutoModelForCausalLM.from_pretrained(base, dtype="auto")
    # So that each part of a fused matrix has a global scale of its own.
    with mock.patch.object(mixin, "fuse_weight_observers"):
        _compress(model, base, out, targets="Linear", **settings)
    config = QuantizationConfig.model_validate(_config(out)["quantization_config"])
    [scheme] = config.config_groups.values()
    tool = BaseCompressor.get_value_from_registry(config.format)
    unpack = partial(nvfp4.base.unpack_fp4_from_uint8, dtype=torch.float32)
    with mock.patch.object(nvfp4.base, "unpack_fp4_from_uint8", unpack):
        return _dequantized(plain, out, lambda tensors: tool.decompress(tensors, scheme)["weight"])


def modelopt(base, out, recipe, fp8=None):
    """It has no loader for what it exports, so its own tensor types dequantize that."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    def dequantize(tensors):
        codes, scales = tensors["weight"], tensors["weight_scale"]
        if codes.dtype != torch.uint8:
            return FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scales)
        turn = (lambda x: x.mT.contiguous()) if codes.ndim == 3 else (lambda x: x)  # gpt-oss
        codes, scales = turn(codes), turn(scales)
        packed = NVFP4QTensor((*codes.shape[:-1], 2 * codes.shape[-1]), torch.float32, codes)
        factor = tensors["weight_scale_2"]
        return turn(packed.dequantize(scale=scales, double_scale=factor, block_sizes={-1: 16}))

    settings = copy.deepcopy(getattr(mtq, recipe))
    for side in ("weight", "input") if fp8 else ():
        rule = {"quantizer_name": f"{fp8}*{side}_quantizer", "cfg": {"num_bits": (4, 3)}}
        settings["quant_cfg"].append(rule)
    model = AutoModelForCausalLM.from_pretrained(base, dtype="auto")
    mtq.quantize(model, settings, lambda model: model(torch.tensor(SAMPLES)))
    export_hf_checkpoint(model, export_dir=out)
    return _dequantized(_plain(base), out, dequantize)


def _config(folder):
    return json.loads(Path(folder, "config.json").read_text())


def _save(out, tensors, scheme):
    save_file(tensors, f"{out}/model.safetensors", {"format": "pt"})
    config = _config(out) | {"quantization_config": scheme}
    Path(out, "config.json").write_text(json.dumps(config, indent=2))


def _plain(folder, **loading):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **loading)


def _dequantized(model, out, dequantize):
    """Replaces each matrix that `out` has scales for with what `dequantize` makes of it."""
    stored, tensors = load_file(f"{out}/model.safetensors"), model.state_dict()
    ends = (re.fullmatch(r"(.*proj[._])(weight_scale|scale_inv)", key) for key in stored)
    for prefix in (match[1] for match in ends if match):
        own = {key.removeprefix(prefix): stored[key] for key in stored if key.startswith(prefix)}
        module = prefix[:-1].replace("block_sparse_moe", "mlp")
        if module in tensors:  # a stack of experts
            place, own["weight"] = tensors[module], stored[module]
        elif (place := tensors.get(f"{module}.weight")) is None:  # the tool took a stack apart
            stack, expert, name = module.rsplit(".", 2)
            place = tensors[f"{stack}.{name if name == 'down_proj' else 'gate_up_proj'}"]
            place = place[int(expert)].chunk(1 + (name != "down_proj"))[name == "up_proj"]
        place.copy_(dequantize(own))
    return model


PACKAGES = {
    gptqmodel: ["gptqmodel"],
    auto_round: ["auto-round"],
    autoawq: ["autoawq"],
    llmcompressor: ["llmcompressor", "compressed-tensors"],
    llmcompressor_2025: ["llmcompressor", "compressed-tensors"],
    llmcompressor_fp4: ["llmcompressor", "compressed-tensors"],
    modelopt: ["nvidia-modelopt"],
    gpt_oss_mxfp4: ["nvidia-modelopt"],
    transformers_fp8: [],
}
