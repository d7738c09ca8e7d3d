"""The paged cache: a store for each shape of page. Keys and values have pages of their own."""

import itertools
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax import Array

from octavo.backends import sizes
from octavo.backends.sizes import round_up
from octavo.backends.tpu import layout
from octavo.backends.tpu.layout import Page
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
