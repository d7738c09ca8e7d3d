"""Cuts a model into ranks, and sizes the weights of each."""

from typing import NamedTuple

from octavo import models
from octavo.backends.sizes import Layout
from octavo.spec.config import ModelConfig
from octavo.spec.devices import Device
from octavo.spec.errors import OctavoError
from octavo.spec.formats import Encoding
from octavo.spec.options import MOST_RANKS, EngineOptions
from octavo.spec.rank import stage_layers, stage_table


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
    return [
        Stage(layers, layout.weights_bytes(stage_table(table, config, layers), dtype))
        for layers in stage_layers(config.layers, count)
    ]


def check_ranks(options: EngineOptions, device: Device) -> None:
    """Refuses the ways of running in parallel that a back end does not have."""
    asked = {
        "--pipeline-parallel-size": options.pipeline_parallel_size > 1,
        "--distributed-executor-backend ray": options.distributed_executor_backend == "ray",
        "--tensor-parallel-size": options.tensor_parallel_size > 1 and device.backend != "tpu",
    }
    given = " and ".join(flag for flag, wanted in asked.items() if wanted)
    if given and device.backend == "tpu":
        raise OctavoError(
            f"on a TPU one process drives the chips of one host. Leave out {given}, and share "
            "the model with --tensor-parallel-size."
        )
    if given and device.backend == "reference":
        raise OctavoError(
            f"the reference back end runs in one process. Leave out {given}, or pass --device cpu."
        )
