"""The operations that need no kernel, on float32 arrays of torch or JAX, which is `xp`."""

from typing import Any

from octavo.spec import ops
from octavo.spec.weights import Tensor


def apply(xp: Any, op: ops.Op, positions: Tensor, x: Tensor, *others: Tensor) -> Tensor:
    match op:
        case ops.Add():
            return x + others[0]
        case ops.Mul():
            return x * others[0]
        case ops.Scale(factor):
            return x * factor
        case ops.SigmoidGate():
            return x / (1 + xp.exp(-others[0]))
        case ops.ScaleByPosition(beta, period):
            return x * (1 + beta * xp.log(1.0 + positions // period))[:, None]
        case ops.Softcap(cap):
            return xp.tanh(x / cap) * cap
        case ops.Slice():
            return xp.concatenate([x[:, op.columns]], axis=1)  # a copy, in one piece
        case ops.Concat():
            return xp.concatenate([x, *others], axis=1)
        case ops.MeanSquare(share):
            return (x * x).mean(axis=1, keepdims=True) * share
    raise TypeError(f"{op} needs a kernel")


def norm(
    xp: Any, op: ops.Norm, weight: Tensor, bias: Tensor, x: Tensor, mean_square: Tensor = None
) -> Tensor:
    y = x.reshape(len(x), x.shape[1] // len(weight), len(weight))
    if bias is not None:
        y = y - y.mean(axis=2, keepdims=True)
    variance = (y * y).mean(axis=2, keepdims=True) if mean_square is None else mean_square[:, None]
    y = y / xp.sqrt(variance + op.epsilon) * weight
    return (y if bias is None else y + bias).reshape(x.shape)


def by_head(xp: Any, op: ops.HeadMatmul, weight: Tensor, x: Tensor, **settings: Any) -> Tensor:
    matrices = weight.reshape(op.weight.heads, -1, weight.shape[1])
    heads = x.reshape(len(x), len(matrices), matrices.shape[2 - op.transposed])
    y = xp.einsum("thi,hio->tho" if op.transposed else "thi,hoi->tho", heads, matrices, **settings)
    return y.reshape(len(x), y.shape[1] * y.shape[2])


def angles(xp: Any, op: ops.Rope, frequencies: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and sines, each [token, pair]."""
    radians = positions[:, None] * frequencies
    cos, sin = xp.cos(radians), xp.sin(radians)
    return (cos, sin) if op.scale == 1 else (cos * op.scale, sin * op.scale)


def rope(xp: Any, op: ops.Rope, cos: Tensor, sin: Tensor, x: Tensor) -> Tensor:
    heads, pairs = x.reshape(len(x), -1, op.head_size), len(op.frequencies)
    if op.interleaved:
        a, b = heads[..., 0 : 2 * pairs : 2], heads[..., 1 : 2 * pairs : 2]
    else:
        a, b = heads[..., :pairs], heads[..., pairs : 2 * pairs]
    cos, sin = cos[:, None], sin[:, None]
    halves = [a * cos - b * sin, b * cos + a * sin]
    if op.interleaved:
        halves = [xp.stack(halves, axis=3).reshape(len(x), -1, 2 * pairs)]
    return xp.concatenate([*halves, heads[..., 2 * pairs :]], axis=2).reshape(x.shape)
