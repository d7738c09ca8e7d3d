"""Lookup, the odds, what rows cost, and the options."""

import random

import pytest
from core.test_scheduler import PLAN, request
from hypothesis import given
from hypothesis import strategies as st

from octavo import OctavoError
from octavo.scheduling.sequence import Prompt, Sequence
from octavo.spec.options import EngineOptions
from octavo.spec.speculation import Speculation
from octavo.speculation import lookup
from octavo.speculation.costs import Costs
from octavo.speculation.draft import Draft, Guess, Odds
from octavo.speculation.lookup import Lookup


def sequence(prompt, answer=(), salt="", prediction=()):
    own = request(0, prompt, salt=salt)
    object.__setattr__(own, "prediction", prediction)
    made = Sequence(Prompt(own, None), 0, 0, 0, None)
    made.tokens += answer
    made.block_tables = [[]]
    return made


def draft(of, floor=0.0, odds=None, ends=()):
    return Draft(of, odds or Odds(), floor, 8, ends, None)


def looked_up(drafter, of):
    drafter.propose([made := draft(of)])
    return made.tokens


@given(st.lists(st.sampled_from([0, 1, 70000]), min_size=1), st.integers(1, 3), st.integers(3, 6))
def test_lookup_continues_the_latest_of_the_longest_matches(tokens, low, high):
    matches = [
        (size, at)
        for size in range(low, high + 1)
        for at in range(size, len(tokens))
        if tokens[at - size : at] == tokens[-size:]
    ]
    settings = Speculation("ngram", prompt_lookup_min=low, prompt_lookup_max=high)
    wanted = tokens[max(matches)[1] :][:8] if matches else []
    assert looked_up(Lookup(settings), sequence(tokens)) == wanted


def test_a_prediction_is_followed_from_its_start_and_found_again():
    drafter, predicted = Lookup(Speculation("ngram")), list(range(10, 30))
    assert looked_up(drafter, sequence([1, 2], [10], prediction=predicted)) == predicted[1:9]
    assert looked_up(drafter, sequence([1, 2], [10, 99, 26], prediction=predicted)) == [27, 28, 29]


def test_earlier_answers_serve_only_their_salt_and_only_suffix():
    cases = ("suffix", "a", [12, 13, 14]), ("suffix", "b", []), ("ngram", "a", [])
    for method, salt, wanted in cases:
        drafter = Lookup(Speculation(method))
        drafter.finish(sequence([1], [10, 11, 12, 13, 14, 15], "a"))
        assert looked_up(drafter, sequence([2], [10, 11], salt)) == wanted
        drafter.forget()
        assert looked_up(drafter, sequence([2], [10, 11], salt)) == []


def test_the_oldest_answers_are_forgotten_whatever_their_salts(monkeypatch):
    monkeypatch.setattr(lookup, "REMEMBERED_TOKENS", 100)
    drafter = Lookup(Speculation("suffix"))
    for first in range(0, 1000, 20):
        drafter.finish(sequence([5000], range(first, first + 20), str(first % 60)))
        assert sum(map(len, drafter._answers.values())) <= 100
    assert looked_up(drafter, sequence([980], salt="20")) == list(range(981, 989))
    assert looked_up(drafter, sequence([20], salt="20")) == []


def test_a_draft_is_as_long_as_the_sequence_has_been_predictable():
    def length(odds, right):
        for _ in range(20):
            made = draft(own := sequence([0]), 0.3, odds)
            made.extend([Guess(1, "kind", 0.5)] * 9)
            own.tokens += [1] * 9 if right else [2]
            made.learn()
        return len(made.tokens)

    odds = Odds(common := Odds())
    assert [length(odds, True), length(Odds(common), False)] == [8, 0]
    odds = Odds()
    assert length(odds, False) == 0 < length(odds, True)  # a guess that is left out still teaches


@pytest.mark.parametrize(("share", "price"), [(0.02, 0.04), (0.05, 0.05), (0.1, 0.1), (0.4, 0.4)])
def test_the_cost_of_a_row_is_learned_through_noise(share, price):
    """No row is taken for free."""
    costs, noise = Costs(PLAN), random.Random(0)
    for step in range(400):
        rows = noise.choice([1, 1, 2, 3, 6])
        seconds = (1 + step / 400) * (1 + share * (rows - 1)) * noise.gauss(1, 0.04)
        costs.learn(1, rows, 1, seconds * (9 if step % 97 == 50 else 1), 0.0)
    assert costs.of_row(1) == pytest.approx(price, rel=0.25, abs=0.015)


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ({"speculative_config": "None"}, Speculation("none")),
        ({"speculative_config": '{"method": "Qwen3_next_mtp"}'}, Speculation("mtp")),
        ({"speculative_config": {"model": "[ngram]", "enforce_eager": 1}}, Speculation("ngram")),
        ({"spec_model": "a/b", "spec_tokens": 2}, Speculation("draft_model", 2, "a/b")),
    ],
)
def test_options_are_read_as_vllm_spells_them(flags, wanted):
    assert EngineOptions(model="m", **flags).speculation == wanted


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"method": "eagle3", "model": "a/b"}, "method cannot be 'eagle3', which Octavo does not"),
        ({"method": "draft_model"}, 'needs a "model"'),
        ({"method": "ngram", "quantization": "int8"}, "settings for a draft model"),
        ({"num_speculative_tokens": 64}, "num_speculative_tokens must be at most 63"),
        ({"num_speculative_token": 3}, "did you mean num_speculative_tokens"),
        ({"prompt_lookup_min": 4, "prompt_lookup_max": 3}, "above its prompt_lookup_max"),
        ({"rejection_sample_method": "synthetic"}, "cannot be 'synthetic'"),
        ("{", "must be a JSON object"),
    ],
)
def test_bad_options_are_refused(config, words):
    with pytest.raises(OctavoError, match=words):
        EngineOptions(model="m", speculative_config=config)
