"""Has each format's own tool quantize a tiny random model, and its own loader score some tokens.

    python tests/weights/make_fixtures.py [NAME or TOOL ...]

It imports nothing of Octavo's, and needs no GPU and no network. Each fixture's `expected.json`
names the versions that made it. Those of `autoawq` and `llmcompressor_2025` need an environment of
their own, with Transformers 4. `llmcompressor_fp4` changes Transformers, and so comes last.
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
from transformers import AutoModelForCausalLM
from writers import (
    PACKAGES,
    VOCAB,
    auto_round,
    autoawq,
    gpt_oss_mxfp4,
    gptqmodel,
    llmcompressor,
    llmcompressor_2025,
    llmcompressor_fp4,
    modelopt,
    transformers_fp8,
)

FIXTURES = Path(__file__).resolve().parent / "fixtures"
TOKENS = random.Random(1).choices(range(VOCAB), k=48)
_FILES = ("config.json", "quantize_config.json", "hf_quant_config.json", "model.safetensors")
_LLAMA = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
_GPT2 = {"n_embd": 64, "n_inner": 96, "n_layer": 2, "n_head": 4, "n_positions": 64}


def save_model(folder, model_type="llama", dtype=torch.float16, fused=False, **settings):
    shape = _GPT2 if model_type == "gpt2" else _LLAMA
    ids = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **shape | ids | settings)
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        norm_weight = parameter.ndim == 1 and name.endswith(("weight", "scale"))
        parameter.data.normal_(1.0 if norm_weight else 0.0, 0.12)
        if name.endswith("o_proj.weight"):  # groups of one sign have zero points at the extremes
            parameter.data[3, :32].abs_()
            parameter.data[12, 32:].abs_().neg_()
    model.to(dtype).save_pretrained(folder, save_original_format=not fused)
    words = {f"token_{i}": i for i in range(VOCAB)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="token_0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"eos_token": "token_0", "pad_token": "token_0"}
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)
    fast.save_pretrained(folder)


def _group(*targets, bits, size=32, **weights):
    strategy = {"strategy": "group", "group_size": size} if size else {"strategy": "channel"}
    return {"targets": list(targets), "weights": {"num_bits": bits} | strategy | weights}


QWEN, GPT2 = {"model_type": "qwen2"}, {"model_type": "gpt2"}
BFLOAT16 = {"dtype": torch.bfloat16}
FP8 = {"num_bits": 8, "type": "float"}
# Two ranks would cut a group of each of these sizes.
_EXPERTS = BFLOAT16 | {"num_hidden_layers": 1, "num_experts_per_tok": 2}
MIXTRAL = _EXPERTS | {"model_type": "mixtral", "num_local_experts": 4}
QWEN3_MOE = _EXPERTS | {"model_type": "qwen3_moe", "num_experts": 3, "moe_intermediate_size": 96}
QWEN2_MOE = QWEN3_MOE | {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 32}
GPT_OSS = MIXTRAL | {"model_type": "gpt_oss", "head_dim": 16, "sliding_window": 21}
GEMMA4 = BFLOAT16 | {"model_type": "gemma4_text", "intermediate_size": 16, "head_dim": 16}
GEMMA4 |= {"num_hidden_layers": 1, "layer_types": ["full_attention"], "global_head_dim": 16}
GEMMA4 |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
GEMMA4 |= {"moe_intermediate_size": 80, "hidden_size_per_layer_input": 0}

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
    "fp8-experts": (transformers_fp8, QWEN3_MOE, {"weight_block_size": (16, 32)}),
    "fp8-fused-experts": (  # a block holds the last gates and the first other outputs
        transformers_fp8, QWEN3_MOE | {"fused": True},
        {"weight_block_size": (64, 32), "modules_to_not_convert": ["model.layers.0.self_attn"]},
    ),
    "gptq-experts": (
        gptqmodel, QWEN3_MOE | {"dtype": torch.float16},
        {"bits": 4, "group_size": 32, "sym": False, "desc_act": True},
    ),
    "awq-experts": (
        autoawq, MIXTRAL | {"dtype": torch.float16},
        {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"},
    ),
    "tensors-int4-experts": (  # and the router, which is a `Linear` in Transformers 4
        llmcompressor_2025, MIXTRAL, {"config_groups": {"0": _group("Linear", bits=4)}}
    ),
    "modelopt-fp8": (modelopt, BFLOAT16, {"recipe": "FP8_DEFAULT_CFG"}),
    "modelopt-nvfp4": (modelopt, BFLOAT16, {"recipe": "NVFP4_DEFAULT_CFG"}),
    "modelopt-nvfp4-experts": (modelopt, GEMMA4, {"recipe": "NVFP4_EXPERTS_ONLY_CFG"}),
    "modelopt-nvfp4-gpt-oss": (modelopt, GPT_OSS, {"recipe": "W4A16_NVFP4_CFG"}),
    "modelopt-mixed-experts": (
        modelopt, QWEN3_MOE, {"recipe": "NVFP4_DEFAULT_CFG", "fp8": "*self_attn*_proj"}
    ),
    "mxfp4-gpt-oss": (gpt_oss_mxfp4, GPT_OSS, {}),
    "tensors-nvfp4": (llmcompressor_fp4, BFLOAT16, {"scheme": "NVFP4A16"}),
    "tensors-nvfp4-experts": (
        llmcompressor_fp4, MIXTRAL | {"intermediate_size": 80}, {"scheme": "NVFP4"}
    ),
    "tensors-mxfp4-experts": (
        llmcompressor_fp4, QWEN2_MOE,
        {"scheme": "MXFP4A16", "ignore": ["lm_head", "re:.*shared_expert_gate"]},
    ),
}  # fmt: skip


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
        for file in _FILES:
            if Path("out", file).exists():
                shutil.copyfile(Path("out", file), FIXTURES / name / file)
        os.chdir(FIXTURES)
    packages = [*PACKAGES[tool], "transformers", "torch"]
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
