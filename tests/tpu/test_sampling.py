"""The device's sampler, with the packing on either side of it, against the reference's."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo.backends.reference import sampling as reference
from octavo.backends.tpu import packing, sampling
from octavo.spec.batch import NO_TOKEN, LogitsRequest, Penalties, SamplingMetadata

VOCAB, ROWS = 333, 4
_sample = jax.jit(sampling.sample)
_tokens = st.integers(0, VOCAB - 1)
_draws = st.builds(
    SamplingMetadata,
    allowed=st.none() | st.binary(min_size=42, max_size=42),
    bias=st.lists(st.tuples(_tokens, st.sampled_from([-np.inf, -2.5, 0.75, 100])), max_size=6),
    penalties=st.none()
    | st.builds(
        Penalties,
        st.sampled_from([1, 0.5, 2]),
        st.sampled_from([0, -1.5, 2]),
        st.sampled_from([0, 0.25]),
        st.lists(_tokens, max_size=30) | st.just([*range(VOCAB), 5, 5]),
        st.integers(0, 9),
    ),
    temperature=st.sampled_from([0, 1e-5, 0.7, 1, 30]),
    min_p=st.sampled_from([0, 0.05, 1]),
    top_k=st.sampled_from([0, 1, 7, VOCAB - 1]),
    top_p=st.sampled_from([1, 1e-9, 0.3137, 0.9173]),
    uniform=st.sampled_from([0.01371, 0.25713, 0.61803, 0.98317]),
)
_picks = st.builds(
    LogitsRequest, st.just(0), _tokens | _draws, st.sampled_from([None, 0, 3, 32, 33, VOCAB])
)


def _run(logits, logits_requests, carried=None):
    """`carried` has the token that the device alone knows, for some of the requests' rows."""
    carried = carried or {}
    sampled, blank = [], packing.blank_chunk(ROWS, VOCAB)
    for chunk in packing.split_chunks(logits_requests, ROWS, ROWS, VOCAB):
        rows = np.resize(logits[len(sampled) :], (ROWS, VOCAB))
        packed = packing.pack_chunk(chunk, blank, VOCAB, carried)
        tokens = np.array([carried.get(row, 5) for row in packed.sampling.row], np.int32)
        results = jax.device_get(_sample(rows, packed, tokens))
        sampled += packing.unpack([request.logprobs for request, _ in chunk], results, rows)
    return sampled


@settings(max_examples=150)
@given(st.lists(_picks, min_size=1, max_size=9), st.integers(0, 99), st.booleans())
def test_picks_match_the_reference(logits_requests, seed, ties):
    logits = (
        np.random.default_rng(seed).normal(0, 3, (len(logits_requests), VOCAB)).astype(np.float32)
    )
    logits = logits.round() if ties else logits
    for row, request, got in zip(
        logits, logits_requests, _run(logits, logits_requests), strict=True
    ):
        wanted = reference.sample(row, request)
        assert (got.token, got.rank) == (wanted.token, wanted.rank)
        assert [token for token, _ in got.top] == [token for token, _ in wanted.top]
        scores = [[each.logprob, *(x for _, x in each.top)] for each in (got, wanted)]
        np.testing.assert_allclose(*scores, atol=1e-5)


_few = st.integers(0, 3)  # so that the carried token is often biased, or in the prompt or answer


@given(
    st.lists(
        st.tuples(
            st.lists(_few, max_size=3) | st.just([*range(VOCAB)]),
            st.lists(_few, max_size=4),
            st.none() | _few,
            st.lists(st.tuples(_few, st.sampled_from([-np.inf, -2.5, 0.75])), max_size=2),
            st.none() | st.sampled_from([(2, 0, 0), (1, 1.5, 0), (1, -1, 1), (0.5, 2, 0.25)]),
        ),
        min_size=1,
        max_size=6,
    )
)
def test_a_carried_token_is_penalized_as_the_answers_last(cases):
    """Draws from all over a distribution of few tokens show a change to the logit of any."""
    logits = np.full(VOCAB, -60, np.float32)
    logits[:4] = 1.3, -0.7, 0.4, -1.1
    logits_requests, wanted, carried = [], [], {}
    for uniform in (0.0713, 0.2371, 0.4137, 0.6181, 0.7793, 0.9371):
        for prompt, answer, last, bias, strengths in cases:
            row = len(logits_requests)
            known, whole = (
                LogitsRequest(
                    row,
                    SamplingMetadata(
                        bias=bias,
                        penalties=strengths and Penalties(*strengths, tokens, len(prompt)),
                        temperature=1,
                        uniform=uniform,
                    ),
                )
                for tokens in (prompt + answer, prompt + answer + [last] * (last is not None))
            )
            logits_requests.append(known)
            wanted.append(reference.sample(logits, whole))
            carried |= {} if last is None else {row: last}
    assert _run(np.tile(logits, (len(wanted), 1)), logits_requests, carried) == wanted


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_give_no_token_in_their_row_alone(bad):
    logits = np.tile(np.arange(VOCAB, dtype=np.float32), (3, 1))
    logits[:2, 7] = bad
    logits_requests = [
        LogitsRequest(0, SamplingMetadata(temperature=1, top_p=0.5), 2),
        LogitsRequest(0, 3, 2),
        LogitsRequest(0, SamplingMetadata()),
    ]
    assert [each.token for each in _run(logits, logits_requests)] == [NO_TOKEN, NO_TOKEN, VOCAB - 1]


def test_the_ends_of_the_distribution_and_extreme_settings_draw_allowed_tokens():
    allowed = ((1 << 5) | (1 << 200)).to_bytes(42, "little")
    draws = [
        SamplingMetadata(allowed, temperature=t, uniform=u)
        for t in (1, 1e300)
        for u in (0, 1 - 2**-53)
    ]
    draws.append(
        SamplingMetadata(allowed, penalties=Penalties(1e-300, 0, 0, [200], 1), temperature=1)
    )
    sampled = _run(np.full((5, VOCAB), 9, np.float32), [LogitsRequest(0, draw) for draw in draws])
    assert [each.token for each in sampled] == [5, 200, 5, 200, 200]
