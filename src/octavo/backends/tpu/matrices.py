"""Matmuls with a matrix, and lookups in one, whether it is plain or quantized."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from octavo.backends.arrays import NUMPY_TYPES
from octavo.backends.sizes import round_up
from octavo.backends.tpu.decoding import iota, nibbles
from octavo.backends.tpu.layout import LANES, Grid
from octavo.spec.formats import Encoding
from octavo.spec.plan import Plan
from octavo.spec.weights import Quantized, WeightFormat

_DEPTH = 1024  # about the columns in a tile
_SIDE = 512  # the most rows in a tile, and tokens


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A quantized matrix, or a stack of them. Its rows lie along the lanes."""

    codes: Any  # [word, row]: a word holds consecutive columns
    scales: Any  # [group, row]
    zeros: Any
    order: Any
    grid: Grid = field(metadata={"static": True})
    index: Any = None  # if the codes alone are still a stack


def packed_shapes(format: WeightFormat, rows: int, columns: int) -> Packed:
    grid = Grid(format, rows, columns)
    return Packed(
        ShapeDtypeStruct(grid.words, np.int32),
        ShapeDtypeStruct((grid.groups, rows), NUMPY_TYPES[format.scales]),
        ShapeDtypeStruct((grid.groups, rows), np.int8) if format.zero_points else None,
        ShapeDtypeStruct((columns,), np.int32) if format.reordered else None,
        grid,
    )


def pack(rows: Quantized, format: WeightFormat) -> Packed:
    grid = Grid(format, *rows.codes.shape)
    codes = _pad_groups(rows.codes.view(np.uint8), grid, np.pad)
    if format.codes is Encoding.INT4:
        codes = (codes[:, ::2] & 0xF) | (codes[:, 1::2] << 4)
    words = _pad_to(np.ascontiguousarray(codes).view("<i4").T, grid.words, np.pad)
    return Packed(
        words, rows.scales.T, None if rows.zeros is None else rows.zeros.T, rows.order, grid
    )


def take(stack: Any, index: Array) -> Any:
    """One layer's weight. The kernel finds codes in their stack, which spares a copy."""
    if not isinstance(stack, Packed):
        return stack[index]
    rest = jax.tree.map(lambda x: x[index], replace(stack, codes=None))
    return replace(rest, codes=stack.codes, index=index)


def multiply(plan: Plan, x: Array, matrix: Array | Packed) -> Array:
    """x @ matrix.T, summed in float32."""
    x = x.astype(jnp.bfloat16 if plan.dtype is Encoding.BFLOAT16 else jnp.float32)
    return _by_tiles(plan, x, matrix) if isinstance(matrix, Packed) else _dot(x, matrix, 1)


def _dot(x: Array, w: Array, axis: int) -> Array:
    precision = lax.Precision.HIGHEST if x.dtype == np.float32 else lax.Precision.DEFAULT
    return lax.dot_general(
        x, w.astype(x.dtype), (((1,), (axis,)), ((), ())), precision, jnp.float32
    )


def _by_tiles(plan: Plan, x: Array, matrix: Packed) -> Array:
    """A kernel that decodes a tile at a time, in vector memory."""
    grid, encoding = matrix.grid, matrix.grid.format.codes
    groups, span = _tile_groups(grid)
    depth, columns = groups * span, grid.groups * grid.stride
    steps, width = pl.cdiv(columns, depth), min(_SIDE, grid.words[1])
    tokens = min(len(x), _SIDE if x.dtype == jnp.bfloat16 else LANES)
    x = _pad_groups(x if matrix.order is None else x[:, matrix.order], grid, jnp.pad)
    factors = [
        _pad_to(each, (pl.cdiv(grid.groups, groups) * groups, grid.rows), jnp.pad)
        .astype(jnp.float32)
        .reshape(-1, groups, grid.rows)
        for each in (matrix.scales, matrix.zeros)
        if each is not None
    ]
    height = depth * encoding.bits // 32

    def kernel(_: Any, x: Any, codes: Any, factors: list[Any], out: Any) -> None:
        step, words = pl.program_id(2), codes[:height]
        w = nibbles(words) if encoding.bits == 4 else pltpu.bitcast(words, NUMPY_TYPES[encoding])
        scales, *zeros = (
            jnp.broadcast_to(each[...][:, None], (groups, span, width)).reshape(depth, width)
            for each in factors
        )
        w = (w.astype(jnp.float32) - zeros[0] if zeros else w.astype(jnp.float32)) * scales
        if columns % depth:  # beyond the array there may be any bits
            w = jnp.where(iota(w.shape, 0) < columns - step * depth, w, 0)
        out[...] = jnp.where(step > 0, out[...], 0) + _dot(x[...], w, 0)

    def group_block(token: Array, row: Array, step: Array, _: Any) -> tuple[Any, ...]:
        return lax.div(step * span, grid.stride) if groups == 1 else step, 0, row

    index = jnp.zeros(1, jnp.int32) if matrix.index is None else matrix.index.reshape(1)
    block = (None, round_up(height, 8), width)
    y: Array = pl.pallas_call(
        kernel,
        ShapeDtypeStruct((len(x), grid.rows), jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(pl.cdiv(len(x), tokens), pl.cdiv(grid.rows, width), steps),
            in_specs=[
                pl.BlockSpec((tokens, depth), lambda token, row, step, _: (token, step)),
                pl.BlockSpec(block, lambda token, row, step, index: (index[0], step, row)),
                [pl.BlockSpec((None, groups, width), group_block)] * len(factors),
            ],
            out_specs=pl.BlockSpec((tokens, width), lambda token, row, *_: (token, row)),
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
        interpret=plan.interpret,
        name="quantized_matmul",
    )(
        index,
        _pad_to(x, (len(x), steps * depth), jnp.pad),
        matrix.codes.reshape(-1, *grid.words),
        factors,
    )
    return y


def _tile_groups(grid: Grid) -> tuple[int, int]:
    """A tile is several whole groups or a part of one: how many, and the columns of each."""
    if grid.groups == 1:
        return 1, min(grid.stride, _DEPTH)
    if grid.stride > LANES:
        return 1, math.gcd(grid.stride, _DEPTH)
    return min(grid.groups, _DEPTH // grid.stride // 8 * 8), grid.stride


def look_up(table: Array | Packed, ids: Array) -> Array:
    """Rows of a matrix, in float32."""
    if not isinstance(table, Packed):
        return table[ids].astype(jnp.float32)
    grid, encoding = table.grid, table.grid.format.codes

    def lane(x: Array, index: Array) -> Array:
        # By way of whole registers. For a gather, XLA would transpose the table.
        count = min(LANES, x.shape[1])
        start = jnp.minimum(index & -LANES, x.shape[1] - count)
        own = jnp.arange(count) == index - start
        return jnp.where(own, lax.dynamic_slice_in_dim(x, start, count, 1), 0).sum(axis=1)

    words, scales, zeros = lax.map(
        lambda index: jax.tree.map(
            lambda x: lane(x, index), (table.codes, table.scales, table.zeros)
        ),
        ids,
    )
    x = words[..., None] << jnp.arange(32 - encoding.bits, -1, -encoding.bits) >> 32 - encoding.bits
    x = lax.bitcast_convert_type(x.astype(jnp.int8), NUMPY_TYPES[encoding]).astype(jnp.float32)
    x = x.reshape(len(ids), -1)[:, : grid.groups * grid.stride].reshape(len(ids), grid.groups, -1)
    x = (x if zeros is None else x - zeros[..., None]) * scales[..., None].astype(x.dtype)
    x = x[..., : grid.group].reshape(len(ids), -1)[:, : grid.columns]
    return x if table.order is None else x[:, jnp.argsort(table.order)]


def _pad_groups(x: Any, grid: Grid, pad: Any) -> Any:
    """Moves the columns of `x` to where the codes have them."""
    x = _pad_to(x, (len(x), grid.groups * grid.group), pad)
    if grid.stride == grid.group:
        return x
    x = x.reshape(len(x), grid.groups, grid.group)
    return _pad_to(x, (len(x), grid.groups, grid.stride), pad).reshape(len(x), -1)


def _pad_to(x: Any, shape: tuple[int, ...], pad: Any) -> Any:
    return pad(x, [(0, wanted - size) for size, wanted in zip(x.shape, shape, strict=True)])
