"""From a plan to an engine that is ready."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from octavo.accuracy.probe import Probe
from octavo.checkpoint.identity import check_profile
from octavo.checkpoint.scales import with_scales
from octavo.checkpoint.source import Source
from octavo.console import log, progress
from octavo.distributed import local
from octavo.distributed.launch import launch
from octavo.engine.engine import Engine
from octavo.engine.warmup import warm_up
from octavo.planning import report, tiers
from octavo.planning.planner import settle
from octavo.planning.speculation import draft_source
from octavo.spec.batch import Backend, Remote
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Plan, format_bytes
from octavo.spec.rank import Rank
from octavo.speculation.head import MtpHead
from octavo.speculation.model import DraftModel

if TYPE_CHECKING:
    from octavo.kv_cache.disk import Disk


def start_engine(options: EngineOptions, source: Source, plan: Plan) -> Engine:
    began = time.perf_counter()
    make_engine, open_disk = _engine_kind(options, source, plan), _disk_opener(options, source)
    backend = launch(options, plan, source)
    with ExitStack() as on_failure:
        if isinstance(backend, Remote):
            on_failure.callback(backend.close)
        plan = _finish(options, source, plan, backend, began)
        if disk := open_disk(plan, backend):
            on_failure.callback(disk.close)
        if summary := tiers.summarize(options, plan):
            found = f". The folder has {disk.entries:,} blocks for this setup" if disk else ""
            log.info("Tiers: %s%s", tiers.describe(summary), found)
        engine = make_engine(plan, backend, disk=disk)
        if isinstance(backend, Remote):
            backend.ready()
        on_failure.pop_all()
    return engine


def _disk_opener(
    options: EngineOptions, source: Source
) -> Callable[[Plan, Backend], "Disk | None"]:
    if not options.kv_cache_dir:
        return lambda *_: None
    from octavo.engine.persistence import Persistence  # which imports SQLite

    return Persistence(options.kv_cache_dir, options, source).open


def _engine_kind(options: EngineOptions, source: Source, plan: Plan) -> Callable[..., Engine]:
    """A pooler's head is read first, so that a fault in it costs no wait for the weights."""
    if not (pooler := plan.config.pooler):
        return lambda settled, backend, disk: Engine(
            settled, backend, _start_drafter(options, source, settled, backend), disk
        )
    from octavo.engine.pooler import Head  # these import NumPy
    from octavo.engine.pooling import PoolingEngine

    head = Head(source, plan.config, pooler, options.dummy_weights)
    return partial(PoolingEngine, head=head)


def _start_drafter(
    options: EngineOptions, source: Source, target: Plan, target_backend: Backend
) -> DraftModel | None:
    """Once the target has its memory."""
    if not (plan := target.draft):
        return None
    own = draft_source(options, source)
    backend = local.load(plan, Rank.whole(plan), own, options.dummy_weights, progress)
    backend.measure()
    plan = Probe(options, source).allocate(plan, backend, (target, target_backend))
    if not plan.interpret:
        warm_up(plan, backend)
    kind, name = (MtpHead, "the MTP head") if plan.encodes else (DraftModel, own.name)
    log.info("Drafts come from %s, in %s", name, format_bytes(plan.peak_bytes))
    return kind(plan, backend, target)


def _finish(
    options: EngineOptions, source: Source, plan: Plan, backend: Backend, began: float
) -> Plan:
    check_profile(options, plan, source)
    each = " a rank" * (plan.ranks > 1)
    plan = settle(options, with_scales(options, plan, source), backend.measure())
    probe = Probe(options, source)
    plan = probe.allocate(plan, backend)
    log.info(
        "Loaded %s (%s, %s) on %s in %.1f s",
        source.name,
        plan.dtype.value,
        format_bytes(plan.weights_bytes) + each,
        backend.description,
        time.perf_counter() - began,
    )
    if pooler := plan.config.pooler:
        log.info("Pooling: %s", report.describe_pooler(pooler))
    if plan.config.encoder:
        log.info(
            "An encoder has no KV cache. Texts have up to %s tokens", f"{plan.max_model_len:,}"
        )
    else:
        _log_cache(plan, backend, each)
    if not plan.interpret:
        warm_up(plan, backend)
        probe.check(plan, backend)
        memory = report.describe_memory(plan.device)
        log.info("Warmed up. Memory: %s; planned peak %s", memory, report.describe_peak(plan))
    return plan


def _log_cache(plan: Plan, backend: Backend, each: str) -> None:
    cache = backend.cache_report()
    tokens = replace(plan, blocks=cache.blocks - 1).cache_tokens
    log.info(
        "KV cache: %s, %s tokens in %s (%.1f sequences of %s)",
        cache.format,
        f"{tokens:,}",
        format_bytes(cache.bytes) + each,
        tokens / plan.max_model_len,
        f"{plan.max_model_len:,}",
    )
    if plan.states:
        log.info(
            "Recurrent states take %s slots of that, for snapshots and up to %s sequences",
            f"{plan.states.slots:,}",
            f"{plan.most_running:,}",
        )
