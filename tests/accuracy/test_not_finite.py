"""Logits that are not finite fail their request, and no other."""

import numpy as np
import pytest
from accuracy.rig import edited
from server.harness import Server
from support import greedy, load

from octavo import SamplingParams

BAD = 7


@pytest.fixture(scope="module")
def poisoned(random_model, tmp_path_factory):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][BAD] = np.nan

    return edited(random_model(), tmp_path_factory.mktemp("poisoned"), poison)


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("format", ["auto", "fp8", "fp8_per_token_head", "int8", "int4"])
def test_a_nan_is_never_sampled_from(poisoned, random_model, caplog, device, format):
    flags = {"device": device, "kv_cache_dtype": format, "skip_tokenizer_init": True}
    drawn = SamplingParams(seed=1, logprobs=1, max_tokens=4, allowed_token_ids=[BAD])
    params = [greedy(2), greedy(2, prompt_logprobs=0), drawn, greedy(3)]
    *broken, fine = load(poisoned, **flags).generate([[1, BAD], [BAD, 2], [1], [1, 2]], params)
    ends = [(each.outputs[0].finish_reason, each.outputs[0].token_ids) for each in broken]
    assert ends == [("error", []), ("error", []), ("error", [BAD])]
    assert caplog.text.count("logits are not finite") == 3
    clean = load(random_model(), **flags).generate([1, 2], greedy(3))[0]
    assert fine.outputs == clean.outputs


def test_a_scored_prompt_fails_though_its_last_logits_are_finite(random_model, tmp_path):
    def overflow(tensors):
        # In a model of one layer, an MLP's output reaches no other position.
        tensors["model.embed_tokens.weight"][:, 0] = 0
        tensors["model.embed_tokens.weight"][BAD] = np.eye(90)[0] * 1e3
        tensors["model.layers.0.self_attn.o_proj.weight"][0] = 0
        for name in ("gate_proj", "up_proj"):
            tensors[f"model.layers.0.mlp.{name}.weight"][:, 0] = 1e30

    llm = load(edited(random_model(num_hidden_layers=1), tmp_path, overflow))
    plain, scored = llm.generate([[1, BAD, 2]] * 2, [greedy(1), greedy(1, prompt_logprobs=0)])
    assert [each.outputs[0].finish_reason for each in (plain, scored)] == ["length", "error"]


def test_a_server_answers_with_an_error_and_counts_it(poisoned):
    with Server(poisoned, "--kv-cache-dtype", "int8") as server:
        before = server.complete([1, 2], 3).choices[0].text
        bodies = [{}, {"prompt_logprobs": 1}, {"allowed_token_ids": [3]}, {"n": 2}]
        for body in bodies:
            status, answer = server.ask("/v1/completions", {"prompt": [1, BAD]} | body)
            assert status == 500
            assert "logits are not finite" in answer["error"]["message"]
        with pytest.raises(Exception, match="logits are not finite"):
            list(server.complete([1], 3, stream=True, allowed_token_ids=[BAD]))
        assert server.metric("corrupted_requests_total") == len(bodies) + 1
        assert server.complete([1, 2], 3).choices[0].text == before
