"""Starts the model that drafts, once the target has its memory."""

from octavo.checkpoint.source import Source
from octavo.console import log, progress
from octavo.distributed import local
from octavo.engine.warmup import warm_up
from octavo.planning.speculation import draft_source
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Plan, format_bytes
from octavo.spec.rank import Rank
from octavo.speculation.head import MtpHead
from octavo.speculation.model import DraftModel


def start_drafter(options: EngineOptions, source: Source, target: Plan) -> DraftModel | None:
    if not (plan := target.draft):
        return None
    source, dummy = draft_source(options, source), options.load_format == "dummy"
    backend = local.load(plan, Rank.whole(plan), source, dummy, progress)
    backend.measure()
    backend.allocate(plan)
    if not plan.interpret:
        warm_up(plan, backend)
    kind, name = (MtpHead, "the MTP head") if plan.encodes else (DraftModel, source.name)
    log.info("Drafts come from %s, in %s", name, format_bytes(plan.peak_bytes))
    return kind(plan, backend, target)
