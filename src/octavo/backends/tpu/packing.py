"""Pads a batch into the arrays of a step, and reads the results back."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np

from octavo.backends import arrays
from octavo.backends.arrays import FlatBatch, flatten, padded_rows, ragged
from octavo.backends.sizes import round_up
from octavo.backends.tpu import states
from octavo.backends.tpu.layout import Bucket
from octavo.backends.tpu.ops import Rows
from octavo.backends.tpu.pages import LANES
from octavo.backends.tpu.sampling import (
    DRAW,
    EDITS_AT_ONCE,
    TOP,
    UNSEEN,
    Edits,
    Results,
    SamplingChunk,
    SamplingTensors,
)
from octavo.backends.tpu.walks import Segments, skipped_pages
from octavo.backends.tpu.writing import Writes
from octavo.spec.adapters import NO_ADAPTER
from octavo.spec.batch import (
    NO_TOKEN,
    NULL_BLOCK,
    Batch,
    LogitsRequest,
    Penalties,
    SamplerOutput,
    SamplingMetadata,
    Segment,
)
from octavo.spec.formats import LATEST_TOKENS
from octavo.spec.plan import Plan

# With a row of token, bias and count for each edit.
Edited = tuple[LogitsRequest, np.ndarray]

_NO_EDITS = np.empty((0, 3))
_FLOAT32 = np.finfo(np.float32)


def pack_tokens(plan: Plan, bucket: Bucket, batch: Batch) -> tuple[Rows, Segments]:
    """The tables have a row for each cache group, of which a layer takes its own. A carried token
    is negative: the complement of its index in the last step's output."""
    groups, count, segments = len(plan.groups), len(batch.tokens), len(batch.segments)
    flat = flatten(batch, plan.block_size, groups)
    tokens, positions = np.zeros((2, bucket.tokens), np.int32)
    tokens[:count], positions[:count] = batch.tokens, flat.positions
    for row, index in batch.carried:
        tokens[row] = ~index
    starts, lengths = np.zeros((2, bucket.requests), np.int32)
    starts[:segments], lengths[:segments] = flat.starts, flat.lengths
    bounds = np.concatenate([[0], lengths.cumsum()], dtype=np.int32)
    entries = -(-plan.max_model_len // plan.block_size)
    whole = sum(not group.fine for group in plan.groups)  # the copies' groups come last
    table = np.full((whole, bucket.requests, entries), NULL_BLOCK, np.int32)
    table[:, *ragged(flat.entries)] = flat.tables.T[:whole]
    fine = _pack_fine_tables(flat, whole, bucket, plan.block_size) if whole < groups else ()
    writes = _pack_writes(flat, bucket, plan.block_size)
    rows = Rows(tokens, positions, writes, states.pack(plan, bucket, batch))
    if plan.config.adapter_slots:
        slots = padded_rows(arrays.row_adapters(batch), bucket.tokens, NO_ADAPTER)
        rows = rows._replace(adapters=slots)
    if arrays.has_token_types(plan.config.graph):
        types = padded_rows(np.array(batch.token_types, np.int32), bucket.tokens)
        rows = rows._replace(token_types=types)
    if width := arrays.input_width(plan.config.graph):
        rows = rows._replace(inputs=padded_rows(arrays.row_inputs(batch, width), bucket.tokens))
    return rows, Segments(bounds, starts, table.reshape(whole, -1), *fine)


def blank_tokens(plan: Plan, bucket: Bucket) -> tuple[Rows, Segments]:
    """Those of any step, for their shapes."""
    return pack_tokens(plan, bucket, Batch([0], [Segment(0, 1, [[NULL_BLOCK]] * len(plan.groups))]))


def _pack_fine_tables(flat: FlatBatch, first: int, bucket: Bucket, page: int) -> tuple[Any, Any]:
    """Of the groups from `first` on. With every entry, they would not fit scalar memory."""
    skipped = skipped_pages(np, flat.starts, page)
    counts = flat.entries - skipped
    segment, at = ragged(counts)
    entries = (flat.entries.cumsum() - flat.entries)[segment] + at + (at > 0) * skipped[segment]
    most = bucket.requests * (3 + -(-LATEST_TOKENS // page)) + bucket.tokens // page
    origins = (counts.cumsum() - counts).astype(np.int32)
    tables = padded_rows(flat.tables[entries, first:], most, NULL_BLOCK)
    return tables.T, padded_rows(origins, bucket.requests)


def _pack_writes(flat: FlatBatch, bucket: Bucket, page: int) -> Writes:
    rows, offsets = np.arange(len(flat.positions)), flat.positions % page

    def runs(firsts: np.ndarray, lengths: np.ndarray | int, room: int) -> Any:
        packed = np.zeros((flat.blocks.shape[1], 4, room), np.int32)
        packed[:, 3] = NULL_BLOCK
        for field, values in enumerate((firsts, offsets[firsts], lengths, flat.blocks[firsts].T)):
            packed[:, field, : len(firsts)] = values
        return packed

    if not bucket.writes_pages:
        return Writes(runs(rows, 1, bucket.tokens), None)
    firsts = np.union1d(flat.lengths.cumsum() - flat.lengths, rows[offsets == 0])
    lengths = np.diff(firsts, append=len(rows))
    decodes = np.repeat(flat.lengths <= 1 + bucket.drafts, flat.lengths)
    paged = ~decodes[firsts]
    most = bucket.tokens // page + 2 * bucket.requests  # a segment may start and end within a page
    return Writes(
        runs(rows[decodes], 1, bucket.decode_rows), runs(firsts[paged], lengths[paged], most)
    )


def split_chunks(
    logits_requests: Sequence[LogitsRequest], first: int, later: int, vocab: int
) -> Iterator[list[Edited]]:
    """At least one chunk. Each has room for as many edits as a single row can have."""
    chunk: list[Edited] = []
    rows, room = first, vocab
    for wanted in logits_requests:
        edits = _edits(wanted.target) if isinstance(wanted.target, SamplingMetadata) else _NO_EDITS
        if len(chunk) == rows or len(edits) > room:
            yield chunk
            chunk, rows, room = [], later, vocab
        chunk.append((wanted, edits))
        room -= len(edits)
    yield chunk


def _edits(metadata: SamplingMetadata) -> np.ndarray:
    if not metadata.bias and metadata.penalties is None:
        return _NO_EDITS
    answer, seen = Counter[int](), []
    if penalties := metadata.penalties:
        answer.update(penalties.tokens[penalties.prompt_length :])
        seen = list(set(penalties.tokens) if penalties.repetition != 1 else answer)
    bias = np.array(metadata.bias, float).reshape(-1, 2)
    ids = np.union1d(seen, bias[:, 0])
    edits = np.tile([0.0, 0.0, UNSEEN], (len(ids), 1))
    edits[:, 0] = ids
    np.add.at(edits[:, 1], ids.searchsorted(bias[:, 0]), bias[:, 1])
    edits[ids.searchsorted(seen), 2] = 0
    edits[ids.searchsorted(list(answer)), 2] = list(answer.values())
    return edits


def _normal(x: float) -> float:
    """A positive number that float32 holds, as it does its reciprocal."""
    return min(max(x, float(_FLOAT32.tiny)), 1 / float(_FLOAT32.tiny))


def blank_chunk(rows: int, vocab: int) -> SamplingChunk:
    banned = np.zeros((rows, round_up(-(-vocab // 32), LANES)), np.int32)
    edits, penalties = _pack_edits([], rows, vocab), _pack_penalties([], rows, ())
    return SamplingChunk(_pack_sampling([], rows), banned, edits, *penalties)


def pack_chunk(
    chunk: list[Edited], blank: SamplingChunk, vocab: int, carried: Container[int]
) -> SamplingChunk:
    """Arrays are `blank`'s unless a row needs them, so those can stay on the device. `carried` has
    the step's rows whose tokens are."""
    rows, width = blank.banned.shape
    logits_requests = [wanted for wanted, _ in chunk]
    masks = {
        row: wanted.target.allowed
        for row, wanted in enumerate(logits_requests)
        if isinstance(wanted.target, SamplingMetadata) and wanted.target.allowed is not None
    }
    banned = np.zeros((rows, width), np.int32) if masks else blank.banned
    for row, mask in masks.items():
        bits = np.unpackbits(~np.frombuffer(mask, np.uint8), count=32 * width, bitorder="little")
        banned[row] = np.packbits(bits.reshape(32, width).T.ravel(), bitorder="little").view("<i4")
    edited = any(len(edits) for _, edits in chunk)
    edits = _pack_edits(chunk, rows, vocab) if edited else blank.edits
    packed = blank._replace(
        sampling=_pack_sampling(logits_requests, rows), banned=banned, edits=edits
    )
    if not any(map(_penalties, logits_requests)):
        return packed
    penalties, flags = _pack_penalties(logits_requests, rows, carried)
    return packed._replace(penalties=penalties, carried=flags)


def _penalties(wanted: LogitsRequest) -> Penalties | None:
    return wanted.target.penalties if isinstance(wanted.target, SamplingMetadata) else None


def _pack_penalties(
    logits_requests: list[LogitsRequest], rows: int, carried: Container[int]
) -> tuple[Any, Any]:
    values, flags = np.tile(np.array([1, 0, 0], np.float32), (rows, 1)), np.zeros(rows, bool)
    for index, wanted in enumerate(logits_requests):
        if each := _penalties(wanted):
            values[index] = _normal(each.repetition), each.presence, each.frequency
            flags[index] = wanted.row in carried
    return values, flags


def _pack_sampling(logits_requests: list[LogitsRequest], rows: int) -> SamplingTensors:
    whole = np.tile(np.array([0, 0, -1, 0], np.int32), (rows, 1))
    real = np.tile(np.array([0, 0, 1, 0], np.float32), (rows, 1))
    for index, (row, target, logprobs) in enumerate(logits_requests):
        metadata, token = (
            (target, DRAW) if isinstance(target, SamplingMetadata) else (SamplingMetadata(), target)
        )
        whole[index] = row, token, -1 if logprobs is None else logprobs, metadata.top_k
        temperature = metadata.temperature and _normal(metadata.temperature)
        real[index] = temperature, metadata.min_p, metadata.top_p, metadata.uniform
    return SamplingTensors(*whole.T, *real.T)


def _pack_edits(chunk: list[Edited], rows: int, vocab: int) -> Edits:
    capacity = round_up(vocab, EDITS_AT_ONCE)
    whole, bias = np.zeros((3, capacity), np.int32), np.zeros(capacity, np.float32)
    whole[0], start = rows, 0
    for row, (_, edits) in enumerate(chunk):
        part = slice(start, start := start + len(edits))
        whole[0, part], whole[1:, part], bias[part] = row, edits[:, ::2].T, edits[:, 1]
    return Edits(whole[0], whole[1], bias, whole[2])


def unpack(counts: list[int | None], results: Results, logits: Any) -> Iterator[SamplerOutput]:
    """`counts` is each row's `logprobs`. The logits leave the device only for more than `TOP`."""
    tokens, logprobs, ranks = (each.tolist() for each in results[:3])
    for row, count in enumerate(counts):
        if count is None or tokens[row] == NO_TOKEN:
            yield SamplerOutput(tokens[row], 0.0, 0, [])
            continue
        ids, scores = results.top_tokens[row, :count], results.top_logprobs[row, :count]
        if count > TOP:
            whole = np.asarray(logits)[row]
            rest = np.argsort(-whole, kind="stable")[TOP:count]
            ids = np.append(ids, rest)
            scores = np.append(scores, whole[rest] - results.normalizer[row])
        top = list(zip(ids.tolist(), scores.tolist(), strict=True))
        yield SamplerOutput(tokens[row], logprobs[row], ranks[row], top)
