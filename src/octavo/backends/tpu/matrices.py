"""Matrices in words: packing them, and looking their rows up."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from octavo.backends.arrays import NUMPY_TYPES
from octavo.backends.tpu import words
from octavo.backends.tpu.grid import Grid, vector_shape
from octavo.backends.tpu.pages import LANES
from octavo.spec.formats import Encoding
from octavo.spec.weights import Quantized


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A matrix, with the arrays of `Grid.shapes`. In a stack each has another axis first."""

    codes: Any
    scales: Any
    zeros: Any
    order: Any
    factors: Any
    grid: Grid = field(metadata={"static": True})


class Stacked(NamedTuple):
    """A weight that stays in its stack, which spares a copy."""

    stack: Any
    index: Any  # its own, or its first expert's


def packed_shapes(grid: Grid) -> Packed:
    types = zip(grid.shapes, (*[np.int32] * 4, np.float32), strict=True)
    codes, scales, zeros, order, factors = (x and ShapeDtypeStruct(x, kind) for x, kind in types)
    return Packed(codes, scales, zeros, order, factors, grid)


def pack(rows: Quantized | np.ndarray, grid: Grid) -> Packed:
    shapes, format = packed_shapes(grid), grid.format
    if not isinstance(rows, Quantized):
        rows = Quantized(rows.astype(NUMPY_TYPES[format.codes], copy=False), None)

    def by_group(x: np.ndarray | None, encoding: Encoding, like: Any) -> np.ndarray | None:
        if x is None:
            return None
        x = _bits(x) if grid.per_word(encoding) > 1 else _bits(x).astype(np.uint32)
        return _in_words(x, like.shape)

    codes = pad_groups(_bits(rows.codes), grid, np.pad)
    if format.codes.bits == 4:
        codes = (codes[:, ::2] & 0xF) | (codes[:, 1::2] << 4)
    return Packed(
        _in_words(codes, shapes.codes.shape),
        by_group(rows.scales, format.scales, shapes.scales),
        by_group(rows.zeros, Encoding.INT8, shapes.zeros),
        rows.order,
        None if rows.factors is None else pack_vector(rows.factors),
        grid,
    )


def pack_vector(x: np.ndarray) -> Any:
    return pad_to(x.astype(np.float32).reshape(1, -1), vector_shape(len(x)), np.pad)


def _bits(x: np.ndarray) -> np.ndarray:
    return x.view(f"u{x.itemsize}")


def _in_words(x: np.ndarray, shape: tuple[int, ...]) -> Any:
    """From unsigned [row, item] to [word, ..., row]."""
    x = pad_to(x, (shape[-1], shape[0] * 4 // x.itemsize), np.pad)
    return np.ascontiguousarray(x).view("<i4").T.reshape(shape)


def look_up(table: Array | Stacked, ids: Array) -> Array:
    """Rows of a matrix, in float32."""
    if not isinstance(table, Stacked):
        return table[ids].astype(jnp.float32)
    own: Packed = jax.tree.map(lambda x: x[table.index], table.stack)
    grid, format = own.grid, own.grid.format

    def lane(x: Array, index: Array) -> Array:
        # By way of whole registers. For a gather, XLA would transpose the table.
        near = lax.dynamic_slice_in_dim(x, index & -LANES, LANES, x.ndim - 1)
        return jnp.where(jnp.arange(LANES) == index % LANES, near, 0).sum(axis=-1).ravel()

    def numbers(x: Array, encoding: Encoding, per_word: int, each: int = 1) -> Array:
        """[id, group, item]"""
        x = words.field(x[..., None], jnp.arange(per_word), encoding).reshape(len(ids), -1)
        return x[:, : grid.groups * each].reshape(len(ids), grid.groups, each)

    arrays = own.codes, own.scales, own.zeros, own.factors
    codes, scales, zeros, factors = lax.map(
        lambda index: jax.tree.map(lambda x: lane(x, index), arrays), ids
    )
    x = numbers(codes, format.codes, 32 // format.codes.bits, grid.stride)
    if zeros is not None:
        x -= numbers(zeros, Encoding.INT8, grid.per_word(Encoding.INT8))
    x *= numbers(scales, format.scales, grid.per_word(format.scales))
    x = x[..., : grid.group].reshape(len(ids), -1)[:, : grid.columns]
    x = x if factors is None else x * factors
    return x if own.order is None else x[:, jnp.argsort(own.order)]


def pad_groups(x: Any, grid: Grid, pad: Any) -> Any:
    """Moves the columns of `x` to where the codes have them."""
    x = pad_to(x, (len(x), grid.groups * grid.group), pad)
    if grid.stride == grid.group:
        return x
    x = x.reshape(len(x), grid.groups, grid.group)
    return pad_to(x, (len(x), grid.groups, grid.stride), pad).reshape(len(x), -1)


def pad_to(x: Any, shape: tuple[int, ...], pad: Any) -> Any:
    if x.shape == shape:
        return x
    return pad(x, [(0, wanted - size) for size, wanted in zip(x.shape, shape, strict=True)])
