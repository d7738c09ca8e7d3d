"""RoPE."""

import numpy as np
from numpy import ndarray as Array  # noqa: N812

from octavo.spec import ops


def rope(op: ops.Rope, positions: Array, x: Array) -> Array:
    pairs = np.arange(len(op.frequencies))
    first, second = (2 * pairs, 2 * pairs + 1) if op.interleaved else (pairs, pairs + len(pairs))
    angles = positions.astype(np.float32)[:, None, None] * np.array(op.frequencies, np.float32)
    cos, sin = np.cos(angles) * op.scale, np.sin(angles) * op.scale
    heads = x.reshape(len(x), -1, op.head_size).copy()
    a, b = heads[..., first], heads[..., second]
    heads[..., first], heads[..., second] = a * cos - b * sin, b * cos + a * sin
    return heads.reshape(x.shape)
