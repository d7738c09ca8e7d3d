"""From 32-bit words to the numbers in them, by operations that every chip has in a kernel."""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import tpu as pltpu

from octavo.backends.arrays import NUMPY_TYPES
from octavo.spec.formats import Encoding

# The bits of the mantissa, and the least magnitude that is no number. Infinity counts as NaN.
_SMALL_FLOATS = {
    Encoding.FLOAT16: (10, 0x7C00),
    Encoding.E4M3: (3, 0x7F),
    Encoding.E2M1: (1, None),
}


def iota(shape: tuple[int, ...], axis: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, shape, axis)


def unpack(words: Array, encoding: Encoding) -> Array:
    """Each row of words as a row for each of its codes, in float32 if no kernel has their type."""
    if encoding.bits == 4:
        rows, width = words.shape
        words = jnp.broadcast_to(words[:, None], (rows, 8, width)).reshape(8 * rows, width)
        return field(words, iota(words.shape, 0) & 7, encoding)
    if encoding is Encoding.FLOAT16:
        return field(pltpu.bitcast(words, jnp.uint16).astype(jnp.int32), 0, encoding)
    return jnp.asarray(pltpu.bitcast(words, NUMPY_TYPES[encoding]))


def field(words: Array, index: Array | int, encoding: Encoding) -> Array:
    """One code of each word, counted from the low bits, in float32."""
    rest = 32 - encoding.bits
    top = words << rest - index * encoding.bits
    if encoding in (Encoding.INT4, Encoding.INT8):
        return (top >> rest).astype(jnp.float32)
    if encoding not in _SMALL_FLOATS:  # bfloat16 is the top of a float32
        return lax.bitcast_convert_type(top >> rest << rest, jnp.float32)
    mantissa, nan = _SMALL_FLOATS[encoding]
    bias = 2 ** (encoding.bits - mantissa - 2) - 1
    size = top >> rest & 2 ** (encoding.bits - 1) - 1
    normal = lax.bitcast_convert_type((size << 23 - mantissa) + (127 - bias << 23), jnp.float32)
    subnormal = size.astype(jnp.float32) * 2.0 ** (1 - bias - mantissa)
    x = jnp.where(size < 2**mantissa, subnormal, normal)
    x = x if nan is None else jnp.where(size < nan, x, jnp.nan)
    return jnp.where(top < 0, -x, x)
