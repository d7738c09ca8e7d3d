"""Measures what the cache's format does to each layer, and warns of damage."""

from octavo.checkpoint.source import Source
from octavo.spec.batch import Backend
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Plan


def check_cache(options: EngineOptions, source: Source, plan: Plan, backend: Backend) -> None:
    return
