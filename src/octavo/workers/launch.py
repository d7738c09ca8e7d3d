"""Starts a plan's ranks."""

from octavo.checkpoint.source import Source
from octavo.spec.batch import Backend
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Plan
from octavo.workers import local


def launch(options: EngineOptions, plan: Plan, source: Source) -> Backend:
    """A back end with its weights, and no cache yet."""
    return local.load(plan, source, dummy=options.load_format == "dummy")
