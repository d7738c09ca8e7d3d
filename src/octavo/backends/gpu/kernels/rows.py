"""The kernels that work along the rows of activations."""

import triton
import triton.language as tl

from octavo.backends.gpu.kernels.numbers import clip, hadamard
from octavo.spec.ops import QUICK_GELU_SLOPE, Activation

_SILU = tl.constexpr(Activation.SILU.value)
_GELU = tl.constexpr(Activation.GELU.value)
_QUICK_GELU = tl.constexpr(Activation.QUICK_GELU.value)
_SLOPE = tl.constexpr(QUICK_GELU_SLOPE)
_RELU = tl.constexpr(Activation.RELU.value)
_RELU2 = tl.constexpr(Activation.RELU2.value)


@triton.jit(do_not_specialize=["count"])
def norm(
    stream: tl.tensor,
    addend: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: int,
    size: tl.constexpr,
    epsilon: tl.constexpr,
    rows: tl.constexpr,
    padded: tl.constexpr,
) -> None:
    """Norms the rows of `stream`, once any `addend` has been added to them in place."""
    row = (tl.program_id(0) * rows + tl.arange(0, rows)).to(tl.int64)[:, None]
    column = tl.arange(0, padded)[None, :]
    real = column < size
    mask = real & (row < count)
    x = tl.load(stream + row * size + column, mask, other=0.0)
    if addend is not None:
        x += tl.load(addend + row * size + column, mask, other=0.0)
        tl.store(stream + row * size + column, x, mask)
    if bias is not None:
        x = tl.where(real, x - tl.sum(x, 1, keep_dims=True) / size, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / size + epsilon)
    x *= tl.load(weight + column, real, other=0.0)
    if bias is not None:
        x += tl.load(bias + column, real, other=0.0)
    tl.store(out + row * size + column, x, mask)


@triton.jit(do_not_specialize=["count"])
def gate(
    wide: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: int,
    size: tl.constexpr,
    activation: tl.constexpr,
    gated: tl.constexpr,
    limit: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * rows + tl.arange(0, rows)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * columns + tl.arange(0, columns))[None, :]
    real = column < size
    mask = real & (row < count)
    source = wide + row * (2 * size if gated else size) + column
    x = tl.load(source, mask, other=0.0).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + column, real, other=0.0)
    if limit is not None:
        x = tl.where(x > limit, limit, x)
    if activation == _SILU:
        x *= tl.sigmoid(x)
    elif activation == _GELU:
        x *= 0.5 + 0.5 * tl.erf(x * 0.5**0.5)
    elif activation == _QUICK_GELU:
        x *= tl.sigmoid(x * _SLOPE)
    elif activation == _RELU:
        x = tl.where(x < 0, 0.0, x)
    elif activation == _RELU2:
        x = tl.where(x < 0, 0.0, x * x)
    else:  # (1 + tanh(y)) / 2 is sigmoid(2y), and the constant is 2 * sqrt(2 / pi)
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    if gated:
        up = tl.load(source + size, mask, other=0.0).to(tl.float32)
        if bias is not None:
            up += tl.load(bias + size + column, real, other=0.0)
        x *= up if limit is None else clip(up, -limit, limit) + 1
    tl.store(out + row * size + column, x, mask)


@triton.jit(do_not_specialize=["count"])
def hadamard_rows(
    x: tl.tensor, out: tl.tensor, count: int, stages: tl.constexpr, rows: tl.constexpr
) -> None:
    """The Hadamard transform of `count` blocks."""
    row = (tl.program_id(0) * rows + tl.arange(0, rows)).to(tl.int64)[:, None]
    place = row * (1 << stages) + tl.arange(0, 1 << stages)[None, :]
    rotated = hadamard(tl.load(x + place, row < count, other=0.0), stages)
    tl.store(out + place, rotated, row < count)
