"""The paged cache of all layers, and how each format is written and decoded."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from octavo.backends.arrays import NUMPY_TYPES
from octavo.backends.tpu import layout
from octavo.backends.tpu.layout import LANES
from octavo.spec.formats import Encoding

# No TPU kernel can load float16, so it is kept as bits.
STORED_TYPES = NUMPY_TYPES | {Encoding.FLOAT16: np.dtype(np.uint16)}

# XLA would tile a longer axis of bytes by 32 rows, and copy the whole cache to scatter into it.
_ROWS = 8


class Cache(NamedTuple):
    """The pages of one layer follow those of the layer before."""

    codes: Array  # [page, token // 8, token % 8, head * (key, value) * channel]
    scales: Array | None  # [page, token // 128 * head * (key, value), token % 128]

    @property
    def encoding(self) -> Encoding:
        return next(each for each, dtype in STORED_TYPES.items() if dtype == self.codes.dtype)


def shapes(encoding: Encoding, pages: int, page: int, kv_heads: int, head_size: int) -> Cache:
    row = kv_heads * layout.head_lanes(head_size)
    codes = jax.ShapeDtypeStruct((pages, page // _ROWS, _ROWS, row), STORED_TYPES[encoding])
    scales = jax.ShapeDtypeStruct((pages, layout.scale_rows(kv_heads, page), LANES), np.float32)
    return Cache(codes, scales if encoding.scaled else None)


def write(cache: Cache, pages: Array, offsets: Array, k: Array, v: Array) -> Cache:
    """Stores float32 keys and values, each [token, head, channel]. Conversion saturates."""
    (codes, scales), (tokens, _, size) = cache, k.shape
    x = jnp.stack([k, v], axis=2).reshape(tokens, -1, size)
    x = jnp.pad(x, ((0, 0), (0, 0), (0, layout.head_lanes(size) // 2 - size)))
    dtype = NUMPY_TYPES[cache.encoding]
    if scales is None:
        limit = float(jnp.finfo(dtype).max)
    else:
        limit = 127
        scale = jnp.abs(x).max(axis=-1) / limit
        x = jnp.rint(x / jnp.where(scale > 0, scale, 1)[..., None])
        part, lane = divmod(offsets[:, None], LANES)
        vectors = part * x.shape[1] + jnp.arange(x.shape[1])
        scales = scales.at[pages[:, None], vectors, lane].set(scale)
    rows = x.clip(-limit, limit).astype(dtype).reshape(tokens, -1)
    rows = lax.bitcast_convert_type(rows, codes.dtype)
    return Cache(codes.at[pages, *divmod(offsets, _ROWS)].set(rows), scales)


def decode(codes: Array, dtype: np.dtype) -> Array:
    """The numbers that codes stand for, before any scale. It can run inside a kernel."""
    if codes.dtype != STORED_TYPES[Encoding.FLOAT16]:
        return codes.astype(dtype)
    bits = codes.astype(jnp.int32)
    size = bits & 0x7FFF
    normal = lax.bitcast_convert_type((size << 13) + (112 << 23), jnp.float32)
    x = jnp.where(size < 0x400, size.astype(jnp.float32) * 2.0**-24, normal)
    x = jnp.where(size < 0x7C00, x, jnp.nan)  # infinity is never written
    return jnp.where(bits == size, x, -x).astype(dtype)
