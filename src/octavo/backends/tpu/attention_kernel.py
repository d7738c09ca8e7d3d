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
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from octavo.backends.sizes import round_up
from octavo.backends.tpu import centres
from octavo.backends.tpu.cache import Place, Store
from octavo.backends.tpu.decoding import Chunk, lane_runs
from octavo.backends.tpu.pages import SUBLANES
from octavo.backends.tpu.walks import FineWalk, Segments, Span, Walk
from octavo.backends.tpu.words import iota
from octavo.spec.formats import CENTRED_TOKENS, FIRST_TOKENS
from octavo.spec.plan import Tiles

_LOWEST = -1e38  # stands for minus infinity, which would make NaN of a row that sees nothing

Ref = Any


@dataclass(frozen=True)
class Settings:
    tiles: Tiles
    walks: tuple[Walk, ...]
    group: int  # query heads for each KV head
    short: int  # the most tokens in a decode
    softcap: float | None
    direct: frozenset[np.dtype]  # types that the matrix unit takes as they are


class Queries(NamedTuple):
    """Each is [KV head, row, lane]."""

    keys: Ref
    latent: Ref = None
    centres: Ref = None  # the terms of their scores with centres


class Buffers(NamedTuple):
    """Of a walk."""

    sides: tuple[Store, ...]  # keys and values, as [slot, page, ...]
    arrived: Ref  # a semaphore for each slot


class RowState(NamedTuple):
    highest: Ref  # the online softmax's maxima and totals, alike in all lanes
    totals: Ref
    sums: Ref
    centres: Ref  # if keys have any: the scores with the stretch that the row has reached


@dataclass
class Program:
    """One point of the grid. Its tuples have an item for each walk."""

    settings: Settings
    segments: Segments
    firsts: Ref
    ends: Ref
    places: tuple[Place, ...]
    q: Queries
    sinks: Ref | None
    waves: Ref
    stores: tuple[tuple[Store, ...], ...]
    out: Ref
    buffers: tuple[Buffers, ...]
    state: RowState

    def __post_init__(self) -> None:
        self.share, self.tile = pl.program_id(0), pl.program_id(1)
        self.first, self.end = self.firsts[self.tile], self.ends[self.tile]

    def run(self) -> None:
        highest, totals, sums, stretches = self.state
        parts = zip(self.settings.walks, self.places, self.stores, self.buffers, strict=True)
        walkers = [Walker(self, *each) for each in parts]

        @pl.when(self.first < self.end)
        def fetch_first() -> None:
            for each in walkers:
                span = each.span(self.first)
                each.fetch(span, each.walk.first_chunk(span), 0, wait=False)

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
            if stretches is not None:
                stretches[head] = centres.stretch_scores(self.q.centres[head], self.waves, 0)

        for each in walkers:
            lax.fori_loop(self.first, self.end, each.attend, 0)

        @pl.loop(0, sums.shape[0])
        def finish(head: Array) -> None:
            total = totals[head][:, :1]
            self.out[head] = (sums[head] / jnp.where(total == 0, 1, total)).astype(self.out.dtype)

    def score(self, q: Array, k: Array, scales: Array | None) -> Array:
        scores = self.dot(q, k, 1)
        return scores if scales is None else scores * scales

    def dot(self, a: Array, b: Array, axis: int) -> Array:
        dtype = self.out.dtype
        b = b if b.dtype in self.settings.direct else b.astype(dtype)
        precision = lax.Precision.HIGHEST if dtype == np.float32 else lax.Precision.DEFAULT
        axes = (((1,), (axis,)), ((), ()))
        return lax.dot_general(a.astype(dtype), b, axes, precision, jnp.float32)


@dataclass
class Walker:
    """Takes a program's segments on one walk."""

    program: Program
    walk: Walk
    place: Place
    stores: tuple[Store, ...]
    buffers: Buffers

    def attend(self, segment: Array, slot: Array) -> Array:
        """Attends to a segment whose first chunk is on its way to `slot`. Returns the next slot."""
        walk, settings, end = self.walk, self.program.settings, self.program.end
        span, following = self.span(segment), self.span(jnp.minimum(segment + 1, end - 1))
        chunks = pl.cdiv(span.stop, walk.keys)
        group, short, rows = settings.group, settings.short, self.program.out.shape[1]
        # The fewest aligned rows that always hold a decode's queries.
        few = min(round_up(short * group + SUBLANES - math.gcd(group, SUBLANES), SUBLANES), rows)

        def step(chunk: Array, slot: Array) -> Array:
            more = chunk + 1 < chunks

            @pl.when(more | (segment + 1 < end))
            def fetch_next() -> None:
                ahead = Span(*map(functools.partial(jnp.where, more), span, following))
                at = jnp.where(more, chunk + 1, walk.first_chunk(following))
                self.fetch(ahead, at, 1 - slot, wait=False)

            self.fetch(span, chunk, slot, wait=True)
            row = jnp.minimum(span.token * group & -SUBLANES, rows - few)
            lax.cond(
                span.count <= short,
                lambda: self.update(span, chunk, slot, pl.multiple_of(row, SUBLANES), few),
                lambda: self.update(span, chunk, slot, 0, rows),
            )
            return 1 - slot

        return lax.fori_loop(walk.first_chunk(span), chunks, step, slot)

    def span(self, segment: Array) -> Span:
        (bounds, starts, *_), size = self.program.segments, self.program.settings.tiles.queries
        origin, begin = self.program.tile * size, bounds[segment]
        low, high = jnp.maximum(begin, origin), jnp.minimum(bounds[segment + 1], origin + size)
        seen = jnp.minimum(high + self.walk.ahead, bounds[segment + 1])
        offset = starts[segment] - begin  # from a token to its position
        whole = Span(segment, low - origin, high - low, low + offset, seen + offset, jnp.int32(0))
        return self.walk.narrow(whole)

    def fetch(self, span: Span, chunk: Array, slot: Array | int, wait: bool) -> None:
        """Starts the copies of a chunk's pages, or waits for them."""
        walk, buffers, program = self.walk, self.buffers, self.program
        left = pl.cdiv(span.stop, walk.page) - chunk * walk.count

        @pl.loop(0, jnp.minimum(left, walk.count))
        def copy_page(index: Array) -> None:
            block = walk.block(program.segments, span, chunk * walk.count + index)
            for side, (store, room) in enumerate(zip(self.stores, buffers.sides, strict=True)):
                slab, tile = self.place.starts(side, block)
                size = walk.pages[side]._replace(heads=program.settings.tiles.heads).lanes
                runs = lane_runs(program.share, size, store.codes.shape[-1])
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

    def update(self, span: Span, chunk: Array, slot: Array, row: Array | int, count: int) -> None:
        """Adds a chunk to the softmax of `count` rows. Those of other segments stay as they are."""
        walk, program, settings = self.walk, self.program, self.program.settings
        q, (highest, totals, sums, stretches) = program.q, program.state
        group, rows, origin = settings.group, pl.ds(row, count), chunk * walk.keys
        first, first_head = walk.first_key(span), program.share * settings.tiles.heads
        dropped = None if first is None else (first & -walk.page) - origin
        keys, values = (
            Chunk(page, room, slot, first_head, span.stop - origin, dropped)
            for page, room in zip(walk.pages, self.buffers.sides, strict=True)
        )

        @pl.loop(0, sums.shape[0])
        def add_head(head: Array) -> None:
            # Positions count in rows from the span's first, which spares a vector division.
            query = iota((count, 1), 0) + (row - span.token * group)
            own = (query >= 0) & (query < span.count * group)
            query = jnp.where(own, query, -(2**30))
            key, never = iota((1, walk.keys), 1) + origin, span.start + span.count
            since, until = walk.readers(walk.positions(span, key), never)
            if walk.ahead:
                since = jnp.where(key < span.stop, since, never)
            seen = query >= (since - span.start) * group
            if until is not None:
                seen &= query < (until - span.start) * group

            scores = program.score(q.keys[head, rows], *keys.read(head, masked=False))
            if latent := q.latent is not None and values.read(head, masked=True):
                scores += program.score(q.latent[head, rows], *latent)
            if stretches is not None:
                scores += self.centre_scores(span, chunk, (head, rows), own)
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
            added = program.dot(weights if scales is None else weights * scales, v, 0)
            sums[head, rows] = decay[:, :1] * sums[head, rows] + jnp.where(own, added, 0)

    def centre_scores(self, span: Span, chunk: Array, rows: Any, own: Array) -> Array:
        """For a chunk's keys. A short sequence stays with the stretch that all rows start with."""
        walk, program = self.walk, self.program
        terms, stretches, gap = program.q.centres, program.state.centres, span.skipped * walk.page
        position, long = chunk * walk.keys + gap, span.stop + gap > centres.STRETCH
        start = jnp.where(long, position & -walk.stride, 0)

        @pl.when(long & ((chunk == walk.first_chunk(span)) | (position - start < walk.keys)))
        def enter_stretch() -> None:
            new = centres.stretch_scores(terms[rows], program.waves, start)
            stretches[rows] = jnp.where(own, new, stretches[rows])

        fine = isinstance(walk, FineWalk)
        aligned = not fine or walk.page >= CENTRED_TOKENS
        scores = centres.by_key(stretches[rows], position - start, walk.keys, aligned)
        if not fine:
            return scores
        pinned = iota(scores.shape, 1) + chunk * walk.keys < FIRST_TOKENS
        return jnp.where(pinned, centres.first_score(terms[rows], program.waves), scores)
