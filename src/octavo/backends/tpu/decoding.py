"""Inside the kernel: from a buffer of pages to one head's matrix of keys or values."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from octavo.backends.tpu.cache import Store
from octavo.backends.tpu.pages import LANES, Page
from octavo.backends.tpu.words import iota, unpack
from octavo.spec.formats import GROUP, Encoding


@dataclass
class Chunk:
    page: Page
    buffers: Store  # [slot, page, ...], with the codes of some heads and the scales of all
    slot: Array
    first_head: Array
    filled: Array  # the tokens that hold something; the others may hold any bits
    dropped: Array | None = None  # so may these first ones, whose pages have left a window

    def read(self, head: Array, masked: bool) -> tuple[Array, Array | None]:
        """Numbers [token, channel], and any factors [1, token] that they still lack. If `masked`,
        the tokens that hold nothing are zeros."""
        page, words = self.page, self._words(head)
        scales = self._scales(head)
        if page.encoding is Encoding.INT4:  # any bits are numbers, and the scales are masked
            spans = [GROUP] * (page.groups - 1)
            spans.append(page.width - sum(spans))
            rows = [jnp.broadcast_to(x, (n, x.size)) for x, n in zip(scales, spans, strict=True)]
            return unpack(words, page.encoding) * jnp.concatenate(rows).T, None
        if masked:
            kept = jnp.clip(self.filled * page.encoding.bits - 32 * iota(words.shape, 0), 0, 32)
            words = jnp.where(kept == 32, words, words & ((1 << kept) - 1))
            if self.dropped is not None:
                words = jnp.where(iota(words.shape, 0) * page.packed < self.dropped, 0, words)
        return unpack(words, page.encoding), scales[0] if scales else None

    def _words(self, head: Array) -> Array:
        codes, fold = self.buffers.codes, self.page.fold
        runs = lane_runs(head, fold * self.page.width, codes.shape[-1])

        def page(index: int) -> list[Array]:
            own = [codes[self.slot, index, slab, : self.page.rows, lanes] for slab, lanes in runs]
            return jnp.split(jnp.concatenate(own, axis=1), fold, axis=1)

        return jnp.concatenate([part for index in range(codes.shape[1]) for part in page(index)])

    def _scales(self, head: Array) -> list[Array]:
        """[1, token] for each group."""
        groups = self.page.groups
        first, step = (self.first_head + head) * groups, 2 - groups % 2  # two may share a word
        pairs = [self._pairs((first + group) >> 1) for group in range(0, groups, step)]
        halves = (pairs[at // step] >> 16 * ((first + at) & 1) << 16 for at in range(groups))
        return [pltpu.bitcast(each, jnp.float32) for each in halves]

    def _pairs(self, index: Array) -> Array:
        scales, part = self.buffers.scales, self.page.part
        _, pages, tiles, height, _ = scales.shape
        start = index * part
        tile, row = lax.div(start, height * LANES), lax.div(start, LANES) & (height - 1)
        pieces = [
            scales[self.slot, page, first + tile, pl.ds(row, 1), :]
            for page in range(pages)
            for first in range(0, tiles, tiles * part // self.page.tokens)
        ]
        if part < LANES:
            pieces = [pltpu.roll(x, -start & (LANES - 1), 1)[:, :part] for x in pieces]
        bits = jnp.concatenate(pieces, axis=1)
        held = iota(bits.shape, 1) < self.filled
        if self.dropped is not None:
            held &= iota(bits.shape, 1) >= self.dropped
        return jnp.where(held, bits, 0)


def lane_runs(index: Array, size: int, slab: int) -> list[tuple[Array, Any]]:
    """Where one of several spans of `size` lanes lies in slabs: each run's slab, and its lanes."""
    run = math.gcd(size, slab)

    def find(lane: Array) -> tuple[Array, Any]:
        at = lax.div(lane, slab)
        return at, pl.ds(pl.multiple_of(lane - at * slab, LANES), run)

    return [find(index * size + first) for first in range(0, size, run)]
