import math

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import DTYPES

from octavo.backends.arrays import NUMPY_TYPES
from octavo.backends.reference.weights import dequantize
from octavo.spec.batch import Segment
from octavo.spec.formats import Encoding
from octavo.spec.weights import Quantized, WeightFormat

ACTIVATIONS = {
    "SILU": lambda x: x / (1 + np.exp(-x)),
    "GELU": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "GELU_TANH": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "QUICK_GELU": lambda x: x / (1 + np.exp(-1.702 * x)),
    "RELU": lambda x: x.clip(0),
}
CODES = [Encoding.INT4, Encoding.INT8, Encoding.E4M3, Encoding.E2M1]


def normed(r, x):
    operand = r.operand(*x.shape)
    r.program.norm(r.rows(x)[0], r.vector(np.ones(x.shape[1])), None, 0.0, operand)
    return operand


def multiply(r, x, weight, bias, residual, format=None):
    operand, matrix = normed(r, x), r.matrix(weight, format=format)
    out, result = r.rows(residual)
    r.program.linear(r.staged(operand, matrix, len(x)), matrix, r.vector(bias), out, add=True)
    seen = r.watch(operand, len(x))
    r.run(len(x))
    return seen, result


def fixed_point_error(x, weight):
    """Each side is rounded to one part in 32,700 of its length or better: a deviation of 1.3e-5 of
    both lengths, or twice that where a quantized weight takes three roundings."""
    return 1e-4 * np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(weight, axis=1))


@settings(max_examples=25)
@given(
    dtype=st.sampled_from(DTYPES),
    rows=st.integers(1, 30) | st.just(205),
    inputs=st.integers(1, 70) | st.just(801),
    outputs=st.integers(1, 300),
)
def test_a_matmul_matches_numpy_and_each_row_stands_alone(rig, dtype, rows, inputs, outputs):
    rng = np.random.default_rng(0)
    shapes = (rows, inputs), (outputs, inputs), outputs, (rows, outputs)
    x, weight, bias, residual = (rng.normal(size=shape) for shape in shapes)
    weight = weight.astype(NUMPY_TYPES[Encoding(dtype)]).astype(np.float64)
    seen, result = multiply(rig(dtype, threads=3), x, weight, bias, residual)
    error = np.abs(result - (seen @ weight.T + bias + residual))
    fixed = rig(dtype).matrix(weight).staged is not None
    assert (error <= 1e-6 * (inputs + 4) + fixed * fixed_point_error(seen, weight)).all()
    _, alone = multiply(rig(dtype), x[-1:], weight, bias, residual[-1:])
    np.testing.assert_array_equal(alone, result[-1:])


def random_quantized(rng, format, outputs, inputs):
    def integers(*shape):
        half = 2 ** (format.codes.bits - 1)
        return rng.integers(-half, half, shape, np.int8)

    codes, groups = integers(outputs, inputs), format.groups(inputs)
    if format.codes is Encoding.E4M3:
        codes = np.where(codes & 127 == 127, 0, codes).view(NUMPY_TYPES[format.codes])  # no NaN
    elif format.codes is Encoding.E2M1:
        codes = (codes & 15).view(NUMPY_TYPES[format.codes])
    return Quantized(
        codes,
        (rng.normal(size=(outputs, groups)) / 64).astype(NUMPY_TYPES[format.scales]),
        integers(outputs, groups) if format.zero_points else None,
        rng.permutation(inputs).astype(np.int32) if format.reordered else None,
        rng.uniform(1, 9, (outputs, 1)).astype(np.float32) if format.row_factors else None,
    )


def in_bytes(x, group, order):
    """Each 32 of a group's inputs, in the order of its columns, share a scale."""
    x, order = x.copy(), np.arange(x.shape[1]) if order is None else order
    for columns in np.split(order, range(group, len(order), group)):
        for part in np.split(columns, range(32, len(columns), 32)):
            peak = np.abs(x[:, part]).max(1, keepdims=True)
            x[:, part] = np.rint(x[:, part] * (127 / peak)) * peak / 127
    return x


def as_multiplied(r, x, packed, format):
    """The input, rounded if the matrix is multiplied in bytes."""
    compute = r.matrix(packed, format=format).compute.name
    return in_bytes(x, format.group, packed.order) if compute == "INT8" else x


@pytest.mark.parametrize("codes", CODES)
@settings(max_examples=40)
@example(dtype="bfloat16", rows=205, inputs=51, outputs=51, group=48, zeros=True, reordered=False)
@given(
    dtype=st.sampled_from(DTYPES),
    rows=st.integers(1, 14) | st.just(205),
    inputs=st.integers(1, 70) | st.sampled_from([256, 801, 1664]),
    outputs=st.integers(1, 70),
    group=st.sampled_from([32, 16, 128, 48, 24, 5, 2000]),
    zeros=st.booleans(),
    reordered=st.booleans(),
)
def test_quantized_matmuls_and_lookups_match_numpy(
    rig, codes, dtype, rows, inputs, outputs, group, zeros, reordered
):
    rng, zeros = np.random.default_rng(0), zeros and codes in (Encoding.INT4, Encoding.INT8)
    format = WeightFormat(codes, min(group, inputs), Encoding.FLOAT16, zeros, reordered)
    packed = random_quantized(rng, format, outputs, inputs)
    weight = dequantize(packed, format).astype(np.float64)
    x, nothing = rng.normal(size=(rows, inputs)), np.zeros((rows, outputs))
    seen, result = multiply(rig(dtype, threads=3), x, packed, nothing[0], nothing, format)
    share = 0.01 if dtype == "float32" else 1  # which is multiplied exactly
    # A row counts as no shorter than the largest code, however close to their zeros its codes are.
    sized = np.maximum(
        np.abs(weight),
        np.abs(packed.scales).max(1, keepdims=True) * 2 ** (codes.bits - 1) / inputs**0.5,
    )
    seen = as_multiplied(rig(dtype), seen, packed, format)
    assert (np.abs(result - seen @ weight.T) <= share * fixed_point_error(seen, sized)).all()
    _, alone = multiply(rig(dtype), x[-1:], packed, nothing[0], nothing[-1:], format)
    np.testing.assert_array_equal(alone, result[-1:])

    r = rig(dtype)
    out, found = r.rows(np.zeros((outputs, inputs)))
    r.program.embed(r.matrix(packed, format=format), out)
    r.program.run(range(outputs), [Segment(0, outputs, [])], [])
    assert (np.abs(found - weight) <= share * fixed_point_error(np.eye(inputs), sized).T).all()


@pytest.mark.parametrize("codes", [None, Encoding.INT4, Encoding.INT8, Encoding.E2M1])
@pytest.mark.parametrize("panels", [11, 12, 19, 29])
def test_few_rows_that_read_panels_side_by_side_keep_their_bits(rig, codes, panels):
    rng, outputs, inputs = np.random.default_rng(0), 32 * panels - 5, 832
    format = codes and WeightFormat(codes, 64, Encoding.FLOAT16, codes is Encoding.INT4)
    weight = rng.normal(size=(outputs, inputs))
    weight = random_quantized(rng, format, outputs, inputs) if format else weight
    x, bias, residual = (rng.normal(size=each) for each in ((40, inputs), outputs, (40, outputs)))
    _, many = multiply(rig("bfloat16"), x, weight, bias, residual, format)
    for rows in (1, 3, 8, 12):
        _, few = multiply(rig("bfloat16"), x[:rows], weight, bias, residual[:rows], format)
        np.testing.assert_array_equal(few, many[:rows])


@pytest.mark.parametrize("codes", CODES)
@pytest.mark.parametrize(("rows", "inputs"), [(1, 4096), (19, 96), (300, 4096)])
def test_what_needs_no_rounding_gets_none(rig, codes, rows, inputs):
    """Bytes hold these inputs, and multipliers these scales."""
    rng, r = np.random.default_rng(0), rig("bfloat16", threads=2)
    format = WeightFormat(codes, 64, Encoding.FLOAT32, codes in (Encoding.INT4, Encoding.INT8))
    packed = random_quantized(rng, format, 70, inputs)
    packed.scales[:] = rng.choice([-1, 1 / 4, 1 / 64], packed.scales.shape)
    x = rng.integers(-127, 128, (rows, inputs))
    x[:, ::32] = 127
    operand, matrix = r.operand(rows, inputs), r.matrix(packed, format=format)
    out, result = r.rows(np.zeros((rows, 70)))
    r.program.convert(r.rows(x)[0], operand)
    r.program.linear(r.staged(operand, matrix, rows), matrix, None, out)
    r.run(rows)
    weight = dequantize(packed, format).astype(np.float64)
    share = 1 if matrix.compute.name == "INT16" else 0.002
    assert (np.abs(result - x @ weight.T) <= share * fixed_point_error(x, weight)).all()


@pytest.mark.parametrize("codes", [None, Encoding.INT4, Encoding.INT8, Encoding.E2M1])
@pytest.mark.parametrize("inputs", [1, 2, 768, 3000])
def test_the_largest_sums_do_not_overflow(rig, codes, inputs):
    """Parallel vectors, which is where the Cauchy-Schwarz bound is reached."""
    x = np.outer([1, -1], np.ones(inputs))
    largest = {Encoding.INT4: 7, Encoding.E2M1: 6}.get(codes, 127)
    weight, format = x * largest, codes and WeightFormat(codes, 32, Encoding.FLOAT32)
    if format:
        scales = np.ones((2, format.groups(inputs)), "f")
        weight = Quantized(weight.astype(NUMPY_TYPES[codes]), scales)
    _, result = multiply(rig("bfloat16"), x, weight, np.zeros(2), np.zeros((2, 2)), format)
    np.testing.assert_allclose(result, largest * x @ x.T, rtol=1e-3)


@pytest.mark.parametrize("format", [None, WeightFormat(Encoding.INT4, 32, Encoding.FLOAT32)])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_weight_or_an_input_that_is_not_finite_shows_in_the_result(rig, bad, format):
    x, weight = np.ones((2, 40)), np.ones((2, 40))
    x[1, 7] = weight[1, 33] = bad
    if format:
        weight = Quantized(np.ones((2, 64), np.int8), np.float32([[1, 1], [1, bad]]))
        x = np.pad(x, ((0, 0), (0, 24)))
    _, result = multiply(rig("bfloat16"), x, weight, np.zeros(2), np.zeros((2, 2)), format)
    assert np.isfinite(result).tolist() == [[True, False], [False, False]]


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_match_their_formulas(rig, activation, gated):
    r, rng = rig(), np.random.default_rng(0)
    x, weight = rng.normal(size=(13, 21)), rng.normal(size=(74, 21))
    bias = np.linspace(-150, 150, 74) * (np.arange(74) % 3 == 0)  # far into both tails
    wide = x / np.sqrt((x * x).mean(1, keepdims=True)) @ weight.T + bias
    f = ACTIVATIONS[activation]
    expected = f(wide[:, :37]) * wide[:, 37:] if gated else f(wide)
    padded = r.vector(np.insert(bias, 37, np.zeros(11)) if gated else bias)
    out, kind = r.operand(*expected.shape), r.native.Activation[activation]
    r.program.expand(normed(r, x), r.matrix(weight, gated), padded, kind, out)
    result = r.watch(out, 13)
    r.run(13)
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=3e-4)


@pytest.mark.parametrize("width", [1, 16, 75])
def test_layer_norm_ignores_padding(rig, width):
    r, rng = rig(), np.random.default_rng(0)
    x, weight, bias = (
        rng.normal(50, size=(5, width)),
        rng.normal(size=width),
        rng.normal(size=width),
    )
    out = r.operand(5, width)
    r.program.norm(r.rows(x)[0], r.vector(weight), r.vector(bias), 1e-5, out)
    result = r.watch(out, 5)
    r.run(5)
    expected = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(result, expected * weight + bias, atol=1e-4)
