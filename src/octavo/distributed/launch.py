"""Starts a plan's ranks."""

import sys

from octavo.checkpoint.source import Source
from octavo.console import progress
from octavo.distributed import local
from octavo.spec.batch import Backend
from octavo.spec.errors import OctavoError
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Plan
from octavo.spec.rank import Rank


def launch(options: EngineOptions, plan: Plan, source: Source) -> Backend:
    """A back end with its weights, and no cache yet. Its processes end when it is freed."""
    # On a TPU, one process drives all the chips.
    if (plan.ranks == 1 and not options.uses_ray) or plan.device.backend == "tpu":
        return local.load(plan, Rank.whole(plan), source, options.dummy_weights, progress)
    if sys.platform != "linux":
        raise OctavoError("ranks run on Linux only. Leave out -tp, -pp and the executor back end.")
    from octavo.distributed.ranks import Ranks

    return Ranks(options, plan, source)
