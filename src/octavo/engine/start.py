"""From options to an engine that is ready."""

import time

from octavo import models
from octavo.checkpoint.source import Source
from octavo.console import log
from octavo.engine.engine import Engine
from octavo.planning import host
from octavo.planning.planner import make_plan
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Plan, format_bytes
from octavo.workers import local


def prepare(options: EngineOptions) -> tuple[Source, Plan]:
    """Reads `config.json` alone. Options that cannot work are refused here."""
    source = Source(options.model, options.revision, options.download_dir)
    config = models.read_config(source.config() | (options.hf_overrides or {}), source.name)
    plan = make_plan(host.with_environment(options), config, host.probe(options))
    if ignored := options.without_effect():
        log.info("Without effect here: %s", ", ".join(ignored))
    for warning in plan.warnings:
        log.warning("%s", warning)
    return source, plan


def start_engine(options: EngineOptions, source: Source, plan: Plan) -> Engine:
    began = time.perf_counter()
    backend = local.load(plan, source, dummy=options.load_format == "dummy")
    log.info(
        "Loaded %s (%s, %s) on %s in %.1f s",
        source.name,
        plan.dtype.value,
        format_bytes(plan.weights_bytes),
        backend.description,
        time.perf_counter() - began,
    )
    cache = backend.cache_report()
    tokens = (cache.blocks - 1) * plan.block_size
    log.info(
        "KV cache: %s, %s tokens in %s (%.1f sequences of %s)",
        cache.format,
        f"{tokens:,}",
        format_bytes(cache.bytes),
        tokens / plan.max_model_len,
        f"{plan.max_model_len:,}",
    )
    return Engine(plan, backend)
