"""Inside the kernel: from a buffer of pages to one head's matrix of keys or values."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from octavo.backends.arrays import NUMPY_TYPES
from octavo.backends.tpu.cache import Store
from octavo.backends.tpu.layout import LANES, Page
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
        scales = [self._scales(head, group) for group in range(page.groups)]
        if page.encoding is Encoding.INT4:  # any bits are numbers, and the scales are masked
            spans = [GROUP] * (page.groups - 1)
            spans.append(page.width - sum(spans))
            rows = [jnp.broadcast_to(x, (n, x.size)) for x, n in zip(scales, spans, strict=True)]
            return nibbles(words) * jnp.concatenate(rows).T, None
        if masked:
            kept = jnp.clip(self.filled * page.encoding.bits - 32 * iota(words.shape, 0), 0, 32)
            words = jnp.where(kept == 32, words, words & ((1 << kept) - 1))
            if self.dropped is not None:
                words = jnp.where(iota(words.shape, 0) * page.packed < self.dropped, 0, words)
        if page.encoding is Encoding.FLOAT16:  # which no TPU kernel can load
            return halves(pltpu.bitcast(words, jnp.uint16)), None
        return pltpu.bitcast(words, NUMPY_TYPES[page.encoding]), scales[0] if scales else None

    def _words(self, head: Array) -> Array:
        codes, fold, width = self.buffers.codes, self.page.fold, self.page.width
        rows = slice(self.page.rows)
        lanes = pl.ds(pl.multiple_of(head * fold * width, LANES), fold * width)
        pages = [codes[self.slot, index, rows, lanes] for index in range(codes.shape[1])]
        return jnp.concatenate([half for page in pages for half in jnp.split(page, fold, axis=1)])

    def _scales(self, head: Array, group: int) -> Array:
        scales, part = self.buffers.scales, self.page.part
        _, pages, tiles, height, _ = scales.shape
        vector = (self.first_head + head) * self.page.groups + group
        start = (vector >> 1) * part
        tile, row = lax.div(start, height * LANES), lax.div(start, LANES) & (height - 1)
        pieces = [
            scales[self.slot, page, first + tile, pl.ds(row, 1), :]
            for page in range(pages)
            for first in range(0, tiles, tiles * part // self.page.tokens)
        ]
        if part < LANES:
            pieces = [pltpu.roll(x, -start & (LANES - 1), 1)[:, :part] for x in pieces]
        bits = jnp.concatenate(pieces, axis=1) >> 16 * (vector & 1) << 16
        held = iota(bits.shape, 1) < self.filled
        if self.dropped is not None:
            held &= iota(bits.shape, 1) >= self.dropped
        return pltpu.bitcast(jnp.where(held, bits, 0), jnp.float32)


def iota(shape: tuple[int, ...], axis: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, shape, axis)


def nibbles(words: Array) -> Array:
    """The signed 4-bit numbers in each row of words, as eight rows of float32."""
    rows, width = words.shape
    words = jnp.broadcast_to(words[:, None], (rows, 8, width)).reshape(8 * rows, width)
    return (words << 28 - 4 * (iota(words.shape, 0) & 7) >> 28).astype(jnp.float32)


def halves(codes: Array) -> Array:
    """The float32 numbers that the bits of float16 ones stand for."""
    bits = codes.astype(jnp.int32)
    size = bits & 0x7FFF
    normal = lax.bitcast_convert_type((size << 13) + (112 << 23), jnp.float32)
    x = jnp.where(size < 0x400, size.astype(jnp.float32) * 2.0**-24, normal)
    x = jnp.where(size < 0x7C00, x, jnp.nan)  # infinity is never written
    return jnp.where(bits == size, x, -x)
