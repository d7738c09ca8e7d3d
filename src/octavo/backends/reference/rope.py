"""RoPE."""

import math

import numpy as np
from numpy import ndarray as Array  # noqa: N812

from octavo.spec import ops


def rope(op: ops.Rope, positions: Array, x: Array) -> Array:
    first, second = op.pairs
    angles = positions.astype(np.float32)[:, None, None] * np.array(op.frequencies, np.float32)
    cos, sin = np.cos(angles) * op.scale, np.sin(angles) * op.scale
    heads = x.reshape(len(x), math.prod(x.shape[1:]) // op.head_size, op.head_size).copy()
    a, b = heads[..., first], heads[..., second]
    heads[..., first], heads[..., second] = a * cos - b * sin, b * cos + a * sin
    return heads.reshape(x.shape)
