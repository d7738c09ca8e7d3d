"""Hidden states, of encoders and of decoders, against the reference back end."""

from dataclasses import replace

import numpy as np
import pytest
from cpu.steps import VOCAB, FourRanks, batch_of, plan_for, random_texts, start, traced

from octavo.backends.cpu import kernels
from octavo.models.blocks import Traced
from octavo.spec.batch import LogitsRequest
from octavo.spec.layers import LayerSpec
from octavo.spec.ops import Activation, Rope
from octavo.spec.weights import Role

SETS = kernels.supported()
TEXTS = random_texts(1, 530, 16, 33, 5, 257, 64)
ROWS = list(range(sum(map(len, TEXTS))))


def model(head_size=32, width=64, kv_heads=4, window=None, rope=None, causal=False, head=False):
    """Like BERT, with the norms after the sums, and with a window in its first layer."""

    def trace(g, _):
        x = g.embed("tokens", VOCAB, width) + g.embed("types", 2, width, Role.TOKEN_TYPES)
        x += g.embed("positions", 600, width, Role.POSITIONS)
        x = g.norm(x + g.input(width) if head else x, "first", 1e-12, bias=True)
        for index in g.layers("layers", 2):
            spec = LayerSpec(4, kv_heads, head_size, 0.3, None if index else window, causal=causal)
            y = g.linear(x, Role.QKV, "qkv", spec.sections, bias=True, head_size=head_size)
            q, k, v = g.split(y, spec.sections)
            y = g.attention((g.rope(q, rope), g.rope(k, rope), v), spec)
            y = g.linear(y, Role.OUT, ["out"], (width,), bias=True)
            x = g.norm(y + x, "attended", 1e-12, bias=True)
            y = g.activate(g.linear(x, Role.UP, ["up"], (100,), bias=True), Activation.GELU)
            y = g.linear(y, Role.DOWN, ["down"], (width,), bias=True)
            x = g.norm(y + x, "last", 1e-12, bias=True)
        x = g.norm(x, "final", 1e-5)
        return Traced(g.logits(x, VOCAB) if head else x, 600, False)

    return traced(trace)


def encode(backend, texts=TEXTS, rows=None):
    batch = batch_of(texts, token_types=[token % 2 for text in texts for token in text])
    batch.hidden_rows = list(range(len(batch.tokens))) if rows is None else rows
    return backend.encode(batch)().hidden


SHAPES = [
    {},
    {"head_size": 64, "window": 65, "rope": Rope(64, tuple(0.8**i for i in range(32)))},
    {"head_size": 22, "width": 45, "kv_heads": 2, "window": 1},
    {"head_size": 80, "kv_heads": 1, "window": 300},
]


@pytest.mark.parametrize("shape", SHAPES)
def test_an_encoder_agrees_with_the_reference_and_the_batch_changes_no_bit(shape):
    config = model(**shape)
    expected = encode(start(plan_for(config), "reference"))
    for isa in SETS:
        for dtype, error in ("float32", 2e-5), ("bfloat16", 0.1):
            backend = start(plan := plan_for(config, isa, threads=3, dtype=dtype))
            assert backend.cache_report().bytes == plan.cache_bytes
            whole = encode(backend)
            np.testing.assert_allclose(whole, expected, atol=error)
            assert (whole - expected).std() < error / 10
            np.testing.assert_array_equal(encode(backend, rows=ROWS[1::37]), whole[1::37])
            backend = start(plan_for(config, isa, threads=1, dtype=dtype))
            alone = [encode(backend, [text]) for text in TEXTS[::-1]]
            np.testing.assert_array_equal(np.vstack(alone[::-1]), whole)


def test_ranks_share_an_encoder():
    config = model(window=20)
    expected = encode(start(plan_for(config), "reference"))
    np.testing.assert_allclose(encode(FourRanks(config)), expected, atol=2e-5)


@pytest.mark.parametrize("requested", [[], [3, 0, 3], ROWS[::2]])
@pytest.mark.parametrize("hidden", [[], [0, 700], ROWS[::3]])
def test_a_step_gives_logits_and_hidden_states_of_any_rows(requested, hidden):
    plan = plan_for(model(causal=True, head=True))
    inputs = np.random.default_rng(0).normal(size=(len(ROWS), 64)).astype("f").tobytes()
    requests = [LogitsRequest(row, row % VOCAB, 0) for row in requested]
    batch = batch_of(TEXTS, inputs=inputs, logits_requests=requests, hidden_rows=hidden)
    ours, reference = start(plan), start(plan, "reference")
    for step in batch, replace(batch, inputs=b""):
        got, expected = ours.encode(step)(), reference.encode(step)()
        np.testing.assert_allclose(got.hidden, expected.hidden, atol=2e-5)
        scores = ([each.logprob for each in result.sampled] for result in (got, expected))
        np.testing.assert_allclose(*scores, atol=2e-5)


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"token_types": [0, 2]}, "token type is out of range"),
        ({"token_types": [0]}, "token types do not match"),
        ({"inputs": bytes(8)}, "inputs do not match"),
        ({"hidden_rows": [2]}, "has no hidden state"),
        ({"adapters": [0, 0]}, "adapters do not match"),
    ],
)
def test_a_bad_batch_is_refused(fields, problem):
    backend = start(plan_for(model(causal=True, head=True)))
    with pytest.raises(ValueError, match=problem):
        backend.encode(batch_of([[1, 2]], **fields))
