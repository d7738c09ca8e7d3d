import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DTYPES

from octavo.backends.arrays import NUMPY_TYPES
from octavo.spec.formats import Encoding

ACTIVATIONS = {
    "SILU": lambda x: x / (1 + np.exp(-x)),
    "GELU": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "GELU_TANH": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "RELU": lambda x: x.clip(0),
}


def normed(r, x):
    operand = r.operand(*x.shape)
    r.program.norm(r.rows(x)[0], r.vector(np.ones(x.shape[1])), None, 0.0, operand)
    return operand


def multiply(r, x, weight, bias, residual):
    operand = normed(r, x)
    out, result = r.rows(residual)
    r.program.linear(operand, r.matrix(weight), r.vector(bias), out, add=True)
    seen = r.watch(operand, len(x))
    r.run(len(x))
    return seen, result


@settings(max_examples=25)
@given(
    dtype=st.sampled_from(DTYPES),
    rows=st.integers(1, 30) | st.just(205),
    inputs=st.integers(1, 70) | st.just(801),
    outputs=st.integers(1, 300),
)
def test_a_product_matches_numpy_and_each_row_stands_alone(rig, dtype, rows, inputs, outputs):
    rng = np.random.default_rng(0)
    shapes = (rows, inputs), (outputs, inputs), outputs, (rows, outputs)
    x, weight, bias, residual = (rng.normal(size=shape) for shape in shapes)
    weight = weight.astype(NUMPY_TYPES[Encoding(dtype)]).astype(np.float64)
    seen, result = multiply(rig(dtype, threads=3), x, weight, bias, residual)
    np.testing.assert_allclose(result, seen @ weight.T + bias + residual, atol=1e-6 * (inputs + 4))
    _, alone = multiply(rig(dtype), x[-1:], weight, bias, residual[-1:])
    np.testing.assert_array_equal(alone, result[-1:])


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
    x, gain, bias = rng.normal(50, size=(5, width)), rng.normal(size=width), rng.normal(size=width)
    out = r.operand(5, width)
    r.program.norm(r.rows(x)[0], r.vector(gain), r.vector(bias), 1e-5, out)
    result = r.watch(out, 5)
    r.run(5)
    expected = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(result, expected * gain + bias, atol=1e-4)
