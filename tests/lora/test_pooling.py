"""Adapters on embedders and classifiers."""

import numpy as np
import pytest
from lora.rig import CHIPS, engine, make
from pooling.rig import ENCODERS, prompts, save_model, transformers_rows
from tpu.conftest import _own_compilation_cache  # noqa: F401
from weights.made import few

from octavo import OctavoError

slow = pytest.mark.exhaustive
CLASSIFIER = "ForSequenceClassification"


def pretrained(folder, head=""):
    import transformers

    return getattr(transformers, f"AutoModel{head}").from_pretrained(
        folder, attn_implementation="eager"
    )


def peft_rows(made, tokens):
    import torch

    with torch.no_grad():
        return made.model(input_ids=torch.tensor([tokens]), output_hidden_states=True)


def pooled(llm, tokens, requests, task):
    from octavo import PoolingParams

    given = [{"prompt_token_ids": tokens}] * len(requests)
    params = PoolingParams(use_activation=False)
    outputs = llm.encode(given, params, lora_request=requests, pooling_task=task)
    return [np.asarray(each.outputs.data) for each in outputs]


@pytest.mark.parametrize("kind", few([*ENCODERS, "qwen3"], "bert"))
@pytest.mark.parametrize("device", ["cpu", *(pytest.param(each, marks=slow) for each in CHIPS)])
def test_an_embedder_matches_peft(tmp_path, kind, device):
    """BERT's all-linear also takes in its pooler, of which an embedder has no use."""
    model, [tokens] = save_model(tmp_path / "model", kind), prompts(15)
    made = make(pretrained(model), tmp_path / "adapter", target_modules="all-linear")
    with engine(model, device, max_model_len=16) as llm:
        found, plain = pooled(llm, tokens, [made.request, None], "token_embed")
    np.testing.assert_allclose(found, peft_rows(made, tokens)[0][0], atol=1e-4)
    np.testing.assert_allclose(plain, transformers_rows(model, tokens), atol=1e-4)
    assert np.abs(found - plain).max() > 0.02


def test_a_classifier_takes_adapters_in_its_layers_and_refuses_them_in_its_head(tmp_path):
    model, [tokens] = save_model(tmp_path / "model", "bert", CLASSIFIER), prompts(15)
    body, head = (
        make(pretrained(model, CLASSIFIER), tmp_path / name, target_modules=targets)
        for name, targets in [("body", ["value", "word_embeddings"]), ("head", ["dense"])]
    )
    with engine(model, max_model_len=16) as llm:
        with pytest.raises(OctavoError, match=r"pooler\.dense, and Octavo has no adapters for a"):
            pooled(llm, tokens, [head.request], "classify")
        found, plain = pooled(llm, tokens, [body.request, None], "classify")
    np.testing.assert_allclose(found, peft_rows(body, tokens).logits[0], atol=1e-4)
    assert np.abs(found - plain).max() > 0.01
