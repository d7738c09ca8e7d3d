"""Starts the model that drafts, once the target has its memory."""

from octavo.accuracy.probe import Probe
from octavo.checkpoint.source import Source
from octavo.console import log, progress
from octavo.distributed import local
from octavo.engine.warmup import warm_up
from octavo.planning.speculation import draft_source
from octavo.spec.batch import Backend
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Plan, format_bytes
from octavo.spec.rank import Rank
from octavo.speculation.head import MtpHead
from octavo.speculation.model import DraftModel


def start_drafter(
    options: EngineOptions, source: Source, target: Plan, target_backend: Backend
) -> DraftModel | None:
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
