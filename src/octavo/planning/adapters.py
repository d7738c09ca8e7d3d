"""Makes room for adapters in a model."""

from dataclasses import replace

from octavo.graph.adapters import with_adapters
from octavo.spec.config import ModelConfig
from octavo.spec.options import EngineOptions


def with_room(options: EngineOptions, config: ModelConfig) -> ModelConfig:
    if not options.enable_lora:
        return config
    graph = with_adapters(config.graph, options.max_loras, options.max_lora_rank, lambda _: True)
    return replace(config, graph=graph, adapter_slots=options.max_loras)
