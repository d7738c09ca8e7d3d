import numpy as np
import pytest
from cpu.test_matmul import as_multiplied, normed, random_quantized
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DTYPES

from octavo.backends.reference import ops as reference
from octavo.backends.reference.weights import dequantize
from octavo.spec.formats import Encoding
from octavo.spec.ops import Activate, Activation, Route
from octavo.spec.weights import WeightFormat

FORMATS = [
    None,
    WeightFormat(Encoding.INT4, 24, Encoding.FLOAT16, zero_points=True, reordered=True),
    WeightFormat(Encoding.E4M3, 32, Encoding.FLOAT32),
    WeightFormat(Encoding.E2M1, 16, Encoding.E4M3),
]
WIDTH, SIZE = 50, 37


def route(r, op, logits, bias=None, scales=None):
    out, found = r.rows(np.zeros((len(logits), 2 * op.top)))
    settings = op.sigmoid, op.normalize, op.scale, op.groups, op.top_groups
    vectors = (None if each is None else r.vector(each) for each in (bias, scales))
    r.program.route(r.rows(logits)[0], *settings, *vectors, out)
    return out, found


@settings(max_examples=40)
@given(st.data(), st.booleans(), st.booleans(), st.sampled_from([1, 2, 8]), st.integers(1, 128))
def test_routes_match_the_reference(rig, data, sigmoid, normalize, groups, size):
    kept = data.draw(st.integers(1, groups))
    op = Route(data.draw(st.integers(1, min(kept * size, 32))), sigmoid, normalize, 2, groups, kept)
    rng, r = np.random.default_rng(0), rig(threads=2)
    logits = rng.normal(size=(40, groups * size)).astype(np.float32)
    bias, scales = rng.normal(0, 0.1, (2, groups * size)).astype(np.float32)
    _, found = route(r, op, logits, bias, scales)
    r.run(40)
    np.testing.assert_allclose(found, reference.route(op, logits, bias, scales), rtol=1e-5)


def test_the_first_wins_a_tie_and_a_nan_reaches_the_weights(rig):
    _, found = route(r := rig(), Route(2), np.array([[0, 1, 1, 1], [0, 1, np.nan, 0]]))
    r.run(2)
    assert found[0].tolist() == [1, 2, 0.5, 0.5]
    assert np.isnan(found[1, 2:]).all()


@pytest.mark.parametrize("format", FORMATS, ids=lambda each: each and each.codes.value)
@settings(max_examples=10)
@given(
    dtype=st.sampled_from(DTYPES),
    rows=st.integers(1, 20) | st.just(450),
    count=st.sampled_from([3, 4, 40]),
    threads=st.integers(1, 3),
)
def test_experts_match_numpy_and_each_row_stands_alone(rig, format, dtype, rows, count, threads):
    """Nobody chooses the first expert, which holds NaN."""
    rng, gate = np.random.default_rng(0), Activate(Activation.QUICK_GELU, True, 3.0)

    def stack(*shape):
        if format is None:
            values = rng.integers(-64, 64, (count, *shape)) / 128
            values[0] = np.nan
            return values, values
        packed = [random_quantized(rng, format, *shape) for _ in range(count)]
        packed[0].scales[:] = np.nan
        return packed, np.array([dequantize(each, format) for each in packed], np.float64)

    (ups, up), (downs, down) = stack(2 * SIZE, WIDTH), stack(WIDTH, SIZE)
    x, logits = rng.normal(size=(rows, WIDTH)), rng.normal(size=(rows, count))
    bias, logits[:, 0] = rng.normal(size=(count, WIDTH)), -50

    def mix(r, x, logits):
        operand, (routes, _) = normed(r, x), route(r, Route(2), logits)
        (out, result), (results, _) = r.rows(x), r.rows(np.zeros((2 * len(x), WIDTH)))
        r.program.mix(
            *(operand, routes, [r.matrix(each, True, format) for each in ups], None),
            *(r.native.Activation.QUICK_GELU, gate.limit),
            [r.matrix(each, False, format) for each in downs],
            *(np.concatenate([r.vector(each) for each in bias]), results, out),
        )
        seen = r.watch(operand, len(x))
        r.run(len(x))
        staged = r.matrix(downs[1], False, format).compute.name
        return seen, result, operand.paired or staged == "INT8"

    seen, result, hidden_in_8_bits = mix(rig(dtype, threads=threads), x, logits)
    chosen, shares = np.split(reference.route(Route(2), logits), 2, axis=1)
    chosen = chosen.astype(int)
    inputs = np.array([seen] * count)
    for i in range(1, count if format else 0):
        inputs[i] = as_multiplied(rig(dtype), seen, ups[i], format)
    inputs = inputs[chosen, np.arange(rows)[:, None]]
    wide = np.einsum("tkoi,tki->tko", up[chosen], inputs).reshape(2 * rows, -1)
    hidden = reference.activate(gate, wide).reshape(rows, 2, -1)
    each = np.einsum("tkoi,tki->tko", down[chosen], hidden) + bias[chosen]
    wanted = np.einsum("tko,tk->to", each, shares)
    tolerance = 1e-5 if dtype == "float32" else 2**-7 if hidden_in_8_bits else 2e-3
    np.testing.assert_allclose(result, wanted, atol=tolerance * np.abs(wanted).max(), rtol=0)
    np.testing.assert_array_equal(mix(rig(dtype), x[-1:], logits[-1:])[1], result[-1:])
