"""Writes a step's keys and values into the cache: a page at a time, or a token at a time."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from octavo.backends.tpu.cache import LayerCache, Store
from octavo.backends.tpu.centres import centred
from octavo.backends.tpu.encoding import encode
from octavo.backends.tpu.pages import LANES, Page

Starts = list[Callable[[Array], Store]]  # for keys or values, or each: where a block has them


class Writes(NamedTuple):
    """A run is consecutive tokens in one page. Each array is [field, run], and the fields are the
    row of its first token, that token's offset in the page, its length, and its block."""

    singles: Array  # the tokens of decodes. Padding goes to the null block
    pages: Array | None  # the others' runs, then empty ones. If None, `singles` has every row


def write(
    cache: LayerCache, writes: Sequence[Writes], positions: Array, k: Array, v: Array
) -> LayerCache:
    """Stores float32 keys and values, each [token, head, channel], in each of the cache's parts.
    Conversion saturates."""
    k = centred(cache.centring, k, positions) if cache.centring else k
    stores = dict(cache.stores)
    for part, runs in zip(cache.parts, writes, strict=True):
        for page in dict.fromkeys(part.pages):
            sides = [side for side, each in enumerate(part.pages) if each == page]
            x = jnp.concatenate([(k, v)[side] / cache.static[side, :, None] for side in sides])
            starts: Starts = [functools.partial(part.place.starts, side) for side in sides]
            stores[page.name] = _write(stores[page.name], page, starts, runs, x)
    return cache._replace(stores=stores)


def _write(store: Store, page: Page, starts: Starts, writes: Writes, x: Array) -> Store:
    """`x` has the step's tokens once for each item of `starts`."""
    codes, scales = encode(page.encoding, x)
    # A row for each token, with the lanes of a page: each part of a folded one holds its codes.
    codes = jnp.pad(codes, ((0, 0), (0, 0), (0, page.width - page.head_size)))
    codes = jnp.tile(codes, page.fold).reshape(len(x), -1)
    scales = None if scales is None else _pair(page, scales.reshape(len(x), -1))
    tokens, (rows, offsets, _, blocks) = len(x) // len(starts), writes.singles
    chosen: Any = slice(None)
    if writes.pages is not None:
        store = _write_pages(store, page, starts, writes.pages, codes, scales)
        chosen = jnp.concatenate([side * tokens + rows for side in range(len(starts))])
    slabs, tiles = map(jnp.concatenate, zip(*(start(blocks) for start in starts), strict=True))
    offsets = jnp.tile(offsets, len(starts))
    if scales is not None:
        scales = _scatter_scales(store.scales, page, tiles, offsets, scales[chosen])
    return Store(_scatter_codes(store.codes, page, slabs, offsets, codes[chosen]), scales)


def _pair(page: Page, scales: Array) -> Array:
    """[token, word], with as many words as a page has for each token."""
    room = 2 * math.prod(page.scales) // page.tokens
    scales = jnp.pad(scales, ((0, 0), (0, room - scales.shape[1])))
    return scales[:, ::2] | scales[:, 1::2] << 16


def _write_pages(
    store: Store, page: Page, starts: Starts, runs: Array, codes: Array, pairs: Array | None
) -> Store:
    """A loop over the runs that there are: a scatter would take as many as there could be."""
    tokens, slots = len(codes) // len(starts), jnp.arange(page.tokens)[:, None]

    def write_run(index: Array, store: Store) -> Store:
        row, offset, length, block = runs[:, index]
        new = (slots >= offset) & (slots < offset + length)
        for side, start in enumerate(starts):
            origin, (slab, tile) = side * tokens + row - offset, start(block)
            words = _page_codes(page, _align(page, origin, codes), new)
            store = store._replace(codes=_merge(store.codes, slab, *words))
            if pairs is not None:
                words = _page_scales(page, _align(page, origin, pairs), new)
                store = store._replace(scales=_merge(store.scales, tile, *words))
        return store

    return cast(Store, lax.fori_loop(0, (runs[2] > 0).sum(), write_run, store))


def _align(page: Page, origin: Array, x: Array) -> Array:
    """A page's worth of rows from `origin` on. Those that lie outside `x` are arbitrary."""
    size = min(len(x), page.tokens)
    start = origin.clip(0, len(x) - size)
    rows = jnp.pad(lax.dynamic_slice_in_dim(x, start, size), ((0, page.tokens - size), (0, 0)))
    return jnp.roll(rows, start - origin, axis=0)


def _page_codes(page: Page, codes: Array, new: Array) -> tuple[Array, Array]:
    """The words of a page as its store has them, and the mask of the new tokens' bits."""
    shifts = jnp.arange(page.packed)[:, None] * page.encoding.bits
    slabs, height, lanes = page.codes

    def pack(x: Array) -> Array:
        parts = (x.reshape(page.fold, page.rows, page.packed, -1) << shifts).sum(axis=2)
        words = jnp.where(_fold(page) == jnp.arange(page.fold)[:, None, None], parts, 0).sum(axis=0)
        words = jnp.pad(words, ((0, height - page.rows), (0, 0)))
        return words.reshape(height, slabs, lanes).swapaxes(0, 1)

    return pack(codes), pack(jnp.where(new, _ones(page), 0))


def _page_scales(page: Page, pairs: Array, new: Array) -> tuple[Array, Array]:
    def arrange(x: Array) -> Array:
        return x.reshape(-1, page.part, pairs.shape[1]).swapaxes(1, 2).reshape(page.scales)

    return arrange(pairs), arrange(jnp.where(new, jnp.full_like(pairs, -1), 0))


def _merge(array: Array, start: Array, words: Array, mask: Array) -> Array:
    """A page's other tokens keep their bits."""
    old = lax.dynamic_slice_in_dim(array, start, len(words))
    return lax.dynamic_update_slice_in_dim(array, old & ~mask | words & mask, start, 0)


def _scatter_codes(array: Array, page: Page, starts: Array, offsets: Array, codes: Array) -> Array:
    fold, token = divmod(offsets[:, None], page.tokens // page.fold)
    row, shift = token // page.packed, token % page.packed * page.encoding.bits
    words, mask = codes << shift, jnp.where(_fold(page) == fold, _ones(page) << shift, 0)
    count, height, lanes = page.codes
    slabs, row = (starts[:, None] + jnp.arange(count)).ravel(), row.repeat(count, axis=0)
    words, mask = words.reshape(-1, lanes), mask.reshape(-1, lanes)
    if height % 8 == 0:
        return _replace_bits(array, (slabs, row[:, 0]), words, mask)
    # XLA would copy the array to scatter into single rows of such low pages.
    mask = jnp.where((jnp.arange(height) == row)[..., None], mask[:, None], 0)
    return _replace_bits(array, slabs, words[:, None], mask)


def _scatter_scales(array: Array, page: Page, starts: Array, offsets: Array, pairs: Array) -> Array:
    (tiles, height, _), parts = page.scales, page.tokens // page.part
    shape, (part, token) = (len(starts), tiles // parts, height, LANES), divmod(offsets, page.part)
    words = pairs.repeat(page.part, axis=1).reshape(shape)
    mask = jnp.where(jnp.arange(LANES) % page.part == token[:, None, None, None], -1, 0)
    places = (starts + part * shape[1])[:, None] + jnp.arange(shape[1])
    return _replace_bits(array, places, words, mask)


def _replace_bits(array: Array, places: Any, words: Array, mask: Array) -> Array:
    """Tokens share rows and even words, so each adds the change in its own bits."""
    return array.at[places].add((words & mask) - (array[places] & mask))


def _fold(page: Page) -> Array:
    """Which part of a page's tokens each lane holds."""
    return jnp.arange(page.lanes) // page.width % page.fold


def _ones(page: Page) -> np.int32:
    """A code with every bit set."""
    return np.uint32(2**page.encoding.bits - 1).view(np.int32)
