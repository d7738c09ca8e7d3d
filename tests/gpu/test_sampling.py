"""Sampling on the device against the reference, which sorts in float64."""

import math

import numpy as np
import pytest
from gpu import oracles

from octavo.spec.batch import NO_TOKEN, LogitsRequest, SamplingMetadata


@pytest.mark.parametrize(
    ("vocab", "rows"), [(211, 30), (5000, 6), pytest.param(50257, 24, marks=pytest.mark.exhaustive)]
)
def test_random_settings(vocab, rows):
    oracles.check_sampling(vocab, rows)


@pytest.mark.parametrize("seed", range(2))
def test_penalties_count_tokens_that_the_host_has_not_seen(seed):
    oracles.check_running_ahead(seed, 12)


def test_ties_stay_and_the_ends_of_the_distribution_are_kept_tokens():
    logits = np.tile(np.array([-9, 2, 0, 2, 2, 1, -9], np.float32), (5, 1))
    ends = [SamplingMetadata(temperature=1, top_k=2, uniform=each) for each in (0, 0.5, 1 - 2**-53)]
    requests = [LogitsRequest(0, each, 0) for each in (*ends, SamplingMetadata(), 4)]
    oracles.check_outputs(oracles.LoneSampler(7).run(logits, requests), logits, requests)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_logits_that_are_not_finite_or_all_banned_give_no_token(value):
    logits = np.zeros((5, 40), np.float32)
    logits[:3, 39] = value
    targets = [
        SamplingMetadata(),
        SamplingMetadata(temperature=1),
        3,
        SamplingMetadata(allowed=bytes(5)),
        SamplingMetadata(),
    ]
    got = oracles.LoneSampler(40).run(logits, [LogitsRequest(0, each, 1) for each in targets])
    assert [each.token for each in got] == [NO_TOKEN] * 4 + [0]
