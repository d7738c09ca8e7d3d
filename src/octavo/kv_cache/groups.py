"""Sorts a model's layers into cache groups.

Any group may take any block, so a block has room for the largest. Layers with one window are
therefore dealt into several groups, of about the size of the others'.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping

from octavo.spec.cache import CacheGroup
from octavo.spec.config import ModelConfig
from octavo.spec.formats import LATEST_TOKENS

Groups = tuple[CacheGroup, ...]
Kinds = list[tuple[int | None, list[int]]]  # a window, and its layers

_MOST_GROUPS = 12
_TABLE_COST = 0.01  # what one more block table must save


def make_groups(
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
    fine = [(LATEST_TOKENS, copies)] if (copies := [i for i in layer_bytes if i < 0]) else []
    together: Kinds = [(widest, list(config.specs))]
    if len(kinds) == 1 and not fine:
        return (CacheGroup(widest, tuple(config.specs)),)
    candidates = [*_dealings(together + fine, layer_bytes)]
    candidates += _dealings([*kinds.items(), *fine], layer_bytes) if len(kinds) > 1 else ()

    def cost(groups: Groups) -> float:
        longest = sum(min(group.window or config.max_length, config.max_length) for group in groups)
        return block_bytes(groups) ** 2 * len(groups) * longest * (1 + _TABLE_COST * len(groups))

    return min(candidates, key=cost)


def _dealings(kinds: Kinds, sizes: Mapping[int, int]) -> Iterator[Groups]:
    most = _MOST_GROUPS if kinds[1:] else 1
    # Each choice of running totals is a count of groups for each kind.
    for totals in itertools.combinations(range(1, most + 1), len(kinds)):
        counts = (high - low for low, high in itertools.pairwise((0, *totals)))
        yield tuple(
            CacheGroup(window, tuple(hand))
            for (window, layers), count in zip(kinds, counts, strict=True)
            for hand in _deal(layers, count, sizes)
        )


def _deal(layers: list[int], count: int, sizes: Mapping[int, int]) -> list[list[int]]:
    """In order, each to the smallest hand, so that the hands are even in every pipeline stage."""
    hands: list[list[int]] = [[] for _ in range(min(count, len(layers)))]
    held = [0] * len(hands)
    for layer in layers:
        at = held.index(min(held))
        hands[at].append(layer)
        held[at] += sizes[layer]
    return hands
