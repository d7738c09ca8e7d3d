"""The paged cache: a store for each shape of page. Keys and values have pages of their own."""

import itertools
import math
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from octavo.backends import sizes
from octavo.backends.sizes import round_up
from octavo.backends.tpu import layout
from octavo.backends.tpu.encoding import encode
from octavo.backends.tpu.layout import LANES, Page
from octavo.spec.batch import CacheReport
from octavo.spec.ops import LayerSpec
from octavo.spec.plan import Plan


class Store(NamedTuple):
    """Arrays of pages, as `layout.Page` describes them. Ranks share the last axis."""

    codes: Any
    scales: Any  # None if the encoding has none


class LayerCache(NamedTuple):
    """Where a layer's keys and values are. All but `stores` have an item for each of the two."""

    stores: dict[str, Store]  # by the pages' name
    pages: tuple[Page, ...]
    first_pages: Array
    static: Array  # for each KV head, what its values are divided by


def specs_of(plan: Plan) -> dict[int, LayerSpec]:
    """As one rank has them."""
    return {layer: spec.shard(plan.tensor_parallel) for layer, spec in plan.config.specs.items()}


def shapes(plan: Plan) -> dict[str, Store]:
    """Of one rank's stores."""
    stores = {}
    for page, per_block in _pages(plan).items():
        count = per_block * (plan.blocks + 1)
        codes = jax.ShapeDtypeStruct((count, *page.codes), np.int32)
        tiles = round_up(count * page.scales[0], 8)  # or XLA copies them to scatter into them
        scales = jax.ShapeDtypeStruct((tiles, *page.scales[1:]), np.int32)
        stores[page.name] = Store(codes, scales if page.encoding.scaled else None)
    return stores


def places(plan: Plan) -> tuple[np.ndarray, np.ndarray]:
    """Each layer's cache group, and [layer, side]: where its pages start in their store."""
    specs, layers = specs_of(plan), plan.config.layers
    arranged = sizes.arrange_plan(plan, specs, layout)
    groups, firsts = np.zeros(layers, np.int32), np.zeros((layers, 2), np.int32)
    for layer, spec in specs.items():
        pages = layout.pages(spec, plan.kv_format.layers[layer], plan.block_size)
        groups[layer] = arranged.group_of[layer]
        firsts[layer] = np.floor_divide(arranged.offsets[layer], [page.bytes for page in pages])
    return groups, firsts * (plan.blocks + 1)


def static_scales(plan: Plan) -> np.ndarray:
    """[layer, side, head], rank after rank. Each has room for the layer with the most heads."""
    specs, ranks = specs_of(plan), plan.tensor_parallel
    most = max(spec.kv_heads for spec in specs.values())
    scales = np.ones((plan.config.layers, 2, ranks, most), np.float32)
    for (layer, spec), rank in itertools.product(specs.items(), range(ranks)):
        scales[layer, :, rank, : spec.kv_heads] = plan.scales(layer, rank)
    return scales.reshape(len(scales), 2, -1)


def report(plan: Plan, stores: dict[str, Store]) -> CacheReport:
    """For one rank. The few rows that round an array of scales up are left out."""
    blocks, size = [], 0
    for page, per_block in _pages(plan).items():
        codes, scales = stores[page.name]
        blocks.append(len(codes) // per_block)
        size += codes.nbytes
        if scales is not None:
            size += scales.nbytes // len(scales) * len(codes) * page.scales[0]
    return CacheReport(plan.kv_format, min(blocks), size // plan.ranks)


def _pages(plan: Plan) -> dict[Page, int]:
    """How many of each shape a block has."""
    kinds = cast(dict[Page, int], sizes.arrange_plan(plan, specs_of(plan), layout).sizes)
    return {page: size // page.bytes for page, size in kinds.items()}


def write(cache: LayerCache, blocks: Array, offsets: Array, k: Array, v: Array) -> LayerCache:
    """Stores float32 keys and values, each [token, head, channel]. Conversion saturates."""
    stores = dict(cache.stores)
    for page in dict.fromkeys(cache.pages):
        sides = [side for side, each in enumerate(cache.pages) if each == page]
        x = jnp.concatenate([(k, v)[side] / cache.static[side, :, None] for side in sides])
        pages = jnp.concatenate([cache.first_pages[side] + blocks for side in sides])
        stores[page.name] = _write(stores[page.name], page, pages, jnp.tile(offsets, len(sides)), x)
    return cache._replace(stores=stores)


def _write(store: Store, page: Page, pages: Array, offsets: Array, x: Array) -> Store:
    codes, scales = encode(page.encoding, x)
    return Store(
        _write_codes(store.codes, page, pages, offsets, codes),
        None if scales is None else _write_scales(store.scales, page, pages, offsets, scales),
    )


def _write_codes(array: Array, page: Page, pages: Array, offsets: Array, codes: Array) -> Array:
    (height, lanes), bits = page.codes, page.encoding.bits
    half, token = divmod(offsets[:, None], page.tokens // page.fold)
    row, shift = token // page.packed, token % page.packed * bits
    codes = jnp.pad(codes, ((0, 0), (0, 0), (0, page.width - page.head_size)))
    words = jnp.tile(codes, page.fold).reshape(-1, lanes) << shift
    own = jnp.arange(lanes) // page.width % page.fold == half
    mask = jnp.where(own, np.uint32(2**bits - 1).view(np.int32) << shift, 0)
    if height % 8 == 0:
        return _replace_bits(array, (pages, row[:, 0]), words, mask)
    # XLA would copy the array to scatter into single rows of such low pages.
    mask = jnp.where((jnp.arange(height) == row)[..., None], mask[:, None], 0)
    return _replace_bits(array, pages, words[:, None], mask)


def _write_scales(array: Array, page: Page, pages: Array, offsets: Array, scales: Array) -> Array:
    (tiles, height, _), parts = page.scales, page.tokens // page.part
    shape, (part, token) = (len(pages), tiles // parts, height, LANES), divmod(offsets, page.part)
    scales = scales.reshape(len(pages), -1)
    room = 2 * math.prod(shape[1:]) // page.part
    scales = jnp.pad(scales, ((0, 0), (0, room - scales.shape[1])))
    words = (scales[:, ::2] | scales[:, 1::2] << 16).repeat(page.part, axis=1).reshape(shape)
    mask = jnp.where(jnp.arange(LANES) % page.part == token[:, None, None, None], -1, 0)
    places = ((pages * parts + part) * shape[1])[:, None] + jnp.arange(shape[1])
    return _replace_bits(array, places, words, mask)


def _replace_bits(array: Array, places: Any, words: Array, mask: Array) -> Array:
    """Tokens share rows and even words, so each adds the change in its own bits."""
    return array.at[places].add((words & mask) - (array[places] & mask))
