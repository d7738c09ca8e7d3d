"""A back end in this process."""

import importlib

from octavo import models
from octavo.checkpoint.source import Source
from octavo.console import progress
from octavo.spec.batch import Backend
from octavo.spec.model import Weight
from octavo.spec.plan import Plan
from octavo.spec.rank import Rank


def load(plan: Plan, source: Source, dummy: bool) -> Backend:
    from octavo.checkpoint.tensors import open_weights

    # Made first, so that a back end that cannot run says so before weights are downloaded.
    module = importlib.import_module(f"octavo.backends.{plan.device.backend}.backend")
    backend = module.create(plan, Rank.whole(plan))
    table, reader = models.weight_table(plan.config), open_weights(source, plan.config, dummy)
    with progress("Loading weights", sum(w.rows * (w.columns or 1) for w in table)) as advance:

        def read(weight: Weight, start: int, stop: int) -> object:
            advance((stop - start) * (weight.columns or 1))
            return reader(weight, start, stop)

        backend.load(table, read)
    loaded: Backend = backend
    return loaded
