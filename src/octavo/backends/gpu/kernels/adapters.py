"""LoRA. The host lists a step's rows in tiles that each have one adapter, so the work follows the
rows and not the slots. No program touches a row that has none.

A tile is its slot and then its rows, with -1 for padding. Factors lie rank by rank, and a slot is
read only as far as `ranks` says: not at all where its adapter lacks the site.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from octavo.backends.gpu.layout import LEAST_ROWS

_SIDE = tl.constexpr(LEAST_ROWS)  # a tile's rows, and the ranks that it takes at a time


@dataclass(frozen=True)
class Shape:
    """`a` is [slot, rank, section, input], `b` is [slot, rank, output], and what passes between
    them, `low`, is [part of the inputs, token, section, rank]."""

    rank: int
    inputs: int
    outputs: int
    sections: int


@triton.jit
def _tile(tiles: tl.tensor, ranks: tl.tensor) -> tl.tensor:
    """Its slot, that slot's rank, and its rows as a column."""
    tile = tiles + tl.program_id(0) * (1 + _SIDE)
    slot, row = tl.load(tile).to(tl.int64), tl.load(tile + 1 + tl.arange(0, _SIDE))
    return slot, tl.load(ranks + slot, slot >= 0, other=0), row.to(tl.int64)[:, None]


@triton.jit(do_not_specialize=["tokens"])
def shrink(
    x: tl.tensor,
    a: tl.tensor,
    ranks: tl.tensor,
    tiles: tl.tensor,
    low: tl.tensor,
    tokens: int,
    shape: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    slot, rank, row = _tile(tiles, ranks)
    section, first = tl.program_id(1) % shape.sections, tl.program_id(1) // shape.sections * _SIDE
    if first >= rank:
        return
    inner, part = (first + tl.arange(0, _SIDE))[None, :], tl.program_id(2)
    a += ((slot * shape.rank + inner) * shape.sections + section) * shape.inputs
    total = tl.zeros((_SIDE, _SIDE), tl.float32)
    for step in range(part, tl.cdiv(shape.inputs, depth), tl.num_programs(2)):
        column = step * depth + tl.arange(0, depth)
        real = column < shape.inputs
        some = tl.load(
            x + row * shape.inputs + column[None, :], (row >= 0) & real[None, :], other=0
        )
        factors = tl.load(a + column[:, None], (inner < rank) & real[:, None], other=0)
        total = tl.dot(some, factors, total, input_precision="ieee")
    place = ((part * tokens + row) * shape.sections + section) * shape.rank + inner
    tl.store(low + place, total, (row >= 0) & (inner < rank))


@triton.jit(do_not_specialize=["first"])
def pick(
    ids: tl.tensor,
    drawn: tl.tensor,
    a: tl.tensor,
    ranks: tl.tensor,
    tiles: tl.tensor,
    low: tl.tensor,
    first: int,
    shape: tl.constexpr,
) -> None:
    """`shrink` for a table, whose ids are as `matrices.lookup` takes them."""
    slot, rank, row = _tile(tiles, ranks)
    inner = (tl.program_id(1) * _SIDE + tl.arange(0, _SIDE))[None, :]
    wanted = tl.load(ids + row, row >= 0, other=0)
    carried = tl.maximum(tl.load(drawn + (-1 - wanted), wanted < 0, other=0), 0)
    wanted = tl.where(wanted < 0, carried, wanted) - first
    live, held = (row >= 0) & (inner < rank), (wanted >= 0) & (wanted < shape.inputs)
    found = tl.load(a + (slot * shape.rank + inner) * shape.inputs + wanted, live & held, other=0)
    tl.store(low + row * shape.rank + inner, found, live)


@triton.jit(do_not_specialize=["tokens", "parts"])
def expand(
    low: tl.tensor,
    b: tl.tensor,
    ranks: tl.tensor,
    tiles: tl.tensor,
    y: tl.tensor,
    tokens: int,
    parts: int,
    shape: tl.constexpr,
    sizes: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """Adds to `y` in place. Each section, of these `sizes`, is cut into programs apart."""
    slot, rank, row = _tile(tiles, ranks)
    if rank == 0:
        return
    sections: tl.constexpr = shape.sections
    index = tl.program_id(1)
    section, start, stop = index * 0, index * 0, index * 0 + sizes[0]
    for each in tl.static_range(1, sections):
        count = tl.cdiv(stop - start, columns)
        beyond = index >= count
        index, section = tl.where(beyond, index - count, index), tl.where(beyond, each, section)
        start, stop = tl.where(beyond, stop, start), tl.where(beyond, stop + sizes[each], stop)
    output = (start + index * columns + tl.arange(0, columns))[None, :]
    total = tl.zeros((_SIDE, columns), tl.float32)
    for first in range(0, rank, _SIDE):
        inner = first + tl.arange(0, _SIDE)
        some, real = tl.zeros((_SIDE, _SIDE), tl.float32), inner < rank
        for part in range(parts):
            place = ((part * tokens + row) * shape.sections + section) * shape.rank
            some += tl.load(low + place + inner[None, :], (row >= 0) & real[None, :], other=0.0)
        place = (slot * shape.rank + inner[:, None]) * shape.outputs + output
        factors = tl.load(b + place, real[:, None] & (output < stop), other=0)
        total = tl.dot(some.to(factors.dtype), factors, total, input_precision="ieee")
    y += row * shape.outputs + output
    own = (row >= 0) & (output < stop)
    tl.store(y, tl.load(y, own, other=0).to(tl.float32) + total, own)
