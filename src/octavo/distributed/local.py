"""A back end in this process."""

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager

from octavo.checkpoint.source import Source
from octavo.graph.sharding import lower
from octavo.spec.batch import Backend
from octavo.spec.plan import Plan
from octavo.spec.rank import Rank
from octavo.spec.weights import Weight

Progress = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]


def load(plan: Plan, rank: Rank, source: Source, dummy: bool, progress: Progress) -> Backend:
    from octavo.backends.shards import ShardReader
    from octavo.checkpoint.tensors import open_weights

    # Made first, so that a back end that cannot run says so before weights are downloaded.
    module = importlib.import_module(f"octavo.backends.{plan.device.backend}.backend")
    backend = module.create(plan, rank)
    # A process without peers reads whole weights, also if its back end drives several chips.
    width = plan.tensor_parallel if rank.communicator else 1
    table = lower(plan.config, width, rank.layers).weights
    reader = open_weights(source, plan.config, dummy)
    if width > 1:
        reader = ShardReader(reader, plan.config, width, rank.tensor)
    values = sum(each.depth * each.rows * (each.columns or 1) for each in table)
    with progress("Loading weights", values) as advance:

        def read(weight: Weight, start: int, stop: int) -> object:
            advance((stop - start) * (weight.columns or 1))
            return reader(weight, start, stop)

        backend.load(table, read)
    loaded: Backend = backend
    return loaded
