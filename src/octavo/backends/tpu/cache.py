"""The paged cache: a store for each kind of page. Keys and values have pages of their own."""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from octavo.backends import sizes
from octavo.backends.arrays import padded_statistics
from octavo.backends.sizes import round_up
from octavo.backends.tpu import layout
from octavo.backends.tpu.centres import Centring, rope_of
from octavo.backends.tpu.pages import Page, pages_of
from octavo.backends.tpu.transfers import Extent
from octavo.backends.tpu.walks import Segments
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
    """Where a layer's keys and values are. Pages, place and scales have an item for each."""

    stores: dict[str, Store]  # by the pages' name
    pages: tuple[Page, ...]
    place: Place
    static: Array  # for each KV head, what its values are divided by
    fine: tuple[tuple[Page, ...], Place] | None = None  # of any 8-bit copy
    centring: Centring | None = None

    @property
    def parts(self) -> list["LayerCache"]:
        """Itself, and any copy."""
        if self.fine is None:
            return [self]
        return [self, self._replace(pages=self.fine[0], place=self.fine[1], fine=None)]


class Constants(NamedTuple):
    """What start-up learns after the steps are compiled. Each is [layer, 2, head, ...], rank after
    rank, with room for the layer with the most heads and the widest."""

    scales: Any  # static ones, of keys and of values
    statistics: Any  # the keys' means and balances


class Directory:
    """Finds a layer's share of a step's arrays. `layer` may be traced, and `like` is one whose
    cache has the same form."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._pages = plan, pages(plan)
        self._groups, self._places = jax.tree.map(jnp.asarray, places(plan))

    def of_layer(
        self, like: int, layer: Array | int, stores: dict[str, Store], constants: Constants
    ) -> LayerCache:
        keys, _ = sides = self._pages[like]
        scales, statistics = (each[layer, :, : keys.heads] for each in constants)
        found = LayerCache(stores, sides, _at(self._places, layer), scales)
        if fine := self._pages.get(~like):
            found = found._replace(fine=(fine, _at(self._places, ~layer)))
        if rope := rope_of(self._plan, like):
            found = found._replace(centring=Centring(rope, *statistics[..., : keys.head_size]))
        return found

    def tables(
        self, like: int, layer: Array | int, writes: Any, segments: Segments
    ) -> tuple[tuple[Any, ...], Segments]:
        """From those of all groups: the writes to each part of its cache, and its segments."""
        group = self._groups[layer] if self._plan.groups[1:] else 0
        own = _at(writes, group)
        if ~like not in self._pages:
            return (own,), Segments(segments.bounds, segments.starts, segments.table[group])
        fine = self._groups[~layer]
        table = segments.fine_table[fine - len(segments.table)]
        segments = segments._replace(table=segments.table[group], fine_table=table)
        return (own, _at(writes, fine)), segments


def _at(arrays: Any, index: Array | int) -> Any:
    return jax.tree.map(lambda x: x[index], arrays)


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
    """The cache group and the place of each of `KVFormat.parts`, along a first axis."""
    arranged, block = sizes.arrange_plan(plan, specs_of(plan), layout), _block(plan)
    groups = np.zeros(2 * plan.config.layers, np.int32)  # the copies count from the end
    found = np.zeros((2, 2, len(groups), 2), np.int32)
    for layer, sides in pages(plan).items():
        groups[layer], offsets = arranged.group_of[layer], iter(arranged.offsets[layer])
        for side, page in enumerate(sides):
            for array, (count, *unit) in enumerate(block[page.name]):
                found[array, :, layer, side] = next(offsets) // (4 * math.prod(unit)), count
    return groups, Place(*found[0], *found[1])


def constants(plan: Plan) -> Constants:
    specs, ranks = specs_of(plan), plan.tensor_parallel
    most = max(spec.kv_heads for spec in specs.values())
    scales = np.ones((plan.config.layers, 2, ranks * most), np.float32)
    statistics = np.ones((*scales.shape, max(spec.sizes[0] for spec in specs.values())), np.float32)
    statistics[:, 0] = 0
    for (layer, spec), rank in itertools.product(specs.items(), range(ranks)):
        heads = slice(rank * most, rank * most + spec.kv_heads)
        scales[layer, :, heads] = plan.scales(layer, rank)
        own = plan.statistics(layer, rank)
        statistics[layer, :, heads] = padded_statistics(own, spec.kv_heads, statistics.shape[-1])
    return Constants(scales, statistics)


def extents(plan: Plan) -> dict[str, Store]:
    """Of a block, in each array that `shapes` has."""
    return {
        name: Store(Extent(slabs[0]), Extent(tiles[0]) if tiles[0] else None)
        for name, (slabs, tiles) in _block(plan).items()
    }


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
