"""Runs each kind of step once, so that what cannot work fails before the engine is ready.

It speaks to the back end alone, and so leaves no trace in a scheduler or its counts.
"""

from octavo.spec.batch import (
    NULL_BLOCK,
    Backend,
    Batch,
    LogitsRequest,
    Penalties,
    SamplingMetadata,
    Segment,
)
from octavo.spec.plan import Plan

_LONGEST_PREFIX = 32


def warm_up(plan: Plan, backend: Backend) -> None:
    """A scored prefill, a sampled decode, and a second sequence that hits the first's prefix."""
    if plan.config.encoder:
        _warm_up_encoder(plan, backend)
        return
    length, budget = plan.max_model_len, plan.max_num_batched_tokens
    prefix = min(plan.block_size, _LONGEST_PREFIX, length - 1)

    tables = plan.sole_block_tables(min(prefix + 2, length))
    spare = NULL_BLOCK + 1 + max(map(max, tables))
    # The second shares its first block. A pool too small for more is used again.
    forked = [
        [first, *(spare + at if spare + at <= plan.blocks else each for each in rest)]
        for at, (first, *rest) in enumerate(tables)
    ]

    def run(start: int, count: int, own: list[list[int]], target: int | SamplingMetadata) -> None:
        used = -(-(start + count) // plan.block_size)
        segment = Segment(start, count, [table[:used] for table in own])
        if plan.config.pooler:
            backend.encode(Batch([0] * count, [segment], hidden_rows=[count - 1]))()
        else:
            wanted = LogitsRequest(count - 1, target, logprobs=1)
            backend.submit(Batch([0] * count, [segment], [wanted]))()

    for start in range(0, prefix, budget):
        run(start, min(budget, prefix - start), tables, target=0)
    penalties = Penalties(1.1, 0.1, 0.1, [0] * (prefix + 1), prefix)
    sampled = SamplingMetadata(penalties=penalties, temperature=1.0, top_p=0.9, uniform=0.5)
    run(prefix, 1, tables, sampled)
    run(prefix, min(2, budget, plan.block_size, length - prefix), forked, SamplingMetadata())


def _warm_up_encoder(plan: Plan, backend: Backend) -> None:
    count = min(_LONGEST_PREFIX, plan.max_model_len)
    segment = Segment(0, count, plan.sole_block_tables(count))
    backend.encode(Batch([0] * count, [segment], hidden_rows=list(range(count))))()
