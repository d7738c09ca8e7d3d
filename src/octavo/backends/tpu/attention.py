"""Ragged paged attention: one Pallas kernel for prefill, decode and any mix of them.

A program takes a tile of the step's tokens and some KV heads. A head's queries are the rows of a
matrix, token after token. The program walks the segments that reach into its tile and, for each,
the pages that those tokens see. While one buffer of pages is in use, DMA fills the other.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from octavo.backends.sizes import round_up
from octavo.backends.tpu import layout
from octavo.backends.tpu.cache import Cache, decode
from octavo.backends.tpu.layout import LANES, SUBLANES
from octavo.spec.formats import Encoding
from octavo.spec.plan import Plan, Tiles

NAME = "ragged_paged_attention"
_LOWEST = -1e38  # stands for minus infinity, which would make NaN of a row that sees nothing

Ref = Any


class Segments(NamedTuple):
    """A step's sequences, padded with empty ones."""

    bounds: Array  # the first token of each, and then the end of the last
    starts: Array  # the position of that first token
    table: Array  # their block tables, end to end and of equal length


class _Buffers(NamedTuple):
    codes: Ref  # [slot, key, lane]
    scales: Ref | None  # [slot, page, row, key]
    arrived: Ref  # a semaphore for each slot
    highest: Ref  # the online softmax's maxima and totals, alike in all lanes
    totals: Ref
    sums: Ref


class _Span(NamedTuple):
    """The tokens of one segment within a program's tile."""

    segment: Array
    token: Array  # the first, counted from the tile's
    count: Array
    start: Array  # its position

    @property
    def stop(self) -> Array:
        return self.start + self.count


@dataclass(frozen=True)
class _Settings:
    tiles: Tiles
    group: int  # query heads for each KV head
    window: int | None
    scale: float
    direct: bool  # the matrix unit takes the codes as they are


def attend(
    plan: Plan,
    q: Array,
    cache: Cache,
    segments: Segments,
    first_page: Array,
    scale: float,
    window: int | None,
) -> Array:
    """From queries [token, head, channel] to outputs of that shape. Padding gets zeros."""
    (tokens, heads, size), page = q.shape, plan.block_size
    cache = cache._replace(codes=cache.codes.reshape(len(cache.codes), page, -1))
    if plan.tiles is None:
        raise TypeError("the plan is not for a TPU")
    tiles = plan.tiles._replace(queries=min(plan.tiles.queries, tokens))
    head_lanes, lanes = layout.head_lanes(size), layout.operand_lanes(size)
    kv_heads, encoding = cache.codes.shape[2] // head_lanes, cache.encoding
    group = heads // kv_heads
    # bfloat16 holds every 8-bit code exactly. Wider formats keep their precision in float32.
    narrow = plan.dtype is Encoding.BFLOAT16 and (encoding is plan.dtype or encoding.bits == 8)
    direct = narrow and not encoding.scaled and encoding in plan.device.native
    if window and window >= plan.max_model_len:
        window = None

    q = q.astype(jnp.bfloat16 if narrow else jnp.float32).reshape(tokens, kv_heads, group, size)
    q = q.swapaxes(0, 1).reshape(kv_heads, tokens * group, size)
    q = jnp.pad(q, ((0, 0), (0, 0), (0, lanes - size)))

    # For each tile, the range of the segments that reach into it.
    edges, bounds = jnp.arange(0, tokens, tiles.queries)[:, None], segments.bounds
    firsts = (bounds[1:] <= edges).sum(axis=1)
    ends = (bounds[:-1] < jnp.minimum(edges + tiles.queries, bounds[-1])).sum(axis=1)

    rows = (tiles.heads, tiles.queries * group)
    block = pl.BlockSpec((*rows, lanes), lambda heads, tile, *_: (heads, tile, 0))
    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    scales = cache.scales
    buffers = _Buffers(
        pltpu.VMEM((2, tiles.pages * page, tiles.heads * head_lanes), cache.codes.dtype),
        None if scales is None else pltpu.VMEM((2, tiles.pages, *scales.shape[1:]), scales.dtype),
        pltpu.SemaphoreType.DMA((2,)),
        pltpu.VMEM((*rows, LANES), jnp.float32),
        pltpu.VMEM((*rows, LANES), jnp.float32),
        pltpu.VMEM((*rows, lanes), jnp.float32),
    )
    settings = _Settings(tiles, group, window, scale, direct)
    out = pl.pallas_call(
        lambda *refs: _Program(settings, *refs).run(),
        ShapeDtypeStruct(q.shape, q.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=4,
            grid=(kv_heads // tiles.heads, tokens // tiles.queries),
            in_specs=[block, Cache(in_hbm, None if scales is None else in_hbm)],
            out_specs=block,
            scratch_shapes=[buffers],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel"), vmem_limit_bytes=tiles.limit_bytes
        ),
        interpret=plan.interpret,
        name=NAME,
    )(segments, firsts, ends, first_page.reshape(1), q, cache)
    value = lanes - head_lanes // 2
    out = out[..., value : value + size].reshape(kv_heads, tokens, group, size)
    return out.swapaxes(0, 1).reshape(tokens, heads, size)


@dataclass
class _Program:
    """One point of the grid. A chunk is the pages that fill a buffer."""

    settings: _Settings
    segments: Segments
    firsts: Ref
    ends: Ref
    first_page: Ref
    q: Ref
    cache: Cache
    out: Ref
    buffers: _Buffers

    def __post_init__(self) -> None:
        self.first_head = pl.program_id(0) * self.settings.tiles.heads
        self.tile = pl.program_id(1)
        self.page = self.cache.codes.shape[1]
        self.keys = self.buffers.codes.shape[1]
        self.head_lanes = self.buffers.codes.shape[2] // self.settings.tiles.heads

    def run(self) -> None:
        *_, highest, totals, sums = self.buffers
        first, end = self.firsts[self.tile], self.ends[self.tile]

        @pl.when(first < end)
        def fetch_first() -> None:
            span = self.span(first)
            self.fetch(span, self.first_chunk(span), 0, wait=False)

        @pl.loop(0, sums.shape[0])
        def clear(head: Array) -> None:
            highest[head] = jnp.full(highest.shape[1:], _LOWEST)
            totals[head] = jnp.zeros(totals.shape[1:])
            sums[head] = jnp.zeros(sums.shape[1:])

        lax.fori_loop(first, end, functools.partial(self.walk, end), 0)

        @pl.loop(0, sums.shape[0])
        def finish(head: Array) -> None:
            total = totals[head][:, :1]
            self.out[head] = (sums[head] / jnp.where(total == 0, 1, total)).astype(self.out.dtype)

    def walk(self, end: Array, segment: Array, slot: Array) -> Array:
        """Attends to a segment whose first chunk is on its way to `slot`. Returns the next slot."""
        span, following = self.span(segment), self.span(jnp.minimum(segment + 1, end - 1))
        chunks = pl.cdiv(span.stop, self.keys)
        group, rows = self.settings.group, self.q.shape[1]
        # The fewest aligned rows that always hold one token's queries.
        few = min(round_up(group + SUBLANES - math.gcd(group, SUBLANES), SUBLANES), rows)

        def step(chunk: Array, slot: Array) -> Array:
            more = chunk + 1 < chunks

            @pl.when(more | (segment + 1 < end))
            def fetch_next() -> None:
                ahead = _Span(*map(functools.partial(jnp.where, more), span, following))
                at = jnp.where(more, chunk + 1, self.first_chunk(following))
                self.fetch(ahead, at, 1 - slot, wait=False)

            self.fetch(span, chunk, slot, wait=True)
            row = jnp.minimum(span.token * group & -SUBLANES, rows - few)
            lax.cond(
                span.count == 1,
                lambda: self.update(span, chunk, slot, pl.multiple_of(row, SUBLANES), few),
                lambda: self.update(span, chunk, slot, 0, rows),
            )
            return 1 - slot

        return lax.fori_loop(self.first_chunk(span), chunks, step, slot)

    def span(self, segment: Array) -> _Span:
        bounds, size = self.segments.bounds, self.settings.tiles.queries
        origin, begin = self.tile * size, bounds[segment]
        low, high = jnp.maximum(begin, origin), jnp.minimum(bounds[segment + 1], origin + size)
        return _Span(segment, low - origin, high - low, self.segments.starts[segment] + low - begin)

    def first_chunk(self, span: _Span) -> Array:
        if (window := self.settings.window) is None:
            return jnp.int32(0)
        return lax.div(jnp.maximum(span.start + 1 - window, 0), self.keys)

    def fetch(self, span: _Span, chunk: Array, slot: Array | int, wait: bool) -> None:
        """Starts the copies of a chunk's pages, or waits for them."""
        (_, starts, table), buffers, page = self.segments, self.buffers, self.page
        pages, width = self.settings.tiles.pages, buffers.codes.shape[2]
        entry = span.segment * (table.shape[0] // starts.shape[0]) + chunk * pages
        lanes = pl.ds(pl.multiple_of(self.first_head * self.head_lanes, LANES), width)

        @pl.loop(0, jnp.minimum(pl.cdiv(span.stop, page) - chunk * pages, pages))
        def copy_page(index: Array) -> None:
            source = self.first_page[0] + table[entry + index]
            keys = pl.ds(pl.multiple_of(index * page, page), page)
            pairs = [(self.cache.codes.at[source, :, lanes], buffers.codes.at[slot, keys])]
            if self.cache.scales is not None and buffers.scales is not None:
                pairs.append((self.cache.scales.at[source], buffers.scales.at[slot, index]))
            for pair in pairs:
                copy = pltpu.make_async_copy(*pair, buffers.arrived.at[slot])
                (copy.wait if wait else copy.start)()

    def update(self, span: _Span, chunk: Array, slot: Array, row: Array | int, count: int) -> None:
        """Adds a chunk to the softmax of `count` rows. Those of other segments stay as they are."""
        settings, (codes, scales, _, highest, totals, sums) = self.settings, self.buffers
        group, lanes, rows = settings.group, self.q.shape[2], pl.ds(row, count)
        filled = span.stop - chunk * self.keys

        def operand(head: Array, offset: int, mask: bool) -> Array:
            lane = pl.multiple_of(head * self.head_lanes + offset, LANES)
            x = codes[slot, :, pl.ds(lane, lanes)]
            x = _first_rows(x, filled) if mask else x
            return x if settings.direct else decode(x, self.q.dtype)

        def scale(head: Array, half: int) -> Array | float:
            if scales is None:
                return 1.0
            vector = 2 * (self.first_head + head) + half
            vectors = 2 * self.cache.codes.shape[2] // self.head_lanes
            pieces = [
                scales[slot, page, pl.ds(part * vectors + vector, 1), :][:, : self.page]
                for page in range(settings.tiles.pages)
                for part in range(pl.cdiv(self.page, LANES))
            ]
            return jnp.where(_iota((1, self.keys), 1) < filled, jnp.concatenate(pieces, axis=1), 0)

        @pl.loop(0, sums.shape[0])
        def add_head(head: Array) -> None:
            # Positions count in rows from the span's first, which spares a vector division.
            query = _iota((count, 1), 0) + (row - span.token * group)
            key = (_iota((1, self.keys), 1) + (chunk * self.keys - span.start)) * group
            own = (query >= 0) & (query < span.count * group)
            age = jnp.where(own, query, -(2**30)) - key
            seen = age >= 0
            if settings.window:
                seen &= age < settings.window * group

            scores = _dot(self.q[head, rows], operand(head, 0, mask=False), 1)
            scores = jnp.where(seen, scores * (scale(head, 0) * settings.scale), _LOWEST)
            before = highest[head, rows]
            after = jnp.maximum(before, scores.max(axis=1, keepdims=True))
            weights = jnp.where(seen, jnp.exp(scores - after[:, :1]), 0)
            decay = jnp.exp(before - after)
            highest[head, rows] = after
            totals[head, rows] = decay * totals[head, rows] + weights.sum(axis=1, keepdims=True)
            # Zero times NaN is NaN: hence the mask on the values, and `own` once more.
            values = operand(head, self.head_lanes - lanes, mask=True)
            added = _dot((weights * scale(head, 1)).astype(self.q.dtype), values, 0)
            sums[head, rows] = decay[:, :1] * sums[head, rows] + jnp.where(own, added, 0)


def _iota(shape: tuple[int, ...], axis: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, shape, axis)


def _dot(a: Array, b: Array, axis: int) -> Array:
    precision = lax.Precision.HIGHEST if a.dtype == np.float32 else lax.Precision.DEFAULT
    return lax.dot_general(a, b, (((1,), (axis,)), ((), ())), precision, jnp.float32)


def _first_rows(x: Array, count: Array) -> Array:
    """Zeroes the other rows. It works on the 32-bit words that narrow rows are packed into."""
    bits = 8 * x.dtype.itemsize
    words = pltpu.bitcast(x, jnp.int32)
    kept = jnp.clip(count * bits - 32 * _iota(words.shape, 0), 0, 32)
    return pltpu.bitcast(jnp.where(kept == 32, words, words & ((1 << kept) - 1)), x.dtype)
