"""Sorts a model's layers into cache groups.

Any group may take any block, so a block has room for the largest. Layers with one window are
therefore split into several groups, of about the size of the others'.
"""

import itertools
from collections.abc import Callable, Mapping

from octavo.spec.cache import CacheGroup
from octavo.spec.config import ModelConfig
from octavo.spec.formats import LATEST_TOKENS

Groups = tuple[CacheGroup, ...]

_MOST_GROUPS = 12
_TABLE_COST = 0.01  # what one more block table must save
_COPY_GROUPS = 3  # at most, for each of the others: a copy is nearly twice its layer


def make_groups(
    config: ModelConfig, layer_bytes: Mapping[int, int], block_bytes: Callable[[Groups], int]
) -> Groups:
    """The 8-bit copies go into the fewest further groups for which a block need not grow, so that
    only a sequence's first and latest tokens pay for them."""
    if not (copies := [i for i in layer_bytes if i < 0]):
        return _of_layers(config, layer_bytes, block_bytes)
    # A block has room for any one copy, so groups that are smaller than that save nothing.
    floor = block_bytes(tuple(CacheGroup(LATEST_TOKENS, (each,)) for each in copies))
    groups = _of_layers(config, layer_bytes, lambda each: max(block_bytes(each), floor))
    least, candidates = max(block_bytes(groups), floor), []
    counts = range(1, min(_COPY_GROUPS * len(groups), len(copies)) + 1)
    largest_first = sorted(copies, key=lambda each: -layer_bytes[each])  # which packs more tightly
    for count, order in itertools.product(counts, (copies, largest_first)):
        bins = (sorted(each, reverse=True) for each in _balanced(order, count, layer_bytes))
        candidates.append((*groups, *(CacheGroup(LATEST_TOKENS, tuple(each)) for each in bins)))
        if block_bytes(candidates[-1]) == least:
            return candidates[-1]
    return min(candidates, key=block_bytes)


def _of_layers(
    config: ModelConfig, layer_bytes: Mapping[int, int], block_bytes: Callable[[Groups], int]
) -> Groups:
    """The groups that take least for short sequences and for the longest, by the product."""
    if config.encoder:
        return (CacheGroup(None, tuple(config.specs), scratch=True),)
    kinds: dict[int | None, list[int]] = {}
    for layer, spec in config.specs.items():
        window = spec.window if (spec.window or 0) < config.max_length else None
        kinds.setdefault(window, []).append(layer)
    widest = None if None in kinds else max(filter(None, kinds))
    candidates: list[Groups] = [(CacheGroup(widest, tuple(config.specs)),)]
    # Each choice of running totals is a count of groups for each kind.
    for totals in (
        itertools.combinations(range(1, _MOST_GROUPS + 1), len(kinds)) if len(kinds) > 1 else ()
    ):
        counts = (high - low for low, high in itertools.pairwise((0, *totals)))
        split = (
            CacheGroup(window, tuple(layers))
            for window, count in zip(kinds, counts, strict=True)
            for layers in _balanced(kinds[window], count, layer_bytes)
        )
        candidates.append(tuple(split))

    if len(candidates) == 1:
        return candidates[0]

    def cost(groups: Groups) -> float:
        longest = sum(min(group.window or config.max_length, config.max_length) for group in groups)
        return block_bytes(groups) ** 2 * len(groups) * longest * (1 + _TABLE_COST * len(groups))

    return min(candidates, key=cost)


def _balanced(layers: list[int], count: int, sizes: Mapping[int, int]) -> list[list[int]]:
    """In order, each into the emptiest bin, so that the bins are even in every pipeline stage."""
    bins: list[list[int]] = [[] for _ in range(min(count, len(layers)))]
    held = [0] * len(bins)
    for layer in layers:
        at = held.index(min(held))
        bins[at].append(layer)
        held[at] += sizes[layer]
    return bins
