"""Turns a batch into the arrays that the kernels read."""

from collections.abc import Mapping
from itertools import islice
from typing import NamedTuple

import numpy as np

from octavo.backends import arrays
from octavo.backends.arrays import flatten, flatten_states, padded_rows, ragged
from octavo.backends.gpu import layout
from octavo.backends.gpu.runtime import Runtime
from octavo.spec.adapters import NO_ADAPTER
from octavo.spec.batch import NULL_BLOCK, Batch
from octavo.spec.layers import LayerSpec
from octavo.spec.plan import Plan
from octavo.spec.weights import Tensor

_WARPS_EACH = 32  # for a processor: some run at once, and several rounds even out their ends
_LEAST_PART = 128  # tokens
_MOST_PARTS = 128
_NOTHING = np.empty(0, np.int32)


class Bucket(NamedTuple):
    """The most that a step may have, which fixes the shapes of its arrays."""

    rows: int
    prefills: int  # segments of more than a token and its drafts


class Work(NamedTuple):
    """The programs of attention. `kernels/attention.py` says what items hold."""

    prefills: Tensor  # items
    parts: Tensor  # items
    decodes: Tensor


class StepInputs(NamedTuple):
    """On the host or on the device. Those that the model does not read are empty."""

    tokens: Tensor  # ~i for the token that the last step sampled for its logits request i
    positions: Tensor
    slots: Tensor  # [token, cache group]
    selected: Tensor  # the rows whose logits are wanted, then those whose hidden states are
    token_types: Tensor
    inputs: Tensor
    adapters: Tensor  # the tiles of `kernels/adapters.py`
    selected_adapters: Tensor  # and those of the selected rows
    states: list[Tensor]  # any items of `kernels/recurrence.py`: of decodes, and of the others
    work: dict[LayerSpec, Work]  # by `shape_of`
    tables: Tensor  # [entry, cache group]. Only its length varies within a bucket, so it is last.

    @property
    def arrays(self) -> list[Tensor]:
        work = (each for work in self.work.values() for each in work)
        return [*self[:-3], *work, *self.states, self.tables]

    def upload(self, runtime: Runtime, into: Tensor | None = None) -> "StepInputs":
        there = iter(runtime.upload(self.arrays, into))
        lone = list(islice(there, len(self) - 3))
        work = {shape: Work(*islice(there, 3)) for shape in self.work}
        *states, tables = there
        return StepInputs._make([*lone, states, work, tables])


def shape_of(spec: LayerSpec) -> LayerSpec:
    """Layers that differ only in their scores share their work."""
    return spec._replace(scale=1.0, softcap=None)


class Packer:
    def __init__(self, plan: Plan, specs: Mapping[int, LayerSpec], processors: int) -> None:
        self._block_size, self._groups = plan.block_size, len(plan.groups)
        self._plan, graph = plan, plan.config.graph
        # A row may be selected for its logits, and again for its hidden state.
        self.selections = 2 if plan.encodes and graph.head else 1
        self._typed = arrays.has_token_types(graph)
        self._input_width = arrays.input_width(graph)
        shapes = dict.fromkeys(map(shape_of, specs.values()))
        self._splitters = {shape: _Splitter(plan, shape, processors) for shape in shapes}

    def pack(self, batch: Batch, bucket: Bucket | None = None) -> StepInputs:
        size = self._block_size
        starts, lengths, entries, tables, positions, blocks = flatten(batch, size, self._groups)
        described = np.stack(
            [lengths.cumsum() - lengths, starts, lengths, entries.cumsum() - entries], 1
        )
        tokens = np.array(batch.tokens, np.int32)
        if batch.carried:
            carried, indices = zip(*batch.carried, strict=True)
            tokens[np.array(carried)] = ~np.array(indices)
        rows, width = bucket.rows if bucket else 0, self._input_width
        selected = np.array(arrays.selected_rows(batch), np.int64)
        types = np.array(batch.token_types, np.int32)
        adapters = [_NOTHING] * 2
        if count := self._plan.config.adapter_slots:
            slots, rooms = arrays.row_adapters(batch), (rows, self.selections * rows)
            adapters = list(map(adapter_tiles, (slots, slots[selected]), rooms, [count] * 2))
        return StepInputs(
            padded_rows(tokens, rows),
            padded_rows(positions.astype(np.int32), rows),
            padded_rows(
                blocks * np.int64(size) + positions[:, None] % size, rows, NULL_BLOCK * size
            ),
            padded_rows(selected, self.selections * rows),
            padded_rows(types, max(len(tokens), rows)) if self._typed else _NOTHING,
            padded_rows(arrays.row_inputs(batch, width), rows) if width else _NOTHING,
            adapters[0],
            adapters[1],
            _state_items(self._plan, batch, bucket) if self._plan.states else [],
            {shape: each.work(described, bucket) for shape, each in self._splitters.items()},
            tables,
        )


class _Splitter:
    """Cuts the attention of one shape of layer into programs."""

    def __init__(self, plan: Plan, spec: LayerSpec, processors: int) -> None:
        formats = plan.kv_format.layers
        tiles = layout.attention_tiles(spec.head_size, formats, plan.dtype, plan.device)
        self._rows, self._group = tiles.prefill.rows, spec.heads // spec.kv_heads
        self._window, self._seqs = spec.window or 2**31, plan.max_num_seqs
        programs = min(_WARPS_EACH * processors // tiles.decode.warps, layout.MOST_PROGRAMS)
        self._parts = max(programs // layout.decode_programs(spec), 2)
        self._has_copies = any(each.fine for each in formats)
        self._longest = 1 + plan.draft_tokens  # of the decodes
        self._tokens = layout.decode_tokens(spec, tiles.decode, plan.draft_tokens)

    def work(self, described: np.ndarray, bucket: Bucket | None) -> Work:
        """A segment is described by its first row and position, its length and its first entry."""
        short = described[:, 2] <= self._longest
        parts, decodes = self._decodes(self._runs(described[short]))
        prefills = self._prefills(described[~short])
        if bucket is None:
            return Work(prefills, parts, decodes)
        by_row = np.zeros((bucket.rows, 3), np.int32)
        by_row[:, 0] = np.arange(bucket.rows)
        by_row[: described[:, 2].sum(), 2] = -1
        by_row[decodes[:, 0]] = decodes
        # Each segment's count of items was rounded up.
        tiles = bucket.prefills and bucket.prefills + bucket.rows * self._group // self._rows
        runs = min(bucket.rows, self._seqs * -(-self._longest // self._tokens))
        most = runs + self._parts + min(runs, self._parts) * self._has_copies
        return Work(padded_rows(prefills, tiles), padded_rows(parts, most), by_row)

    def _prefills(self, described: np.ndarray) -> np.ndarray:
        segment, tile = ragged(-(-described[:, 2] * self._group // self._rows))
        first = tile * self._rows
        items = np.column_stack([described[segment], first, np.zeros_like(first)])
        # The longest go first, so that short ones fill the gaps at the end.
        return items[np.argsort(-items[:, 1] - first // self._group)].astype(np.int32)

    def _runs(self, described: np.ndarray) -> np.ndarray:
        """Cuts decodes with drafts into segments that fit a tile."""
        if self._longest <= self._tokens:
            return described
        segment, run = ragged(-(-described[:, 2] // self._tokens))
        runs = described[segment] + (run * self._tokens)[:, None] * [1, 1, -1, 0]
        runs[:, 2] = np.minimum(runs[:, 2], self._tokens)
        return runs

    def _decodes(self, described: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Splits contexts into parts of about one length, enough of them to fill the GPU."""
        context = np.minimum(described[:, 1] + 1, self._window)
        share = max(-(-int(context.sum()) // self._parts), _LEAST_PART)
        counts = np.minimum(-(-context // share), _MOST_PARTS)
        counts += (counts > 1) * self._has_copies  # an 8-bit copy is then a part of its own
        segment, part = ragged(counts)
        items = np.column_stack([described[segment], part, counts[segment]])
        owner, token = ragged(described[:, 2])
        firsts = (counts.cumsum() - counts)[owner] * self._tokens + token
        decodes = np.column_stack([described[owner, 0] + token, firsts, counts[owner]])
        return items.astype(np.int32), decodes.astype(np.int32)


def adapter_tiles(slots: np.ndarray, rows: int = 0, adapters: int = 0) -> np.ndarray:
    """From each row's slot. With room for any step of so many rows and adapters."""
    side, order = layout.LEAST_ROWS, np.argsort(slots, kind="stable")
    order = order[slots[order] != NO_ADAPTER]
    counts = np.bincount(slots[order])
    (slot, at), each, used = ragged(counts), -(-counts // side), min(rows, adapters)
    tiles = np.full((max(each.sum(), used + (rows - used) // side), 1 + side), -1, np.int32)
    tile = (each.cumsum() - each)[slot] + at // side
    tiles[tile, 0], tiles[tile, 1 + at % side] = slot, order
    return tiles


def _state_items(plan: Plan, batch: Batch, bucket: Bucket | None) -> list[np.ndarray]:
    rows, longer = bucket or (0, 0)
    if plan.draft_tokens:
        longer = min(rows // 2, plan.max_num_seqs)
    items = np.column_stack(flat := flatten_states(batch))
    kinds = zip((flat.lengths == 1, flat.lengths > 1), (rows, longer), strict=True)
    return [padded_rows(items[kind], room) for kind, room in kinds]
