"""Turns a batch into the arrays that the kernels read."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from octavo.backends.arrays import flatten, flatten_states, ragged
from octavo.backends.gpu import layout
from octavo.backends.gpu.runtime import Runtime
from octavo.spec.batch import NULL_BLOCK, Batch
from octavo.spec.layers import LayerSpec
from octavo.spec.plan import Plan
from octavo.spec.weights import Tensor

_WARPS_EACH = 32  # for a processor: some run at once, and several rounds even out their ends
_LEAST_PART = 128  # tokens
_MOST_PARTS = 128


class Bucket(NamedTuple):
    """The most that a step may have, which fixes the shapes of its arrays."""

    rows: int
    prefills: int  # segments of several tokens


class Work(NamedTuple):
    """The programs of attention. `kernels/attention.py` says what items hold."""

    prefills: Tensor  # items
    parts: Tensor  # items
    decodes: Tensor


class StepInputs(NamedTuple):
    """Integers, on the host or on the device."""

    tokens: Tensor  # ~i for the token that the last step sampled for its logits request i
    positions: Tensor
    slots: Tensor  # [token, cache group]
    logits_indices: Tensor  # the rows whose logits are wanted
    states: list[Tensor]  # any items of `kernels/recurrence.py`: of decodes, and of the others
    work: dict[LayerSpec, Work]  # by `shape_of`
    tables: Tensor  # [entry, cache group]. Only its length varies within a bucket, so it is last.

    @property
    def arrays(self) -> list[Tensor]:
        work = (each for work in self.work.values() for each in work)
        return [*self[:4], *work, *self.states, self.tables]

    def upload(self, runtime: Runtime, into: Tensor | None = None) -> "StepInputs":
        tokens, positions, slots, indices, *rest, tables = runtime.upload(self.arrays, into)
        work = {shape: Work(*rest[3 * at :][:3]) for at, shape in enumerate(self.work)}
        return StepInputs(tokens, positions, slots, indices, rest[3 * len(work) :], work, tables)


def shape_of(spec: LayerSpec) -> LayerSpec:
    """Layers that differ only in their scores share their work."""
    return spec._replace(scale=1.0, softcap=None)


class Packer:
    def __init__(self, plan: Plan, specs: Mapping[int, LayerSpec], processors: int) -> None:
        self._block_size, self._groups = plan.block_size, len(plan.groups)
        self._recurrent = plan.states is not None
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
        rows = bucket.rows if bucket else 0
        return StepInputs(
            _grown(tokens, rows),
            _grown(positions.astype(np.int32), rows),
            _grown(blocks * np.int64(size) + positions[:, None] % size, rows, NULL_BLOCK * size),
            _grown(np.array([each.row for each in batch.logits_requests], np.int64), rows),
            _state_items(batch, bucket) if self._recurrent else [],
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

    def work(self, described: np.ndarray, bucket: Bucket | None) -> Work:
        """A segment is described by its first row and position, its length and its first entry."""
        single = described[:, 2] == 1
        parts, decodes = self._decodes(described[single])
        prefills = self._prefills(described[~single])
        if bucket is None:
            return Work(prefills, parts, decodes)
        by_row = np.zeros((bucket.rows, 3), np.int32)
        by_row[:, 0] = np.arange(bucket.rows)
        by_row[: described[:, 2].sum(), 2] = -1
        by_row[decodes[:, 0]] = decodes
        # Each segment's count of items was rounded up.
        tiles = bucket.prefills and bucket.prefills + bucket.rows * self._group // self._rows
        most = min(bucket.rows, self._seqs) + self._parts
        return Work(_grown(prefills, tiles), _grown(parts, most), by_row)

    def _prefills(self, described: np.ndarray) -> np.ndarray:
        segment, tile = ragged(-(-described[:, 2] * self._group // self._rows))
        first = tile * self._rows
        items = np.column_stack([described[segment], first, np.zeros_like(first)])
        # The longest go first, so that short ones fill the gaps at the end.
        return items[np.argsort(-items[:, 1] - first // self._group)].astype(np.int32)

    def _decodes(self, described: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Splits contexts into parts of about one length, enough of them to fill the GPU."""
        context = np.minimum(described[:, 1] + 1, self._window)
        share = max(-(-int(context.sum()) // self._parts), _LEAST_PART)
        counts = np.minimum(-(-context // share), _MOST_PARTS)
        segment, part = ragged(counts)
        items = np.column_stack([described[segment], part, counts[segment]])
        decodes = np.column_stack([described[:, 0], counts.cumsum() - counts, counts])
        return items.astype(np.int32), decodes.astype(np.int32)


def _state_items(batch: Batch, bucket: Bucket | None) -> list[np.ndarray]:
    items = np.column_stack(flat := flatten_states(batch))
    kinds = zip((flat.lengths == 1, flat.lengths > 1), bucket or (0, 0), strict=True)
    return [_grown(items[kind], room) for kind, room in kinds]


def _grown(array: np.ndarray, length: int, filler: int = 0) -> np.ndarray:
    if length <= len(array):
        return array
    grown = np.full((length, *array.shape[1:]), filler, array.dtype)
    grown[: len(array)] = array
    return grown
