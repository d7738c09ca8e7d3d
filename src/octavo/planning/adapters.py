"""Makes room for adapters in a model."""

from dataclasses import replace

from octavo.backends.sizes import plain_adapters_bytes
from octavo.graph.adapters import adaptable, with_adapters
from octavo.spec.config import ModelConfig
from octavo.spec.errors import OctavoError, shown, suggest
from octavo.spec.formats import Encoding
from octavo.spec.options import EngineOptions
from octavo.spec.plan import format_bytes
from octavo.spec.weights import Weight

# vLLM's names for what it fuses.
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_IN_MESSAGE = 2  # more copies of an adapter, while it is encoded or decoded


def with_room(options: EngineOptions, config: ModelConfig) -> ModelConfig:
    if not options.enable_lora:
        return config
    if _kept_on_host(options) < options.max_loras:
        raise OctavoError(
            f"--max-cpu-loras is {options.max_cpu_loras}, but a step may need {options.max_loras} "
            "adapters. Raise it to --max-loras, or leave it out."
        )
    weights = [op.weight for op in adaptable(config.graph).values()]
    names = options.lora_target_modules
    wanted = {w for name in names for w in _named(name, weights, config)} if names else {*weights}
    slots = options.max_loras
    graph = with_adapters(config.graph, slots, options.max_lora_rank, wanted.__contains__)
    return replace(config, graph=graph, adapter_slots=slots)


def host_bytes(options: EngineOptions, config: ModelConfig) -> int:
    """At worst: --max-cpu-loras in both of a server's processes, one more that is being read, and
    a step's worth on its way to each rank."""
    if not (slots := config.adapter_slots):
        return 0
    in_transit = (options.ranks > 1) * (options.ranks + 1) * (slots + _IN_MESSAGE)
    count = 2 * _kept_on_host(options) + 1 + in_transit
    return count * plain_adapters_bytes(config.graph, Encoding.FLOAT32) // slots


def describe(options: EngineOptions, config: ModelConfig) -> str:
    return (
        f"{config.adapter_slots} in a step, of rank {options.max_lora_rank} at most; the host "
        f"keeps {_kept_on_host(options)} in up to {format_bytes(host_bytes(options, config))}"
    )


def _kept_on_host(options: EngineOptions) -> int:
    return options.max_cpu_loras or options.max_loras


def _named(name: str, weights: list[Weight], config: ModelConfig) -> list[Weight]:
    """Those with a module whose name ends so. Modules that are fused have one site."""
    names = name, *_FUSED.get(name, ())
    endings = tuple("." + config.naming.source(f"{each}.weight") for each in names)
    found = [w for w in weights if any(f".{part.source}".endswith(endings) for part in w.parts)]
    if not found:
        known = dict.fromkeys(part.source.split(".")[-2] for w in weights for part in w.parts)
        raise OctavoError(
            f"--lora-target-modules has {shown(name)}, which is no module of this model that "
            f"takes adapters; {suggest(name, known)}"
        )
    return found
