"""The ways in which ranks can share a model."""

from octavo.spec.config import ModelConfig
from octavo.spec.devices import Device
from octavo.spec.errors import OctavoError
from octavo.spec.layers import RecurrenceSpec
from octavo.spec.options import MOST_RANKS, EngineOptions


def tensor_sizes(config: ModelConfig) -> list[int]:
    """Ranks take equal shares of the query heads. They share the KV heads out, or copy them. A
    recurrence's key heads are copied only if there is one, since a norm may span its group."""
    shared = [r.key_heads if r.key_heads > 1 else r.heads for r in _recurrences(config)]
    counts = {(spec.heads, spec.kv_heads) for spec in config.specs.values()}
    return [
        size
        for size in range(1, MOST_RANKS + 1)
        if all(heads % size == 0 and (kv % size == 0 or size % kv == 0) for heads, kv in counts)
        and all(count % size == 0 for count in shared)
    ]


def _recurrences(config: ModelConfig) -> set[RecurrenceSpec]:
    return {spec.recurrence for spec in config.graph.states.values() if spec.recurrence}


def check_sizes(options: EngineOptions, config: ModelConfig) -> None:
    ranks, stages = options.tensor_parallel_size, options.pipeline_parallel_size
    if ranks not in (sizes := tensor_sizes(config)):
        spec = next(iter(config.specs.values()))
        more = (
            f", or its {r.heads} recurrent heads (groups: {r.key_heads})"
            for r in _recurrences(config)
        )
        raise OctavoError(
            f"--tensor-parallel-size {ranks} does not divide this model's {spec.heads} query "
            f"heads and {spec.kv_heads} KV heads{''.join(more)}. "
            f"Pass one of {', '.join(map(str, sizes))}."
        )
    if stages > config.layers:
        raise OctavoError(
            f"--pipeline-parallel-size {stages} is more than this model's {config.layers} layers. "
            f"Pass {config.layers} or less."
        )
    if stages > config.most_stages:
        raise OctavoError(
            f"--pipeline-parallel-size {stages} would part layers from the cache that they share. "
            f"Pass {config.most_stages} or less."
        )


def check_ranks(options: EngineOptions, device: Device) -> None:
    """Refuses the ways of running in parallel that a back end does not have."""
    asked = {
        "--pipeline-parallel-size": options.pipeline_parallel_size > 1,
        "--distributed-executor-backend ray": options.uses_ray,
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
