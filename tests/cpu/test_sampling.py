import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo.backends.reference import sampling
from octavo.spec.batch import (
    NO_TOKEN,
    LogitsRequest,
    Penalties,
    SamplerOutput,
    SamplingMetadata,
    Segment,
)


def sample(r, logits, logits_requests):
    sampled = r.rows(np.zeros((7, len(logits))))[0]
    r.program.select(r.rows(logits[None])[0], sampled)
    r.program.sample(sampled)
    return [
        SamplerOutput(*each) for each in r.program.run([0], [Segment(0, 1, [])], logits_requests)
    ]


@st.composite
def cases(draw):
    vocab = draw(st.sampled_from([3001, 1, 2, 17, 256]))
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    logits = rng.normal(scale=draw(st.sampled_from([3, 0.1, 30])), size=vocab).astype("f")
    if draw(st.booleans()):
        logits = logits.round()  # ties
    token = st.integers(0, vocab - 1)
    history = rng.integers(0, min(vocab, 20), 30).tolist()
    return logits, SamplingMetadata(
        allowed=draw(st.none() | st.just(rng.bytes(-(-vocab // 8)))),
        bias=draw(st.lists(st.tuples(token, st.sampled_from([5.0, -2.0, -math.inf])), max_size=3)),
        penalties=draw(st.none() | st.just(Penalties(2.0, 0.5, -1.25, history, 10))),
        temperature=draw(st.sampled_from([1.0, 0.0, 0.3, 2.0])),
        min_p=draw(st.sampled_from([0.0, 0.05, 1.0])),
        top_k=min(draw(st.sampled_from([0, 1, 5, 900])), vocab),
        top_p=draw(st.sampled_from([1.0, 0.913, 0.317, 1e-9])),
    )


@given(cases())
def test_draws_and_scores_match_a_sampler_that_sorts(rig, case):
    logits, draw = case
    points = np.random.default_rng(1).random(10)
    logits_requests = [
        LogitsRequest(0, draw._replace(uniform=point), min(3, len(logits))) for point in points
    ]
    logits_requests.append(LogitsRequest(0, len(logits) // 2, len(logits)))
    for wanted, ours in zip(
        logits_requests, sample(rig(threads=2), logits, logits_requests), strict=True
    ):
        theirs = sampling.sample(logits, wanted)
        assert (ours.token, ours.rank) == (theirs.token, theirs.rank)
        assert ours.logprob == pytest.approx(theirs.logprob, abs=2e-5)
        np.testing.assert_allclose(ours.top, theirs.top, atol=2e-5)


def test_draws_follow_the_distribution(rig):
    chances = np.array([0.5, 0.25, 0.125, 0.0625, 0.0625])
    logits_requests = [
        LogitsRequest(0, SamplingMetadata(temperature=1, uniform=(i + 0.5) / 160))
        for i in range(160)
    ]
    tokens = [each.token for each in sample(rig(), np.log(chances), logits_requests)]
    assert np.bincount(tokens).tolist() == [80, 40, 20, 10, 10]


@pytest.mark.parametrize("point", [0.0, 1 - 2**-53])
def test_the_ends_of_the_range_draw_no_banned_token(rig, point):
    draw = SamplingMetadata(bias=[(0, -math.inf), (999, -math.inf)], temperature=1, uniform=point)
    logits = np.random.default_rng(0).normal(size=1000)
    assert sample(rig(), logits, [LogitsRequest(0, draw)])[0].token == (998 if point else 1)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_logits_that_are_not_finite_are_never_drawn_from(rig, bad):
    logits = np.array([1.0] * 40 + [bad])
    logits_requests = [
        LogitsRequest(0, SamplingMetadata(), 2),
        LogitsRequest(0, SamplingMetadata(temperature=1, top_p=0.5)),
    ]
    assert [each.token for each in sample(rig(), logits, logits_requests)] == [NO_TOKEN] * 2
