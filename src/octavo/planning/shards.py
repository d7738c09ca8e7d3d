"""Cuts a model into ranks, and sizes the weights of each."""

import re
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from octavo import models
from octavo.backends.sizes import Layout
from octavo.spec.config import ModelConfig, Quantization
from octavo.spec.errors import OctavoError
from octavo.spec.formats import Encoding
from octavo.spec.model import Weight
from octavo.spec.options import MOST_RANKS


class Stage(NamedTuple):
    """What each rank of a pipeline stage holds."""

    layers: int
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
    table = models.family_of(config).weights(config)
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
        Stage(depth, _weights_bytes(config, weights, layout, dtype))
        for depth, weights in zip(depths, held, strict=True)
    ]


def _outside(weight: Weight) -> bool:
    return weight.layer is None


def _weights_bytes(
    config: ModelConfig, table: list[Weight], layout: Layout, dtype: Encoding
) -> int:
    scheme = config.quantization
    if scheme is None:
        return layout.weights_bytes(table, dtype)
    prefix, plain, packed = models.family_of(config).PREFIX, [], 0
    for weight in table:
        eligible = weight.layer is not None or (scheme.head and weight.name == "head")
        for part in weight.parts:
            module = prefix + part.source.removesuffix(".weight")
            if eligible and weight.columns and not any(re.match(p, module) for p in scheme.skipped):
                packed += _packed_bytes(scheme, part.rows, weight.columns)
            else:
                plain.append(replace(weight, parts=(part,)))
    return packed + layout.weights_bytes(plain, dtype)


def _packed_bytes(scheme: Quantization, rows: int, columns: int) -> int:
    scales = -(-rows // (scheme.group_rows or rows)) * -(-columns // (scheme.group or columns))
    bits = rows * columns * scheme.bits + 32 * columns * scheme.reordered
    bits += scales * (scheme.scale_bits + scheme.bits * scheme.zero_points)
    return -(-bits // 8)
