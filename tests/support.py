"""Models for the tests, and Transformers as their oracle."""

import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np

import octavo
from octavo.models.registry import WRAPPERS

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
DTYPES = ["float32", "bfloat16", "float16"]
FORMATS = [
    "float32",
    "bfloat16",
    "float16",
    "fp8_e4m3",
    "fp8_e5m2",
    "fp8_per_token_head",
    "int8",
    "int4",
]
VOCAB = 211

_AWKWARD = {
    "vocab_size": VOCAB,
    "hidden_size": 90,
    "intermediate_size": 150,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 22,
    "max_position_embeddings": 1024,
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 16, "head_dim": 8}
_VISION |= {"num_hidden_layers": 1, "depth": 1, "num_attention_heads": 2, "num_heads": 2}
_AWKWARD_GPT2 = {"vocab_size": VOCAB, "n_embd": 75, "n_head": 3, "n_layer": 2, "n_inner": 101}


def save_random_model(
    folder, model_type="llama", shard_size="1GB", original_format=True, **settings
):
    """Has Transformers make a small model of awkward sizes, with the words token_0, token_1, …"""
    import tokenizers
    import torch
    import transformers

    settings = (_AWKWARD_GPT2 if model_type == "gpt2" else _AWKWARD) | settings
    ends = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    settings = ends | settings
    if model_type in WRAPPERS:
        outer = settings.pop("wrapper", {})
        text = {"model_type": settings.pop("text_type", WRAPPERS[model_type].text)} | settings
        settings = {"text_config": text, "vision_config": _VISION} | outer
    config = transformers.AutoConfig.for_model(model_type, **settings)
    torch.manual_seed(0)
    model = _auto_class(config).from_config(config)
    for name, parameter in model.named_parameters():
        norm_weight = parameter.ndim == 1 and name.endswith(("weight", "scale"))
        parameter.data.normal_(parameter.mean().item() if norm_weight else 0.0, 0.12)
        if name.endswith("dt_bias"):  # so that some heads remember for hundreds of tokens
            parameter.data.uniform_(-6, 1)
        if parameter.shape[1:2] == (1,) or name.endswith(".D"):  # or the state would hardly count
            parameter.data *= 5
        if model_type.startswith("gemma4") and "q_norm" in name:  # its scores have no other scale
            parameter.data *= len(parameter) ** -0.5
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "e_score_correction_bias", "expert_bias")):
            buffer.normal_(buffer.mean().item(), 0.12)
    model.save_pretrained(folder, max_shard_size=shard_size, save_original_format=original_format)
    words = {f"token_{i}": i for i in range(config.get_text_config().vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="token_0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return Path(folder)


def _auto_class(config):
    import transformers

    wrapped = config.model_type in WRAPPERS
    return (
        transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM
    )


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load(model, **flags):
    """An LLM with a small cache, on the CPU even where there is a GPU."""
    return octavo.LLM(model, **{"device": "cpu", "kv_cache_memory_bytes": "256M"} | flags)


def random_tokens(count, seed=0, vocab=VOCAB):
    return random.Random(seed).choices(range(vocab), k=count)


def greedy(max_tokens=8, **params):
    return octavo.SamplingParams(temperature=0, max_tokens=max_tokens, **params)


def prompt_scores(output):
    pairs = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    return [scores[token].logprob for token, scores in pairs]


def answer_scores(choice):
    pairs = zip(choice.token_ids, choice.logprobs, strict=True)
    return [scores[token].logprob for token, scores in pairs]


def score(llm, tokens):
    """The logprob of each token but the first."""
    return np.array(prompt_scores(llm.generate(tokens, greedy(1, prompt_logprobs=0))[0]))


def transformers_score(model, tokens):
    import torch
    import transformers

    oracle = _auto_class(transformers.AutoConfig.from_pretrained(model)).from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        logprobs = oracle(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()
    return logprobs[np.arange(len(tokens) - 1), tokens[1:]]


def run_octavo(*arguments, **settings):
    """Runs the command in a process of its own."""
    command = [sys.executable, "-m", "octavo", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **settings)
