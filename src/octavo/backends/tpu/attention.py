"""Ragged paged attention: one Pallas kernel for prefill, decode and any mix of them.

A program takes a tile of the step's tokens and some KV heads. A head's queries are the rows of a
matrix, token after token. The program walks the segments that reach into its tile and, for each,
the pages that those tokens see. While one buffer of pages is in use, DMA fills the other.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from octavo.backends.arrays import NUMPY_TYPES
from octavo.backends.sizes import round_up
from octavo.backends.tpu.cache import LayerCache, Place, Store
from octavo.backends.tpu.decoding import Chunk, lane_runs
from octavo.backends.tpu.encoding import rotate
from octavo.backends.tpu.pages import LANES, SUBLANES, Page
from octavo.backends.tpu.words import iota
from octavo.spec.formats import Encoding
from octavo.spec.layers import LayerSpec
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
    sides: tuple[Store, ...]  # keys and values, as [slot, page, ...]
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
    stop: Array  # of the positions that they see


@dataclass(frozen=True)
class _Settings:
    tiles: Tiles
    pages: tuple[Page, ...]  # of keys and of values
    group: int  # query heads for each KV head
    window: int | None
    ahead: int  # how many later tokens a token sees
    short: int  # the most tokens in a decode
    softcap: float | None
    direct: frozenset[np.dtype]  # types that the matrix unit takes as they are


def attend(
    plan: Plan,
    q: Array,
    cache: LayerCache,
    segments: Segments,
    spec: LayerSpec,
    sinks: Array | None = None,
    latent: Array | None = None,
) -> Array:
    """From float32 queries [token, head, channel], and any for a latent, to outputs with the same
    axes. Padding gets zeros."""
    if plan.tiles is None:
        raise TypeError("the plan is not for a TPU")
    (tokens, heads, _), (keys, values), size = q.shape, cache.pages, spec.head_size
    tiles = plan.tiles._replace(queries=min(plan.tiles.queries, tokens))
    kv_heads, group = keys.heads, heads // keys.heads
    # bfloat16 holds every 8-bit code exactly. Wider formats keep their precision in float32.
    narrow = plan.dtype is Encoding.BFLOAT16 and all(
        page.encoding is plan.dtype or page.encoding.bits <= 8 for page in cache.pages
    )
    direct = frozenset(NUMPY_TYPES[each] for each in plan.device.native if narrow and each.static)
    window = spec.window if (spec.window or 0) < plan.max_model_len else None

    # Static scales and rotations are undone on queries and outputs, and cost the loop nothing.
    def prepared(side: int, x: Array) -> Array:
        page = cache.pages[side]
        x = x.reshape(tokens, kv_heads, group, -1) * (
            spec.scale * cache.static[side, :, None, None]
        )
        x = rotate(x) if page.encoding.rotated else x
        x = x.astype(jnp.bfloat16 if narrow else jnp.float32).swapaxes(0, 1)
        x = x.reshape(kv_heads, -1, page.head_size)
        return jnp.pad(x, ((0, 0), (0, 0), (0, page.width - page.head_size)))

    queries = (prepared(0, q),) if latent is None else (prepared(0, q), prepared(1, latent))
    ahead, short = 0 if spec.causal else (window or plan.max_model_len) - 1, 1 + plan.draft_tokens
    settings = _Settings(tiles, cache.pages, group, window, ahead, short, spec.softcap, direct)
    if sinks is not None:  # as the rows of queries have them, until they repeat in whole registers
        sinks = jnp.tile(sinks.reshape(kv_heads, group, 1), (1, 8 // math.gcd(group, 8), LANES))
    out = _call(plan, settings, queries, sinks, cache, segments)
    out = out[..., :size].reshape(kv_heads, tokens, group, size).swapaxes(0, 1).astype(jnp.float32)
    out = rotate(out) if values.encoding.rotated else out
    return (out * cache.static[1, :, None, None]).reshape(tokens, heads, size)


def _call(
    plan: Plan, settings: _Settings, q: Any, sinks: Any, cache: LayerCache, segments: Segments
) -> Any:
    tiles, (kv_heads, count, width) = settings.tiles, q[-1].shape
    tokens = count // settings.group
    # For each tile, the range of the segments that reach into it.
    edges, bounds = jnp.arange(0, tokens, tiles.queries)[:, None], segments.bounds
    firsts = (bounds[1:] <= edges).sum(axis=1)
    ends = (bounds[:-1] < jnp.minimum(edges + tiles.queries, bounds[-1])).sum(axis=1)

    def room(page: Page) -> Store:
        codes, scales = page._replace(heads=tiles.heads).codes, page.scales
        return Store(
            pltpu.VMEM((2, tiles.pages, *codes), jnp.int32),
            pltpu.VMEM((2, tiles.pages, *scales), jnp.int32) if page.groups else None,
        )

    rows = (tiles.heads, tiles.queries * settings.group)
    blocks = tuple(
        pl.BlockSpec((*rows, x.shape[2]), lambda heads, tile, *_: (heads, tile, 0)) for x in q
    )
    by_head = jax.tree.map(
        lambda x: pl.BlockSpec((tiles.heads, *x.shape[1:]), lambda heads, *_: (heads, 0, 0)), sinks
    )
    stores = tuple(cache.stores[page.name] for page in cache.pages)
    in_place = jax.tree.map(lambda _: pl.BlockSpec(memory_space=pl.ANY), stores)
    buffers = _Buffers(
        tuple(map(room, cache.pages)),
        pltpu.SemaphoreType.DMA((2,)),
        pltpu.VMEM((*rows, LANES), jnp.float32),
        pltpu.VMEM((*rows, LANES), jnp.float32),
        pltpu.VMEM((*rows, width), jnp.float32),
    )
    return pl.pallas_call(
        lambda *refs: _Program(settings, *refs).run(),
        ShapeDtypeStruct(q[-1].shape, q[-1].dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=4,
            grid=(kv_heads // tiles.heads, tokens // tiles.queries),
            in_specs=[blocks, by_head, in_place],
            out_specs=blocks[-1],
            scratch_shapes=[buffers],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel"), vmem_limit_bytes=tiles.limit_bytes
        ),
        interpret=plan.interpret,
        name=NAME,
    )(segments, firsts, ends, cache.place, q, sinks, stores)


@dataclass
class _Program:
    """One point of the grid. A chunk is the pages that fill a buffer."""

    settings: _Settings
    segments: Segments
    firsts: Ref
    ends: Ref
    place: Place
    q: tuple[Ref, ...]  # for the keys, and for a latent
    sinks: Ref | None
    stores: tuple[Store, ...]
    out: Ref
    buffers: _Buffers

    def __post_init__(self) -> None:
        self.share, self.tile = pl.program_id(0), pl.program_id(1)
        self.first_head = self.share * self.settings.tiles.heads
        self.page = self.settings.pages[0]
        self.keys = self.settings.tiles.pages * self.page.tokens

    def run(self) -> None:
        *_, highest, totals, sums = self.buffers
        first, end = self.firsts[self.tile], self.ends[self.tile]

        @pl.when(first < end)
        def fetch_first() -> None:
            span = self.span(first)
            self.fetch(span, self.first_chunk(span), 0, wait=False)

        @pl.loop(0, sums.shape[0])
        def clear(head: Array) -> None:
            if self.sinks is None:
                highest[head] = jnp.full(highest.shape[1:], _LOWEST)
                totals[head] = jnp.zeros(totals.shape[1:])
            else:  # the softmax has seen one score, which had no value
                copies = highest.shape[1] // self.sinks.shape[1]
                highest[head] = jnp.concatenate([self.sinks[head]] * copies)
                totals[head] = jnp.ones(totals.shape[1:])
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
        group, short, rows = self.settings.group, self.settings.short, self.out.shape[1]
        # The fewest aligned rows that always hold a decode's queries.
        few = min(round_up(short * group + SUBLANES - math.gcd(group, SUBLANES), SUBLANES), rows)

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
                span.count <= short,
                lambda: self.update(span, chunk, slot, pl.multiple_of(row, SUBLANES), few),
                lambda: self.update(span, chunk, slot, 0, rows),
            )
            return 1 - slot

        return lax.fori_loop(self.first_chunk(span), chunks, step, slot)

    def span(self, segment: Array) -> _Span:
        bounds, size = self.segments.bounds, self.settings.tiles.queries
        origin, begin = self.tile * size, bounds[segment]
        low, high = jnp.maximum(begin, origin), jnp.minimum(bounds[segment + 1], origin + size)
        seen = jnp.minimum(high + self.settings.ahead, bounds[segment + 1])
        offset = self.segments.starts[segment] - begin  # from a token to its position
        return _Span(segment, low - origin, high - low, low + offset, seen + offset)

    def first_chunk(self, span: _Span) -> Array:
        if (window := self.settings.window) is None:
            return jnp.int32(0)
        return lax.div(jnp.maximum(span.start + 1 - window, 0), self.keys)

    def fetch(self, span: _Span, chunk: Array, slot: Array | int, wait: bool) -> None:
        """Starts the copies of a chunk's pages, or waits for them."""
        (_, starts, table), buffers, tiles = self.segments, self.buffers, self.settings.tiles
        entry = span.segment * (table.shape[0] // starts.shape[0]) + chunk * tiles.pages
        left = pl.cdiv(span.stop, self.page.tokens) - chunk * tiles.pages

        @pl.loop(0, jnp.minimum(left, tiles.pages))
        def copy_page(index: Array) -> None:
            block = table[entry + index]
            for side, (store, room) in enumerate(zip(self.stores, buffers.sides, strict=True)):
                slab, tile = self.place.starts(side, block)
                size = self.settings.pages[side]._replace(heads=tiles.heads).lanes
                runs = lane_runs(self.share, size, store.codes.shape[-1])
                pairs = [
                    (store.codes.at[slab + at, :, lanes], room.codes.at[slot, index, run])
                    for run, (at, lanes) in enumerate(runs)
                ]
                if store.scales is not None:
                    scales = store.scales.at[pl.ds(tile, room.scales.shape[2])]
                    pairs.append((scales, room.scales.at[slot, index]))
                for pair in pairs:
                    copy = pltpu.make_async_copy(*pair, buffers.arrived.at[slot])
                    (copy.wait if wait else copy.start)()

    def update(self, span: _Span, chunk: Array, slot: Array, row: Array | int, count: int) -> None:
        """Adds a chunk to the softmax of `count` rows. Those of other segments stay as they are."""
        settings, (sides, _, highest, totals, sums) = self.settings, self.buffers
        group, rows = settings.group, pl.ds(row, count)
        origin, dropped = chunk * self.keys, None
        if settings.window:  # a page has a power of two of tokens
            dropped = (span.start + 1 - settings.window & -self.page.tokens) - origin
        keys, values = (
            Chunk(page, room, slot, self.first_head, span.stop - origin, dropped)
            for page, room in zip(settings.pages, sides, strict=True)
        )

        @pl.loop(0, sums.shape[0])
        def add_head(head: Array) -> None:
            # Positions count in rows from the span's first, which spares a vector division.
            query = iota((count, 1), 0) + (row - span.token * group)
            key = (iota((1, self.keys), 1) + (chunk * self.keys - span.start)) * group
            own = (query >= 0) & (query < span.count * group)
            if settings.ahead:
                key = jnp.where(key < (span.stop - span.start) * group, key, 2**29)
            age = jnp.where(own, query, -(2**30)) - key
            seen = age >= -settings.ahead * group
            if settings.window:
                seen &= age < settings.window * group

            scores = self.score(self.q[0][head, rows], *keys.read(head, masked=False))
            if latent := self.q[1:] and values.read(head, masked=True):
                scores += self.score(self.q[1][head, rows], *latent)
            if settings.softcap:
                scores = jnp.tanh(scores / settings.softcap) * settings.softcap
            scores = jnp.where(seen, scores, _LOWEST)
            before = highest[head, rows]
            after = jnp.maximum(before, scores.max(axis=1, keepdims=True))
            weights = jnp.where(seen, jnp.exp(scores - after[:, :1]), 0)
            decay = jnp.exp(before - after)
            highest[head, rows] = after
            totals[head, rows] = decay * totals[head, rows] + weights.sum(axis=1, keepdims=True)
            # Zero times NaN is NaN: hence the mask on the values, and `own` once more.
            v, scales = latent or values.read(head, masked=True)
            added = self.dot(weights if scales is None else weights * scales, v, 0)
            sums[head, rows] = decay[:, :1] * sums[head, rows] + jnp.where(own, added, 0)

    def score(self, q: Array, k: Array, scales: Array | None) -> Array:
        scores = self.dot(q, k, 1)
        return scores if scales is None else scores * scales

    def dot(self, a: Array, b: Array, axis: int) -> Array:
        dtype = self.out.dtype
        b = b if b.dtype in self.settings.direct else b.astype(dtype)
        precision = lax.Precision.HIGHEST if dtype == np.float32 else lax.Precision.DEFAULT
        axes = (((1,), (axis,)), ((), ()))
        return lax.dot_general(a.astype(dtype), b, axes, precision, jnp.float32)
