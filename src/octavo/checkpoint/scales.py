"""Reads a checkpoint's static scales for an FP8 cache."""

from octavo.checkpoint.source import Source
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Plan


def with_scales(options: EngineOptions, plan: Plan, source: Source) -> Plan:
    return plan
