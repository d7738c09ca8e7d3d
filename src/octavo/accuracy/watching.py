"""Runs a sequence on a back end alone, and keeps each layer's queries, keys and values."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from octavo.spec.batch import INSPECTED_TOKENS, Backend, Batch, LogitsRequest, Segment
from octavo.spec.cache import CacheGroup
from octavo.spec.formats import KVFormat
from octavo.spec.plan import Plan

Heads = dict[int, np.ndarray]  # by layer: for each token, the sections of its spec

_LARGEST_BLOCK = 128  # which every back end takes


def batches(plan: Plan, tokens: list[int], scored: int, inputs: bytes = b"") -> Iterator[Batch]:
    """A sequence in steps that can be inspected. Each asks for the logits of its rows from position
    `scored` on, and of its last. `inputs` has a row for each token, if the graph takes any."""
    step, row = min(INSPECTED_TOKENS, plan.max_num_batched_tokens), len(inputs) // len(tokens)
    tables = plan.sole_block_tables(len(tokens))
    for start in range(0, len(tokens), step):
        rows = tokens[start : start + step]
        wanted = range(min(max(scored - start, 0), len(rows) - 1), len(rows))
        yield Batch(
            rows,
            [Segment(start, len(rows), tables)],
            [LogitsRequest(each, 0) for each in wanted],
            inputs=inputs[start * row : (start + step) * row],
        )


def watch(plan: Plan, backend: Backend, tokens: list[int], inputs: bytes = b"") -> Heads:
    """It overwrites the first blocks of the cache."""
    steps = batches(plan, tokens, len(tokens), inputs)
    layers = zip(*(backend.inspect(each, heads=True).heads for each in steps), strict=True)
    joined = (np.concatenate(each).reshape(len(tokens), -1) for each in layers)
    return dict(zip(plan.config.specs, joined, strict=True))


def watch_unquantized(
    plan: Plan, backend: Backend, tokens: list[int], inputs: bytes = b""
) -> Heads:
    """With a small cache in place of any other, so that neither the plan's formats nor its sizes
    have a say. On a chip, only the kernels that `inspect` takes are compiled for it."""
    size, config = min(plan.block_size, _LARGEST_BLOCK), plan.config
    small = replace(
        plan.shrunk(-(-len(tokens) // size)),
        kv_format=KVFormat.uniform(plan.dtype, config.layers),
        kv_scales=(),
        groups=(CacheGroup(None, tuple(config.specs)),),
        block_size=size,
        max_model_len=len(tokens),
        eager=True,
    )
    backend.allocate(small)
    return watch(small, backend, tokens, inputs)


def hidden_states(plan: Plan, backend: Backend, tokens: list[int]) -> bytes:
    """A row of float32 for each token. The plan must be one that `encodes`."""
    steps = batches(plan, tokens, len(tokens))
    wanted = (replace(each, hidden_rows=list(range(len(each.tokens)))) for each in steps)
    return b"".join(backend.encode(each)().hidden.tobytes() for each in wanted)
