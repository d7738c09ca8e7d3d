"""Reads the model that drafts, if there is one."""

from octavo.checkpoint.source import Source
from octavo.spec.config import ModelConfig
from octavo.spec.options import EngineOptions


def with_drafter(
    options: EngineOptions, source: Source, config: ModelConfig, fresh: bool
) -> ModelConfig:
    return config
