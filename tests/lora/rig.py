"""Adapters that PEFT makes and saves, and PEFT as their oracle."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from models.matrix import MODELS
from support import _auto_class, greedy, load, prompt_scores, random_tokens

from octavo.lora.request import LoRARequest

TOKENS = random_tokens(56)
CHIPS = {"gpu": "h100", "tpu": "tpu-v6e"}
LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
EVERYTHING = [*LINEAR, "embed_tokens", "lm_head"]
# These have no site, or PEFT refuses them.
LEFT_OUT = ("kv_b_proj", "wpe", "embed_tokens_per_layer", "mixer.out_proj")


class Made(NamedTuple):
    folder: Path
    model: Any  # PEFT's

    @property
    def request(self):
        return LoRARequest(self.folder.name, 1, str(self.folder))

    def logprobs(self, tokens):
        import torch

        with torch.no_grad():
            return self.model(input_ids=torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()

    def score(self, tokens=TOKENS):
        return self.logprobs(tokens)[np.arange(len(tokens) - 1), tokens[1:]]

    def answer(self, prompt, count):
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logprobs(tokens)[-1].argmax()))
        return tokens[len(prompt) :]


def pretrained(model):
    import torch
    import transformers

    return _auto_class(transformers.AutoConfig.from_pretrained(model)).from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def make(base, folder, seed=0, size=0.08, stored="float32", **settings):
    """`base` is a folder, a name or a model. `settings` are those of `LoraConfig`."""
    import peft
    import torch

    base = base if isinstance(base, torch.nn.Module) else pretrained(base)
    config = peft.LoraConfig(**{"r": 5, "lora_alpha": 7, "target_modules": LINEAR} | settings)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = peft.get_peft_model(base, config).eval()
        torch.manual_seed(seed)
        factors = [each for name, each in model.named_parameters() if "lora_" in name]
        for each in factors:
            each.data = each.data.normal_(0, size).to(getattr(torch, stored))
        model.save_pretrained(folder)
    for each in factors:
        each.data = each.data.float()
    return Made(Path(folder), model)


def every_module(model):
    """PEFT's settings for the token table and each matrix, but for routed experts."""
    import torch
    from transformers.pytorch_utils import Conv1D

    modules, routers = [], []
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding | Conv1D):
            modules += [] if name.endswith(LEFT_OUT) else [name]
        elif name.endswith((".gate", ".router")) and hasattr(module, "weight"):
            routers.append(f"{name}.weight")
    return {"target_modules": modules, "target_parameters": routers or None}


def adapted(random_model, name, folder):
    model = random_model(MODELS[name][0], **MODELS[name][1])
    base = pretrained(model)
    return model, make(base, folder, **every_module(base))


def engine(model, device="cpu", **flags):
    usual = {"dtype": "float32", "enable_lora": True, "skip_tokenizer_init": True}
    usual |= {"max_model_len": 128, "max_num_batched_tokens": 40, "kv_cache_memory_bytes": "16M"}
    if device in CHIPS:
        usual |= {"interpret": True, "max_model_len": 64, "max_num_batched_tokens": 16}
        usual |= {"max_num_seqs": 4, "block_size": 16, "kv_cache_memory_bytes": "2M"}
    return load(model, device=CHIPS.get(device, device), **usual | flags)


def scores(llm, requests, tokens=TOKENS):
    """Of one prompt under each request's adapter, all in one batch."""
    params = greedy(1, prompt_logprobs=0)
    outputs = llm.generate([tokens] * len(requests), params, lora_request=list(requests))
    return [np.array(prompt_scores(each)) for each in outputs]


def assert_like_peft(found, made, plain, tokens=TOKENS, atol=2e-4):
    wanted = made.score(tokens)
    assert np.abs(wanted - plain).max() > 0.02  # or ignoring the adapter would pass
    np.testing.assert_allclose(found, wanted, atol=atol, rtol=0)
