"""Chooses the cache's block size and groups, and so what a block takes in each pipeline stage."""

from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from octavo.backends.sizes import BlockLayout, Layout, Specs, all_pieces, arrange, layer_bytes
from octavo.kv_cache.groups import Groups, make_groups
from octavo.spec.cache import CacheGroup
from octavo.spec.config import ModelConfig
from octavo.spec.devices import Device
from octavo.spec.errors import OctavoError
from octavo.spec.formats import LATEST_TOKENS, Encoding, KVFormat, layer_of
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Tiles
from octavo.spec.rank import stage_layers

_SMALL_BLOCK = 32  # that the default shrinks to beside copies
_FEWEST_BLOCKS = 256  # in a longest sequence, beside which the few of its copies hardly count


class BlockShape(NamedTuple):
    size: int  # in tokens
    tiles: Tiles | None
    groups: Groups
    regions: list[Counter[int]]  # for each stage, how many have so many bytes of a block


def shape_blocks(
    options: EngineOptions,
    config: ModelConfig,
    device: Device,
    layout: Layout,
    dtype: Encoding,
    format: KVFormat,
    length: int,
    seqs: int,
) -> BlockShape:
    """For steps of `seqs` sequences of up to `length` tokens."""
    specs = {i: spec.shard(options.tensor_parallel_size) for i, spec in config.specs.items()}
    try:
        size = layout.block_size(options.block_size, length, seqs)
        if not options.block_size and any(each.fine for each in format.layers):
            size = _beside_copies(size, layout, specs, format, length, seqs)
        tiles = layout.tiles(specs, format, size, dtype, device)
    except OctavoError as error:
        if options.block_size:
            raise
        raise OctavoError(f"{options.model} does not fit: {error}") from None
    pieces = all_pieces(specs, format, size, layout)
    stages = stage_layers(config, options.pipeline_parallel_size)
    owned = [{i: pieces[i] for i in pieces if layer_of(i) in layers} for layers in stages]

    def by_stage(groups: Groups) -> list[BlockLayout]:
        return [arrange(groups, each) for each in owned]

    def block_bytes(groups: Groups) -> int:
        return max(each.block_bytes for each in by_stage(groups))

    groups = make_groups(config, layer_bytes(pieces), block_bytes)
    return BlockShape(size, tiles, groups, [Counter(each.regions) for each in by_stage(groups)])


def _beside_copies(
    size: int, layout: Layout, specs: Specs, format: KVFormat, length: int, seqs: int
) -> int:
    """The 8-bit copies hold whole blocks, so a device's large ones would cost bits."""
    own, copies = CacheGroup(None, (0,)), CacheGroup(LATEST_TOKENS, (~0,))

    def held(size: int) -> int:  # by a longest sequence, with the padding of small blocks
        parts = layer_bytes(all_pieces(specs, format, size, layout)).items()
        return sum(n * (copies if i < 0 else own).blocks(length, 1, size) for i, n in parts)

    least = max(length // _FEWEST_BLOCKS, _SMALL_BLOCK)
    with suppress(OctavoError):  # the device takes none smaller
        while size > least and held(size // 2) < held(size):
            size = layout.block_size(size // 2, length, seqs)
    return size
