"""Matmuls. One Pallas kernel multiplies by a quantized matrix, or each token by its expert's.

It reads a tile of a matrix from its stack, and decodes it in vector memory. A visit is one matrix
and one tile of tokens. Experts that share a tile visit it in turn, and each keeps to its own rows.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from octavo.backends.sizes import round_up
from octavo.backends.tpu.grid import Grid
from octavo.backends.tpu.matrices import Packed, Stacked, pad_groups, pad_to
from octavo.backends.tpu.pages import LANES
from octavo.backends.tpu.words import field, iota, unpack
from octavo.spec.formats import Encoding
from octavo.spec.plan import Plan

NAME = "packed_matmul"
_SIDE = 512  # the most rows in a tile, and tokens

Ref = Any


class Visits(NamedTuple):
    """An item for each, in the order of their tiles."""

    tile: Array
    expert: Array
    start: Array  # of that expert's tokens
    stop: Array


class Schedule(NamedTuple):
    tokens: int  # in a tile
    length: Array | int  # in visits. Any more repeat the last
    visits: Visits


class _Scalars(NamedTuple):
    matrix: Ref  # the first's index in its stack
    bias: Ref
    adds: Ref  # 0 to leave the bias out


def operand(plan: Plan, x: Array) -> Array:
    return x.astype(jnp.bfloat16 if plan.dtype is Encoding.BFLOAT16 else jnp.float32)


def multiply(plan: Plan, x: Array, matrix: Array | Stacked) -> Array:
    """x @ matrix.T, summed in float32."""
    x = operand(plan, x)
    if not isinstance(matrix, Stacked):
        return dot(x, matrix, 1)
    if (order := matrix.stack.order) is not None:
        x = x[:, order[matrix.index]]
    tokens = min(len(x), _most_tokens(x))
    tiles = jnp.arange(pl.cdiv(len(x), tokens))
    visits = Visits(tiles, 0 * tiles, 0 * tiles, jnp.full_like(tiles, len(x)))
    return _call(plan, x, matrix, Schedule(tokens, len(tiles), visits))


def schedule(x: Array, sizes: Array) -> Schedule:
    """For operands sorted by expert, of which each has `sizes`. One with none gets no visit."""
    usual = max(pl.next_power_of_2(len(x) // len(sizes)), LANES)
    tokens, stops = min(len(x), usual, _most_tokens(x)), sizes.cumsum()
    starts = stops - sizes
    counts = jnp.where(sizes > 0, (stops - 1) // tokens - starts // tokens + 1, 0)
    ends, most = counts.cumsum(), pl.cdiv(len(x), tokens) + min(len(sizes), len(x)) - 1
    visit = jnp.minimum(jnp.arange(most), ends[-1] - 1)
    expert = (ends <= visit[:, None]).sum(axis=1)
    tile = jnp.maximum((starts // tokens + counts - ends)[expert] + visit, 0)
    return Schedule(tokens, ends[-1], Visits(tile, expert, starts[expert], stops[expert]))


def multiply_grouped(
    plan: Plan, x: Array, matrices: Stacked, by: Schedule, bias: Stacked | None, adds: Any = True
) -> Array:
    """Each row by its expert's matrix, plus its bias if `adds`. Rows of no expert get any bits."""
    x = operand(plan, x)
    if matrices.stack.order is not None:
        x = _reorder(x, matrices, by)
    return _call(plan, x, matrices, by, bias, adds)


def _most_tokens(x: Array) -> int:
    return _SIDE if x.dtype == jnp.bfloat16 else LANES


def _reorder(x: Array, matrices: Stacked, by: Schedule) -> Any:
    """Each expert has an order of its own. A gather of single values would be far slower."""

    def visit(index: Array, x: Array) -> Array:
        tile, expert, start, stop = (each[index] for each in by.visits)
        first = jnp.minimum(tile * by.tokens, len(x) - by.tokens)
        rows, at = lax.dynamic_slice_in_dim(x, first, by.tokens), first + jnp.arange(by.tokens)
        own = (at >= start) & (at < stop) & (at // by.tokens == tile)
        rows = jnp.where(own[:, None], rows[:, matrices.stack.order[matrices.index + expert]], rows)
        return lax.dynamic_update_slice_in_dim(x, rows, first, 0)

    return lax.fori_loop(0, by.length, visit, x)


def dot(x: Array, w: Array, axis: int) -> Array:
    precision = lax.Precision.HIGHEST if x.dtype == np.float32 else lax.Precision.DEFAULT
    return lax.dot_general(
        x, w.astype(x.dtype), (((1,), (axis,)), ((), ())), precision, jnp.float32
    )


def _call(
    plan: Plan,
    x: Array,
    matrix: Stacked,
    by: Schedule,
    bias: Stacked | None = None,
    adds: Any = True,
) -> Array:
    stack: Packed = replace(matrix.stack, order=None)
    grid, (groups, span) = stack.grid, stack.grid.tile
    depth, width = groups * span, min(_SIDE, stack.codes.shape[-1])
    steps = pl.cdiv(grid.groups * grid.stride, depth)

    def block(shape: tuple[int, ...], part: Any = lambda _: 0, first: str = "matrix") -> Any:
        """Of the visit's member of a stack. `part` gives a step's along its first axis."""

        def find(row: Array, visit: Array, step: Array, visits: Visits, scalars: Any) -> Any:
            member = getattr(scalars, first)[0] + visits.expert[visit]
            return member, part(step), *[0] * len(shape[1:]), row

        return pl.BlockSpec((None, *shape, width), find)

    def by_group(encoding: Encoding) -> Any:
        shape = pl.cdiv(groups, grid.per_word(encoding)), 1
        return block(shape, lambda step: step if groups > 1 else lax.div(step * span, grid.stride))

    blocks = Packed(
        block((round_up(depth * grid.format.codes.bits // 32, 8),), lambda step: step),
        None if stack.scales is None else by_group(grid.format.scales),
        None if stack.zeros is None else by_group(Encoding.INT8),
        None,
        None if stack.factors is None else block((1,)),
        grid,
    )
    scalars = _Scalars(matrix.index, bias.index if bias else 0, adds)
    y: Array = pl.pallas_call(
        _kernel,
        ShapeDtypeStruct((len(x), grid.rows), jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(pl.cdiv(grid.rows, width), by.length, steps),
            in_specs=[
                pl.BlockSpec((by.tokens, depth), lambda _, at, step, v, __: (v.tile[at], step)),
                blocks,
                block((1,), first="bias") if bias else None,
            ],
            out_specs=pl.BlockSpec((by.tokens, width), lambda row, at, _, v, __: (v.tile[at], row)),
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary", "arbitrary")
        ),
        interpret=plan.interpret,
        name=NAME,
    )(
        by.visits,
        jax.tree.map(lambda each: jnp.full(1, each, jnp.int32), scalars),
        pad_to(pad_groups(x, grid, jnp.pad), (len(x), steps * depth), jnp.pad),
        stack,
        bias.stack if bias else None,
    )
    return y


def _kernel(visits: Visits, scalars: _Scalars, x: Ref, tile: Packed, bias: Ref, out: Ref) -> None:
    visit, step = pl.program_id(1), pl.program_id(2)
    y = dot(x[...], _decode(tile, step), 0)
    # Last, since bfloat16 holds a 4-bit float times its 8-bit scale exactly.
    y = y if tile.factors is None else y * tile.factors[...]
    first = 0 if bias is None else jnp.where(scalars.adds[0] > 0, bias[...], 0)
    token, before = iota(out.shape, 0) + visits.tile[visit] * out.shape[0], out[...]
    own = (token >= visits.start[visit]) & (token < visits.stop[visit])
    out[...] = jnp.where(own, jnp.where(step > 0, before, first) + y, before)


def _decode(tile: Packed, step: Array) -> Array:
    """[column, row]"""
    grid, encoding, (groups, span) = tile.grid, tile.grid.format.codes, tile.grid.tile
    depth, columns = groups * span, grid.groups * grid.stride

    def within(x: Array, per_row: int) -> Array:
        """Beyond the array there may be any bits."""
        if columns % depth == 0:
            return x
        return jnp.where(iota(x.shape, 0) * per_row < columns - step * depth, x, 0)

    words = tile.codes[: depth * encoding.bits // 32]
    if not grid.scaled:
        return unpack(within(words, 32 // encoding.bits), encoding)
    w = unpack(words, encoding).astype(jnp.float32)
    w = w if tile.zeros is None else w - _spread(grid, tile.zeros[...], Encoding.INT8)
    return within(w * _spread(grid, tile.scales[...], grid.format.scales), 1)


def _spread(grid: Grid, words: Array, encoding: Encoding) -> Array:
    """From a tile's scales or zero points to a value for each of its weights."""
    (groups, span), (count, _, width) = grid.tile, words.shape
    fields = [
        jnp.broadcast_to(field(words, index, encoding), (count, span, width))
        for index in range(grid.per_word(encoding))
    ]
    return jnp.concatenate(fields, axis=1).reshape(-1, width)[: groups * span]
