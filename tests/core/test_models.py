"""Every family against Transformers."""

import json
import shutil

import numpy as np
import pytest
from support import GPT2, SMOL, greedy, load, random_tokens, score, transformers_score

from octavo.backends.cpu import kernels

TEXT = (
    "A printer who folds a sheet three times has eight leaves, or sixteen pages, and calls the "
    "gathering an octavo. Small books of this kind were cheap to make and easy to carry, so that "
    "by 1550 a student could own what once had been chained to a desk. "
) * 6
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"original_max_position_embeddings": 256}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **settings}}


FAMILIES = {
    "llama": ("llama", {}),
    "llama, tied, biased": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama3 rotary": ("llama", rope("llama3", **LLAMA3, **SHORT)),
    "linear rotary": ("llama", rope("linear", factor=3.0)),
    "yarn": ("qwen2", rope("yarn", factor=4.0, **SHORT)),
    "yarn, tuned": (
        "llama",
        rope("yarn", factor=4.0, truncate=False, beta_fast=8.0, attention_factor=1.3, **SHORT),
    ),
    "qwen2, mixed windows": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {}),
    "mistral": ("mistral", {"sliding_window": 21}),
    "gpt2": ("gpt2", {}),
    "gpt2, unusual": (
        "gpt2",
        {
            "activation_function": "gelu",
            "scale_attn_by_inverse_layer_idx": True,
            "tie_word_embeddings": False,
        },
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_random_models_match_transformers(random_model, name):
    model_type, settings = FAMILIES[name]
    model, tokens = random_model(model_type, **settings), random_tokens(300)
    expected = transformers_score(model, tokens)
    for flags in [{"device": "reference"}, *({"cpu_isa": isa} for isa in kernels.supported())]:
        llm = load(model, dtype="float32", max_num_batched_tokens=130, **flags)
        np.testing.assert_allclose(score(llm, tokens), expected, atol=2e-4, err_msg=str(flags))


@pytest.mark.parametrize("model", [SMOL, GPT2])
def test_real_models_match_transformers(model):
    llm = load(model, dtype="float32")
    tokens = llm.get_tokenizer().encode(TEXT)
    expected = transformers_score(model, tokens)
    np.testing.assert_allclose(score(llm, tokens), expected, atol=2e-3)
    reference = load(model, dtype="float32", device="reference", skip_tokenizer_init=True)
    np.testing.assert_allclose(score(reference, tokens[:60]), expected[:59], atol=2e-3)
    halved = load(model, skip_tokenizer_init=True)
    assert np.abs(score(halved, tokens) - expected).mean() < 0.03


def test_the_old_spelling_of_a_config_means_the_same(random_model, tmp_path):
    model = random_model("llama", **FAMILIES["llama3 rotary"][1])
    old = shutil.copytree(model, tmp_path / "old")
    config = json.loads((old / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config |= {"rope_theta": scaling.pop("rope_theta"), "torch_dtype": config.pop("dtype")}
    config["rope_scaling"] = {"type": scaling.pop("rope_type"), **scaling}
    (old / "config.json").write_text(json.dumps(config))
    tokens = random_tokens(50)
    assert score(load(old), tokens).tolist() == score(load(model), tokens).tolist()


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
