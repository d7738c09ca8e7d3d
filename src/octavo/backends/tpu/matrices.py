"""Products with a matrix, and lookups in one, whether it is plain or quantized."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from octavo.backends.arrays import NUMPY_TYPES
from octavo.backends.tpu.layout import LANES, Groups
from octavo.spec.formats import Encoding
from octavo.spec.model import Quantized, WeightFormat


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A quantized matrix, whose rows lie along the lanes."""

    codes: Any  # [*groups.sides, row]
    scales: Any  # [group, row]
    zeros: Any
    order: Any
    groups: Groups = field(metadata={"static": True})


def packed_shapes(format: WeightFormat, rows: int, columns: int) -> Packed:
    groups = Groups.of(format, columns)
    return Packed(
        ShapeDtypeStruct((*groups.sides, rows), NUMPY_TYPES[format.codes]),
        ShapeDtypeStruct((groups.number, rows), NUMPY_TYPES[format.scales]),
        ShapeDtypeStruct((groups.number, rows), np.int8) if format.zero_points else None,
        ShapeDtypeStruct((columns,), np.int32) if format.reordered else None,
        groups,
    )


def pack(rows: Quantized, format: WeightFormat) -> Packed:
    groups = Groups.of(format, rows.codes.shape[1])
    low, *high = _by_planes(rows.codes, groups, np.pad)
    codes = (low & 0xF) | (high[0] << 4) if high else low
    zeros = None if rows.zeros is None else rows.zeros.T
    return Packed(np.moveaxis(codes, 0, -1), rows.scales.T, zeros, rows.order, groups)


def multiply(x: Array, matrix: Array | Packed, dtype: Encoding) -> Array:
    """x @ matrix.T, summed in float32."""
    native = dtype is Encoding.BFLOAT16
    operand, precision = (jnp.bfloat16, "default") if native else (jnp.float32, "highest")

    def product(x: Array, w: Array, axes: Any) -> Array:
        x, w = x.astype(operand), w.astype(operand)
        return jnp.tensordot(x, w, axes, precision=precision, preferred_element_type=jnp.float32)

    if not isinstance(matrix, Packed):
        return product(x, matrix, (1, 1))
    planes = _by_planes(x if matrix.order is None else x[:, matrix.order], matrix.groups, jnp.pad)
    return jnp.asarray(sum(product(a, w, 2) for a, w in zip(planes, _decode(matrix), strict=True)))


def look_up(table: Array | Packed, ids: Array, columns: int) -> Array:
    """Rows of a matrix, in float32."""
    if not isinstance(table, Packed):
        return table[ids].astype(jnp.float32)
    groups, lanes = table.groups, min(count_rows(table), LANES)

    def row(index: Array) -> Array:
        # A register's worth of rows at a time. For a gather, XLA would transpose the table.
        start = jnp.minimum(index // lanes * lanes, count_rows(table) - lanes)
        part = jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, start, lanes, -1), replace(table, order=None)
        )
        own = jnp.arange(lanes) == index - start
        planes = [jnp.where(own, each, 0).sum(axis=-1) for each in _decode(part)]
        return jnp.concatenate(planes, axis=1 - groups.axis)

    x = lax.map(row, ids).swapaxes(1, 1 + groups.axis)[..., : groups.size]
    x = x.reshape(len(ids), -1)[:, :columns]
    return x if table.order is None else x[:, jnp.argsort(table.order)]


def count_rows(matrix: Array | Packed) -> int:
    return int(matrix.codes.shape[-1] if isinstance(matrix, Packed) else len(matrix))


def _by_planes(x: Any, groups: Groups, pad: Any) -> list[Any]:
    """From [row, column] to [row, *groups.sides] for each plane."""
    x = pad(x, ((0, 0), (0, groups.number * groups.size - x.shape[1])))
    x = pad(x.reshape(len(x), -1, groups.size), ((0, 0), (0, 0), (0, -groups.size % groups.planes)))
    x = x.reshape(len(x), groups.number, groups.planes, -1)
    return [x[:, :, plane].swapaxes(1, 1 + groups.axis) for plane in range(groups.planes)]


def _decode(matrix: Packed) -> list[Array]:
    """The weights of each plane. XLA computes them within the product that takes them."""

    def for_groups(x: Array) -> Array:
        return jnp.expand_dims(x, 1 - matrix.groups.axis).astype(jnp.float32)

    codes, zeros = matrix.codes, 0 if matrix.zeros is None else for_groups(matrix.zeros)
    planes = [codes << 4 >> 4, codes >> 4] if matrix.groups.planes == 2 else [codes]
    return [(each.astype(jnp.float32) - zeros) * for_groups(matrix.scales) for each in planes]
