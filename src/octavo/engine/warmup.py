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
    length, budget = plan.max_model_len, plan.max_num_batched_tokens
    prefix = min(plan.block_size, _LONGEST_PREFIX, length - 1)

    def run(start: int, count: int, own_block: int, target: int | SamplingMetadata) -> None:
        # The sequences share their first block. A pool too small for more is used again.
        table = [NULL_BLOCK + 1, NULL_BLOCK + min(own_block, plan.blocks)]
        segment = Segment(start, count, table[: -(-(start + count) // plan.block_size)])
        backend.submit(
            Batch([0] * count, [segment], [LogitsRequest(count - 1, target, logprobs=1)])
        )()

    for start in range(0, prefix, budget):
        run(start, min(budget, prefix - start), 2, target=0)
    penalties = Penalties(1.1, 0.1, 0.1, [0] * (prefix + 1), prefix)
    run(
        prefix, 1, 2, SamplingMetadata(penalties=penalties, temperature=1.0, top_p=0.9, uniform=0.5)
    )
    run(prefix, min(2, budget, plan.block_size, length - prefix), 3, SamplingMetadata())
