"""Turns head vectors into the bits of each cache format."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from octavo.backends.arrays import NUMPY_TYPES, hadamard
from octavo.spec.formats import GROUP, INT4_DIVISORS, Encoding

_PIECE = 128


def rotate(x: Array) -> Array:
    """Transforms the last axis in blocks, of the largest power of two that divides it."""
    size = x.shape[-1]
    matrix = np.kron(np.eye(size // (size & -size), dtype=np.float32), hadamard(size & -size))
    return jnp.asarray(_by_pieces(lambda x: jnp.matmul(x, matrix, precision="highest"), x))


def encode(encoding: Encoding, x: Array) -> tuple[Array, Array | None]:
    """The bits of the codes of float32 [..., channel], and of the scales [..., group], as int32."""
    whole = functools.partial(_encode, encoding)
    codes, scales = _by_pieces(whole, x) if encoding.rotated else whole(x)
    return codes, scales


def _by_pieces(function: Callable[[Array], Any], x: Array) -> Any:
    """As a loop over tokens, which compiles several times faster than one long operation."""
    if len(x) <= _PIECE or len(x) % _PIECE:
        return function(x)
    pieces = lax.map(function, x.reshape(-1, _PIECE, *x.shape[1:]))
    return jax.tree.map(lambda each: each.reshape(len(x), *each.shape[2:]), pieces)


def _encode(encoding: Encoding, x: Array) -> tuple[Array, Array | None]:
    x = rotate(x) if encoding.rotated else x
    dtype, scales = NUMPY_TYPES[encoding], None
    if encoding is Encoding.INT4:
        x, scales = _int4(x)
        return x.astype(jnp.int32) & 0xF, _bits(scales.astype(jnp.bfloat16))
    limit = 127.0 if encoding is Encoding.INT8 else float(jnp.finfo(dtype).max)
    if encoding.scaled:
        # XLA may drop a conversion to bfloat16 and back, but not this.
        scale = lax.reduce_precision(jnp.abs(x).max(axis=-1, keepdims=True) / limit, 8, 7)
        x, scales = _divide(x, scale), _bits(scale.astype(jnp.bfloat16))
    x = jnp.rint(x) if encoding is Encoding.INT8 else x
    return _bits(x.clip(-limit, limit).astype(dtype)), scales


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, np.dtype(f"u{x.dtype.itemsize}")).astype(jnp.int32)


def _divide(x: Array, by: Array) -> Array:
    return jnp.nan_to_num(x / jnp.where(by != 0, by, 1))  # a scale of NaN carries a NaN on


def _int4(x: Array) -> tuple[Array, Array]:
    *outer, size = x.shape
    if size < GROUP or size % GROUP == 0:
        codes, scales = _search(x.reshape(*outer, Encoding.INT4.groups(size), -1))
        return codes.reshape(x.shape), scales[..., 0]
    last = size - GROUP - size % GROUP  # that group takes the rest too
    parts = [_int4(x[..., :last])] if last else []
    codes, scales = zip(*parts, _search(x[..., last:]), strict=True)
    return jnp.concatenate(codes, axis=-1), jnp.concatenate(scales, axis=-1)


def _search(x: Array) -> tuple[Array, Array]:
    """A group's codes and scale, from the first stretch with the least squared error."""
    high, low = x.max(axis=-1, keepdims=True), x.min(axis=-1, keepdims=True)
    extreme = jnp.where(high >= -low, high, low)
    unit, divisors = _divide(x, extreme), jnp.array(INT4_DIVISORS, jnp.float32)
    # XLA's x / x may fall short of 1, which would tip the extreme's code when stretched by 7.5.
    unit = jnp.where((x == extreme) & (unit != 0), 1, unit)

    def stretched(by: Array) -> Array:
        return jnp.rint(-by * unit).clip(-8, 7)

    trials = divisors.reshape(-1, *[1] * x.ndim)
    codes = stretched(trials)
    along = (codes * unit).sum(axis=-1, keepdims=True)
    fit = along / jnp.maximum((codes * codes).sum(axis=-1, keepdims=True), 1)
    best = trials == jnp.where((gain := fit * along) == gain.max(axis=0), trials, jnp.inf).min(0)
    return stretched((best * trials).sum(axis=0)), (best * fit).sum(axis=0) * extreme
