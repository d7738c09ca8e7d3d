"""Published weights against Transformers."""

import numpy as np
import pytest
from support import GPT2, GRANITE, SMOL, greedy, load, score, transformers_score

TEXT = (
    "A printer who folds a sheet three times has eight leaves, or sixteen pages, and calls the "
    "gathering an octavo. Small books of this kind were cheap to make and easy to carry, so that "
    "by 1550 a student could own what once had been chained to a desk. "
) * 6


LARGER = [GRANITE, "ibm-granite/granite-4.0-350m"]


@pytest.mark.parametrize(
    "model", [SMOL, GPT2, *(pytest.param(each, marks=pytest.mark.exhaustive) for each in LARGER)]
)
def test_real_models_match_transformers(model):
    with load(model, dtype="float32") as llm:
        tokens = llm.get_tokenizer().encode(TEXT)
        found = score(llm, tokens)
    expected = transformers_score(model, tokens)
    np.testing.assert_allclose(found, expected, atol=2e-3)
    with load(model, dtype="float32", device="reference", skip_tokenizer_init=True) as reference:
        np.testing.assert_allclose(score(reference, tokens[:60]), expected[:59], atol=2e-3)
    with load(model, skip_tokenizer_init=True) as halved:
        assert np.abs(score(halved, tokens) - expected).mean() < 0.03


def test_chat_answers_a_question_on_an_fp8_cache(smol):
    question = [
        {"role": "user", "content": "What is the capital of France? Answer in one short sentence."}
    ]
    in_parts = [{"role": "user", "content": [{"type": "text", "text": question[0]["content"]}]}]
    first, second = smol.chat([question, in_parts], greedy(100))
    expected = smol.get_tokenizer().apply_chat_template(question, add_generation_prompt=True)
    assert first.prompt_token_ids == second.prompt_token_ids == expected["input_ids"]
    assert "Paris" in first.outputs[0].text
    assert "<|im_end|>" not in first.outputs[0].text
    assert (first.outputs[0].finish_reason, first.outputs[0].stop_reason) == ("stop", None)
