"""Has each format's own tool quantize a tiny random model, and its own loader score some tokens.

    python tests/weights/make_fixtures.py [NAME or TOOL ...]

It imports nothing of Octavo's, and needs no GPU and no network. Each fixture's `expected.json`
names the versions that made it. Those of `autoawq` and `llmcompressor_2025` need an environment of
their own, with Transformers 4.
"""

import importlib.metadata
import json
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

FIXTURES = Path(__file__).resolve().parent / "fixtures"
VOCAB = 64
TOKENS = random.Random(1).choices(range(VOCAB), k=48)
SAMPLES = [random.Random(seed).choices(range(VOCAB), k=64) for seed in range(2, 10)]
_LLAMA = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
_GPT2 = {"n_embd": 64, "n_inner": 96, "n_layer": 2, "n_head": 4, "n_positions": 64}


def save_model(folder, model_type="llama", dtype=torch.float16, **settings):
    shape = _GPT2 if model_type == "gpt2" else _LLAMA
    ids = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **shape | ids | settings)
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        norm_weight = parameter.ndim == 1 and name.endswith("weight")
        parameter.data.normal_(1.0 if norm_weight else 0.0, 0.12)
        if name.endswith("o_proj.weight"):  # groups of one sign have zero points at the extremes
            parameter.data[3, :32].abs_()
            parameter.data[12, 32:].abs_().neg_()
    model.to(dtype).save_pretrained(folder)
    words = {f"token_{i}": i for i in range(VOCAB)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="token_0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"eos_token": "token_0", "pad_token": "token_0"}
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)
    fast.save_pretrained(folder)


# A tool quantizes the model in `base` into `out`, and returns what its loader makes of `out`.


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


def llmcompressor(base, out, modifier="QuantizationModifier", lazy=False, **settings):
    from compressed_tensors.quantization import disable_quantization
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers import quantization

    model = AutoModelForCausalLM.from_pretrained(base, dtype="auto")
    oneshot(
        model=model,
        processor=AutoTokenizer.from_pretrained(base),
        recipe=getattr(quantization, modifier)(**{"ignore": ["lm_head"]} | settings),
        dataset=Dataset.from_dict({"input_ids": SAMPLES}),
        num_calibration_samples=len(SAMPLES),
        max_seq_length=64,
    )
    model.save_pretrained(out, save_compressed=True)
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
    from transformers.integrations.finegrained_fp8 import Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    config = transformers.FineGrainedFP8Config(**settings)
    shutil.copytree(base, out)
    tensors = load_file(f"{base}/model.safetensors")
    left = tuple(config.modules_to_not_convert or ())
    chosen = {k: v for k, v in tensors.items() if "proj.weight" in k and not k.startswith(left)}
    tensors |= Fp8Quantize(FineGrainedFP8HfQuantizer(config)).convert(chosen)
    save_file(tensors, f"{out}/model.safetensors", {"format": "pt"})
    path = Path(out, "config.json")
    stored = json.loads(path.read_text()) | {"quantization_config": config.to_dict()}
    path.write_text(json.dumps(stored, indent=2))
    return AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)


def _group(*targets, bits, size=32, **weights):
    strategy = {"strategy": "group", "group_size": size} if size else {"strategy": "channel"}
    return {"targets": list(targets), "weights": {"num_bits": bits} | strategy | weights}


QWEN, GPT2 = {"model_type": "qwen2"}, {"model_type": "gpt2"}
BFLOAT16 = {"dtype": torch.bfloat16}
FP8 = {"num_bits": 8, "type": "float"}

# A name, the tool, the model's settings and the tool's.
RECIPES = {
    "gptq-int4-act-order": (
        gptqmodel, {"mlp_bias": True}, {"bits": 4, "group_size": 32, "sym": False, "desc_act": True}
    ),
    "gptq-int8": (gptqmodel, QWEN, {"bits": 8, "group_size": 32, "sym": True, "desc_act": False}),
    "gptq-int8-rows": (
        gptqmodel, {}, {"bits": 8, "group_size": -1, "sym": False, "act_group_aware": False}
    ),
    "gptq-zero-points": (
        gptqmodel, {},
        {"bits": 4, "group_size": 32, "sym": False, "act_group_aware": False,
         "dynamic": {r"+:.*\.1\..*o_proj": {"bits": 8}}},
    ),
    "gptq-v2-head": (
        gptqmodel, {},
        {"bits": 4, "group_size": 16, "sym": False, "format": "gptq_v2", "lm_head": True},
    ),
    "gptq-dynamic": (
        gptqmodel, {},
        {"bits": 4, "group_size": 32, "desc_act": False, "dynamic": {
            r"+:.*\.0\..*v_proj": {"bits": 8, "group_size": 16, "sym": False},
            r"-:.*\.1\..*k_proj": {},
            r"-:.*\.0\..*down_proj": {},
        }},
    ),
    "gptq-gpt2": (gptqmodel, GPT2, {"bits": 4, "group_size": 32, "sym": False, "desc_act": True}),
    "gptq-short-group": (gptqmodel, {}, {"bits": 4, "group_size": 64, "desc_act": False}),
    "awq": (
        autoawq, {"attention_bias": True},
        {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"},
    ),
    "auto-round-mixed": (
        auto_round, {},
        {"format": "auto_round", "bits": 4, "group_size": 32, "sym": True, "layer_config": {
            "model.layers.0.mlp.up_proj": {"bits": 8},
            "model.layers.1.self_attn.o_proj": {"bits": 16},
        }},
    ),
    "auto-round-awq": (
        auto_round, {}, {"format": "auto_round:auto_awq", "bits": 4, "group_size": 32, "sym": False}
    ),
    "tensors-int4": (
        llmcompressor, BFLOAT16,
        {"config_groups": {"0": _group("Linear", bits=4, symmetric=False)}},
    ),
    "tensors-int4-act-order": (
        llmcompressor_2025, BFLOAT16,
        {"modifier": "GPTQModifier", "actorder": "group",
         "config_groups": {"0": _group("Linear", bits=4)}},
    ),
    "tensors-mixed": (
        llmcompressor, BFLOAT16,
        {"ignore": ["re:.*1.mlp.down_proj"], "config_groups": {
            "0": _group("re:.*self_attn.*proj", "lm_head", bits=8, size=None, symmetric=False),
            "1": _group("re:.*mlp.*proj", bits=4, size=16),
        }},
    ),
    "tensors-w8a8": (llmcompressor, BFLOAT16, {"targets": "Linear", "scheme": "W8A8"}),
    "tensors-fp8-tensor": (llmcompressor, BFLOAT16, {"targets": "Linear", "scheme": "FP8"}),
    "tensors-fp8-rows": (
        llmcompressor, BFLOAT16 | QWEN | {"tie_word_embeddings": True},
        {"targets": "Linear", "scheme": "FP8_DYNAMIC"},
    ),
    "tensors-fp8-block": (
        llmcompressor, BFLOAT16,
        {"config_groups": {"0": {
            "targets": ["Linear"],
            "weights": FP8 | {"strategy": "block", "block_structure": [64, 32]},
        }}},
    ),
    "tensors-cache-only": (
        llmcompressor_2025, BFLOAT16 | {"num_hidden_layers": 1},
        {"kv_cache_scheme": FP8 | {"strategy": "tensor"}},
    ),
    "fp8-block": (
        transformers_fp8, BFLOAT16 | {"model_type": "qwen3", "head_dim": 16},
        {"weight_block_size": (16, 32), "modules_to_not_convert": ["model.layers.1.self_attn"]},
    ),
    "fp8-tensor": (transformers_fp8, BFLOAT16, {"weight_block_size": None}),
}  # fmt: skip

_PACKAGES = {
    gptqmodel: ["gptqmodel"],
    auto_round: ["auto-round"],
    autoawq: ["autoawq"],
    llmcompressor: ["llmcompressor", "compressed-tensors"],
    llmcompressor_2025: ["llmcompressor", "compressed-tensors"],
    transformers_fp8: [],
}


def make(name):
    tool, model, settings = RECIPES[name]
    with tempfile.TemporaryDirectory() as work:
        os.chdir(work)  # the tools leave logs, and write their paths into the configs
        save_model("base", **model)
        loaded = tool("./base", "./out", **settings).eval()
        torch.nn.Module.float(loaded)  # Transformers' own method declines quantized models
        with torch.no_grad():
            logprobs = loaded(torch.tensor([TOKENS])).logits[0].float().log_softmax(-1)
        shutil.rmtree(FIXTURES / name, ignore_errors=True)
        (FIXTURES / name).mkdir(parents=True)
        for file in ("config.json", "quantize_config.json", "model.safetensors"):
            if Path("out", file).exists():
                shutil.copyfile(Path("out", file), FIXTURES / name / file)
        os.chdir(FIXTURES)
    packages = [*_PACKAGES[tool], "transformers", "torch"]
    expected = {
        "made_with": {each: importlib.metadata.version(each) for each in packages},
        "tokens": TOKENS,
        "logprobs": [round(logprobs[at, token].item(), 6) for at, token in enumerate(TOKENS[1:])],
    }
    (FIXTURES / name / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    for name, (tool, _, _) in RECIPES.items():
        if not sys.argv[1:] or {name, tool.__name__} & set(sys.argv):
            make(name)
