"""A back end in this process."""

import importlib

from octavo import models
from octavo.checkpoint.source import Source
from octavo.console import progress
from octavo.spec.batch import Backend
from octavo.spec.model import ReadWeight, Weight
from octavo.spec.plan import Plan


def load(plan: Plan, source: Source, dummy: bool) -> Backend:
    from octavo.checkpoint.tensors import Dummy, Safetensors

    # Made first, so that a back end that cannot run says so before weights are downloaded.
    backend = importlib.import_module(f"octavo.backends.{plan.device.backend}.backend").create(plan)
    family = models.family_of(plan.config)
    table = family.weights(plan.config)
    reader: ReadWeight = Dummy() if dummy else Safetensors(source, table, family.PREFIX)
    with progress("Loading weights", sum(w.rows * (w.columns or 1) for w in table)) as advance:

        def read(weight: Weight, start: int, stop: int) -> object:
            advance((stop - start) * (weight.columns or 1))
            return reader(weight, start, stop)

        backend.load(table, read)
    loaded: Backend = backend
    return loaded
