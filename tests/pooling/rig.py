"""Small pooling models, an engine that takes tokens, and Transformers as the oracle."""

import functools
import itertools
from pathlib import Path

import numpy as np
import pytest
from support import VOCAB

from octavo.engine.start import start_engine
from octavo.planning.prepare import prepare
from octavo.spec.options import EngineOptions
from octavo.spec.pooling import Pooling
from octavo.spec.request import Request
from octavo.spec.sampling import SamplingParams

ENCODERS = ["bert", "roberta", "xlm-roberta", "modernbert"]
PAD, CLS, SEP = 1, 2, 3
_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 88,
    "intermediate_size": 150,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 200,
    "pad_token_id": PAD,
    "bos_token_id": None,
    "eos_token_id": None,
}
_OWN = {
    "modernbert": {"local_attention": 10, "cls_token_id": CLS, "sep_token_id": SEP},
    "roberta": {"type_vocab_size": 1},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 22},
    "llama": {"num_key_value_heads": 2},
}
_IDS = itertools.count()

slow = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


def save_model(folder, model_type="bert", head="", **settings):
    """`head` ends the name of an auto class, such as ForSequenceClassification.

    The words are token_0, token_1, …, which an encoder's tokenizer puts between CLS and SEP.
    """
    import tokenizers
    import torch
    import transformers

    settings = _SIZES | _OWN.get(model_type, {}) | settings
    config = transformers.AutoConfig.for_model(model_type, **settings)
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModel{head}").from_config(config)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float(parameter.ndim == 1 and name.endswith("weight")), 0.12)
    model.save_pretrained(folder)
    words = {f"token_{i}": i for i in range(VOCAB)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="token_0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if model_type in ENCODERS:
        ends = [(f"token_{each}", each) for each in (SEP, CLS)]
        tokenizer.post_processor = tokenizers.processors.BertProcessing(*ends)
    pad = tokenizers.AddedToken(f"token_{PAD}", single_word=True, special=True)
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (model_type == "bert")]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=pad, model_input_names=names
    ).save_pretrained(folder)
    return Path(folder)


def prompts(*lengths, seed=0):
    """Without the padding token, at which RoBERTa's positions would stand still."""
    random = np.random.default_rng(seed)
    return [random.integers(SEP + 1, VOCAB, length).tolist() for length in lengths]


def start(model, **flags):
    usual = {"device": "reference", "dtype": "float32"}
    options = EngineOptions(model=str(model), **usual | flags)
    return start_engine(options, *prepare(options))


def requests(engine, tokens, task=None, **asked):
    pooler, params = engine.plan.config.pooler, SamplingParams()
    usual = {"use_activation": pooler.use_activation, "dimensions": pooler.dimensions}
    pooling = Pooling(task or pooler.tasks[0], **usual | asked)
    return [Request(str(next(_IDS)), each, params, 1, 0, pooling=pooling) for each in tokens]


def events(engine, tokens, task=None, **asked):
    engine.add(*(sent := requests(engine, tokens, task, **asked)))
    found = []
    while engine.busy:
        found += engine.step()
    return [event for request in sent for event in found if event.request_id == request.id]


def pool(engine, tokens, task=None, **asked):
    return [event.pooled for event in events(engine, tokens, task, **asked)]


@functools.cache
def _oracle(folder, head):
    import torch
    import transformers

    kind = getattr(transformers, f"AutoModel{head}")
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def transformers_rows(folder, tokens, head="", **inputs):
    """The hidden states or, with a head, the logits."""
    import torch

    inputs = {key: torch.tensor([each]) for key, each in ({"input_ids": tokens} | inputs).items()}
    with torch.no_grad():
        return _oracle(folder, head)(**inputs)[0][0].numpy()


def assert_close(found, wanted, tolerance=1e-4):
    for one, other in zip(found, wanted, strict=True):
        assert one.dtype == np.float32
        assert one.shape == np.shape(other)
        np.testing.assert_allclose(one, other, atol=tolerance, rtol=0)
