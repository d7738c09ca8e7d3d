"""The paged cache: a store for each encoding. Keys and values have pages of their own."""

import itertools
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from octavo.backends import sizes
from octavo.backends.sizes import round_up
from octavo.backends.tpu import layout
from octavo.backends.tpu.pages import Page, pages_of
from octavo.spec.batch import CacheReport
from octavo.spec.layers import LayerSpec
from octavo.spec.plan import Plan


class Store(NamedTuple):
    """Slabs and tiles, block after block, as `Page` describes them. Ranks share the last axis."""

    codes: Any
    scales: Any  # None if the encoding has none


class Place(NamedTuple):
    """Where a layer's pages lie in the blocks. Each has an item for keys, and one for values."""

    slab: Any
    slabs: Any  # in a block
    tile: Any
    tiles: Any

    def starts(self, side: int, block: Any) -> Store:
        return Store(
            block * self.slabs[side] + self.slab[side], block * self.tiles[side] + self.tile[side]
        )


class LayerCache(NamedTuple):
    """Where a layer's keys and values are. All but `stores` have an item for each of the two."""

    stores: dict[str, Store]  # by the pages' name
    pages: tuple[Page, ...]
    place: Place
    static: Array  # for each KV head, what its values are divided by


def specs_of(plan: Plan) -> dict[int, LayerSpec]:
    """As one rank has them."""
    return {layer: spec.shard(plan.tensor_parallel) for layer, spec in plan.config.specs.items()}


def pages(plan: Plan) -> dict[int, tuple[Page, ...]]:
    return pages_of(specs_of(plan), plan.kv_format, plan.block_size)


def shapes(plan: Plan) -> dict[str, Store]:
    """Of one rank's stores."""

    def store(slabs: tuple[int, ...], tiles: tuple[int, ...]) -> Store:
        codes = jax.ShapeDtypeStruct((slabs[0] * (plan.blocks + 1), *slabs[1:]), np.int32)
        count = round_up(tiles[0] * (plan.blocks + 1), 8)  # or XLA copies them to scatter into them
        return Store(codes, jax.ShapeDtypeStruct((count, *tiles[1:]), np.int32) if count else None)

    return {name: store(*block) for name, block in _block(plan).items()}


def places(plan: Plan) -> tuple[np.ndarray, Place]:
    """Each layer's cache group and place, along a first axis."""
    arranged, block = sizes.arrange_plan(plan, specs_of(plan), layout), _block(plan)
    groups = np.zeros(plan.config.layers, np.int32)
    found = np.zeros((2, 2, len(groups), 2), np.int32)
    for layer, sides in pages(plan).items():
        groups[layer], offsets = arranged.group_of[layer], iter(arranged.offsets[layer])
        for side, page in enumerate(sides):
            for array, (count, *unit) in enumerate(block[page.name]):
                found[array, :, layer, side] = next(offsets) // (4 * math.prod(unit)), count
    return groups, Place(*found[0], *found[1])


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
    for name, (slabs, tiles) in _block(plan).items():
        codes, scales = stores[name]
        blocks.append(len(codes) // slabs[0])
        size += codes.nbytes
        if scales is not None:
            size += scales.nbytes // len(scales) * blocks[-1] * tiles[0]
    return CacheReport(plan.kv_format, min(blocks), size // plan.ranks)


def _block(plan: Plan) -> dict[str, Store]:
    """The shapes of one block's share of each store."""
    size = sizes.arrange_plan(plan, specs_of(plan), layout).sizes

    def share(page: Page, array: int) -> tuple[int, ...]:
        _, *unit = (page.codes, page.scales)[array]
        return size[page.name, array] // (4 * math.prod(unit)), *unit

    every = itertools.chain(*pages(plan).values())
    return {page.name: Store(share(page, 0), share(page, 1)) for page in every}
