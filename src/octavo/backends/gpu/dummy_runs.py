"""Made-up steps: those that need every kernel and the most memory, and those that check the
fast paths against the plain one."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from octavo.backends.gpu.graphs import Graphs
from octavo.backends.gpu.layout import MATMUL_ROWS, decode_rows
from octavo.backends.gpu.sampling import MOST_TOP
from octavo.spec.batch import (
    NULL_BLOCK,
    Batch,
    LogitsRequest,
    Penalties,
    SamplerOutput,
    SamplingMetadata,
    Segment,
    StateSlots,
)
from octavo.spec.plan import Plan

_LONG_CONTEXT = 4096  # a longer one takes more time, and hardly more memory


def every_kind(plan: Plan) -> Iterator[Batch]:
    """The largest step, and one for each smaller tile of a matmul. All is in the null block, and
    every row has an adapter if there is room for one."""
    vocab, most = plan.config.vocab_size, plan.max_num_batched_tokens
    length = min(plan.max_model_len, _LONG_CONTEXT)
    tables = [[NULL_BLOCK] * -(-length // plan.block_size)] * len(plan.groups)
    penalties = Penalties(1.1, 0.1, 0.1, [0, 0], 1)
    metadata = SamplingMetadata(
        b"\xff" * -(-vocab // 8), [(0, 1.0)], penalties, 1.0, 0.01, 1, 0.9, 0.5
    )
    samples = plan.config.graph.head is not None
    counts = (1, *MATMUL_ROWS, *(4**power for power in range(5, 13)))
    for tokens in sorted({min(each, most) for each in counts}, reverse=True):
        # A token of a decode takes most room alone, and a prefill is longer than any decode.
        decodes = min(decode_rows(plan), tokens - 2 - plan.draft_tokens)
        decodes = max(decodes, tokens <= 1 + plan.draft_tokens)
        segments = [Segment(length - 1, 1, tables)] * decodes
        starts = range(decodes, tokens, length)
        segments += [Segment(0, min(length, tokens - each), tables) for each in starts]
        yield Batch(
            [0] * tokens,
            segments,
            [LogitsRequest(row, metadata, MOST_TOP) for row in range(tokens) if samples],
            adapters=[0] * len(segments) if plan.config.adapter_slots else [],
            hidden_rows=list(range(tokens)) if plan.encodes else [],
        )


def _decodes(plan: Plan, count: int, position: int) -> Batch:
    """Each has blocks of its own, so that no write races with another. All read a recurrent state
    that none writes."""
    groups = len(plan.groups)
    rows, own = range(min(count, plan.blocks // groups)), range(NULL_BLOCK + 1, groups + 1)
    return Batch(
        [(count + position + 7 * row) % plan.config.vocab_size for row in rows],
        [Segment(position, 1, [[row * groups + each] for each in own]) for row in rows],
        [LogitsRequest(row, SamplingMetadata(), logprobs=0) for row in reversed(rows)],
        states=[StateSlots(0, 1)] * len(rows),
    )


def graphs_agree(plan: Plan, graphs: Graphs) -> bool:
    """Replays each on a step that it was not recorded with. The plain run has the same shapes
    and kernels, so the two should be equal; a library may still choose another order of sums."""
    agreed = True
    for index, bucket in enumerate(graphs.buckets):
        longest = min(plan.block_size, plan.max_model_len, bucket.rows)
        count = min(
            bucket.rows - longest + 1 if bucket.prefills else bucket.rows, plan.max_num_seqs
        )
        position = 0 if plan.config.encoder else index % min(plan.block_size, plan.max_model_len)
        batch = _decodes(plan, count, position)
        if bucket.prefills:
            batch.segments[-1] = batch.segments[-1]._replace(start=0, length=longest)
            batch.tokens += [each % plan.config.vocab_size for each in range(1, longest)]
            batch.logits_requests[0] = batch.logits_requests[0]._replace(row=len(batch.tokens) - 1)
        rows = len(batch.logits_requests)
        replayed = graphs.replay(batch, bucket, None)[:rows].to(torch.float32, copy=True)
        plain = graphs.rerun(batch, bucket)[:rows].float()
        margin = 0.02 * float(plain.nan_to_num(0, 0, 0).abs().max())
        agreed &= bool(torch.isclose(replayed, plain, 0, margin, equal_nan=True).all())
    return agreed


def overlap_agrees(
    plan: Plan, submit: Callable[[Batch], Callable[[], list[SamplerOutput]]]
) -> bool:
    """Runs two steps with the tokens carried over on the device, and then by way of the host."""
    count = min(plan.max_num_seqs, 4)
    first, second = _decodes(plan, count, 0), _decodes(plan, count, 1)
    second.carried = [(row, row) for row in range(len(second.tokens))]
    handles = submit(first), submit(second)
    overlapped = [each for handle in handles for each in handle()]
    plain = submit(first)()
    plain += submit(replace(second, tokens=[max(each.token, 0) for each in plain], carried=[]))()
    return all(
        one.token == other.token and math.isclose(one.logprob, other.logprob, abs_tol=1e-3)
        for one, other in zip(overlapped, plain, strict=True)
    )
