"""Sampling on the device against the reference, which sorts in float64."""

import math
import random

import numpy as np
import pytest
import torch
from gpu import rig

from octavo.backends.gpu.sampling import sample
from octavo.backends.reference import sampling as reference
from octavo.spec.batch import NO_TOKEN, LogitsRequest, Penalties, SamplingMetadata


def run(logits, logits_requests):
    runtime = rig.runtime_for(rig.plan_for(rig.config()))
    with runtime.active():
        drawn = runtime.empty(len(logits_requests), dtype=torch.int32)
        got = sample(runtime, *runtime.upload([logits]), logits_requests, drawn)()
    assert drawn.tolist() == [each.token for each in got]
    return got


def check(logits, logits_requests):
    for got, row, request in zip(
        run(logits, logits_requests), logits, logits_requests, strict=True
    ):
        wanted = reference.sample(row, request)
        assert (got.token, got.rank) == (wanted.token, wanted.rank), request
        assert got.logprob == pytest.approx(wanted.logprob, abs=1e-5)
        assert [token for token, _ in got.top] == [token for token, _ in wanted.top]
        assert dict(got.top) == pytest.approx(dict(wanted.top), abs=1e-5)


def random_request(generator, vocab):
    tokens = generator.choices(range(0, vocab, vocab // 9), k=20)
    options = {
        "allowed": generator.randbytes(-(-vocab // 8)),
        "bias": [(tokens[0], 4.0), (tokens[1], 9.0), (tokens[1], -math.inf), (tokens[2], 7.0)],
        "penalties": Penalties(*generator.choice([(1.5, 0, 0), (0.5, -2, -1)]), tokens, 12),
        "min_p": 0.02,
        "top_k": generator.choice([1, 5, vocab - 1]),
        "top_p": generator.choice([1e-9, 0.5, 0.95]),
    }
    chosen = {name: value for name, value in options.items() if generator.random() < 0.4}
    temperature = generator.choice([0, 1e-5, 0.7, 1, 3])
    draw = SamplingMetadata(temperature=temperature, uniform=generator.random(), **chosen)
    target = draw if generator.random() < 0.9 else tokens[3]
    return LogitsRequest(0, target, generator.choice([None, 0, 3, 20, vocab]))


@pytest.mark.parametrize(
    ("vocab", "rows"), [(211, 30), (5000, 6), pytest.param(50257, 24, marks=pytest.mark.exhaustive)]
)
def test_random_settings(vocab, rows):
    logits = np.random.default_rng(vocab).normal(0, 3, (rows, vocab)).astype(np.float32)
    generator = random.Random(vocab)
    check(logits, [random_request(generator, vocab) for _ in range(rows)])


def test_ties_stay_and_the_ends_of_the_distribution_are_kept_tokens():
    logits = np.tile(np.array([-9, 2, 0, 2, 2, 1, -9], np.float32), (5, 1))
    ends = [SamplingMetadata(temperature=1, top_k=2, uniform=each) for each in (0, 0.5, 1 - 2**-53)]
    check(logits, [LogitsRequest(0, each, 0) for each in (*ends, SamplingMetadata(), 4)])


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
    got = run(logits, [LogitsRequest(0, each, 1) for each in targets])
    assert [each.token for each in got] == [NO_TOKEN] * 4 + [0]
