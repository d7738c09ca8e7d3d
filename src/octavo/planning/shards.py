"""Cuts a model into ranks, and sizes the weights of each."""

from itertools import accumulate, takewhile
from typing import NamedTuple

from octavo import models
from octavo.backends.sizes import Layout
from octavo.spec.config import ModelConfig
from octavo.spec.errors import OctavoError
from octavo.spec.formats import Encoding
from octavo.spec.model import Weight
from octavo.spec.options import MOST_RANKS


class Stage(NamedTuple):
    """What each rank of a pipeline stage holds."""

    layers: range
    weights_bytes: int


def tensor_sizes(config: ModelConfig) -> list[int]:
    """Ranks take equal shares of the query heads. They share the KV heads out, or copy them."""
    return [
        size
        for size in range(1, min(config.heads, MOST_RANKS) + 1)
        if config.heads % size == 0 and (config.kv_heads % size == 0 or size % config.kv_heads == 0)
    ]


def shard(config: ModelConfig, ranks: int) -> ModelConfig:
    if ranks not in (sizes := tensor_sizes(config)):
        raise OctavoError(
            f"--tensor-parallel-size {ranks} does not divide this model's {config.heads} query "
            f"heads and {config.kv_heads} KV heads. Pass one of {', '.join(map(str, sizes))}."
        )
    return config.shard(ranks)


def stages(config: ModelConfig, count: int, layout: Layout, dtype: Encoding) -> list[Stage]:
    if count > config.layers:
        raise OctavoError(
            f"--pipeline-parallel-size {count} is more than this model's {config.layers} layers. "
            f"Pass {config.layers} or less."
        )
    table = models.weight_table(config)
    # Spare layers go to the stages before the last, which has the head.
    least, spare = divmod(config.layers, count)
    depths = [least + (count - 1 - spare <= stage < count - 1) for stage in range(count)]
    stage_of = [stage for stage, depth in enumerate(depths) for _ in range(depth)]
    held = [[] if stage else list(takewhile(_outside, table)) for stage in range(count)]
    for weight in table[len(held[0]) :]:
        held[-1 if weight.layer is None else stage_of[weight.layer]].append(weight)
    if config.tied and count > 1:
        held[-1].append(table[0])
    return [
        Stage(range(stop - depth, stop), layout.weights_bytes(weights, dtype))
        for depth, stop, weights in zip(depths, accumulate(depths), held, strict=True)
    ]


def _outside(weight: Weight) -> bool:
    return weight.layer is None
