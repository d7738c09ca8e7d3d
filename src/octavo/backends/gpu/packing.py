"""Turns a batch into the arrays that the kernels read."""

from itertools import chain
from typing import NamedTuple

import numpy as np

from octavo.backends.gpu import layout
from octavo.spec.batch import NULL_BLOCK, Batch
from octavo.spec.config import ModelConfig
from octavo.spec.model import Tensor

_WARPS_EACH = 32  # for a processor: some run at once, and several rounds even out their ends
_LEAST_PART = 128  # tokens
_MOST_PARTS = 128


class StepInputs(NamedTuple):
    """Integers, on the host or on the device. `kernels/attention.py` says what items hold."""

    tokens: Tensor  # ~i for the token that the last step sampled for its logits request i
    positions: Tensor
    slots: Tensor  # of the cache
    logits_indices: Tensor  # the rows whose logits are wanted
    prefills: Tensor  # items
    parts: Tensor  # items
    decodes: Tensor
    tables: Tensor  # end to end. It is last because only its length varies within a bucket.


class Packer:
    def __init__(
        self, config: ModelConfig, block_size: int, tiles: layout.AttentionTiles, processors: int
    ) -> None:
        self._block_size, self._rows = block_size, tiles.prefill.rows
        self._group = config.heads // config.kv_heads
        programs = min(_WARPS_EACH * processors // tiles.decode.warps, layout.MOST_PROGRAMS)
        self._parts = max(programs // config.kv_heads, 2)

    def pack(self, batch: Batch, bucket: int | None = None) -> StepInputs:
        """A batch of decodes may be padded to a bucket of rows, which fixes the arrays' shapes."""
        size, segments = self._block_size, batch.segments
        start = np.array([each.start for each in segments], np.int64)
        length = np.array([each.length for each in segments], np.int64)
        blocks = -(-(start + length) // size)
        used = (
            each.block_table[:count] for each, count in zip(segments, blocks.tolist(), strict=True)
        )
        tables = np.fromiter(chain.from_iterable(used), np.int32, blocks.sum())
        table = blocks.cumsum() - blocks
        described = np.stack([length.cumsum() - length, start, length, table], axis=1)

        segment, offset = _enumerate(length)
        positions = start[segment] + offset
        block = tables[table[segment] + positions // size].astype(np.int64)
        tokens = np.array(batch.tokens, np.int32)
        for row, index in batch.carried:
            tokens[row] = ~index
        logits_indices = np.array([each.row for each in batch.logits_requests], np.int64)
        step = StepInputs(
            tokens,
            positions.astype(np.int32),
            block * size + positions % size,
            logits_indices,
            self._prefills(described[length > 1]),
            *self._decodes(described[length == 1]),
            tables,
        )
        return step if bucket is None else self._padded(step, bucket)

    def _prefills(self, described: np.ndarray) -> np.ndarray:
        segment, tile = _enumerate(-(-described[:, 2] * self._group // self._rows))
        first = tile * self._rows
        items = np.column_stack([described[segment], first, np.zeros_like(first)])
        # The longest go first, so that short ones fill the gaps at the end.
        return items[np.argsort(-items[:, 1] - first // self._group)].astype(np.int32)

    def _decodes(self, described: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Splits contexts into parts of about one length, enough of them to fill the GPU."""
        context = described[:, 1] + 1
        share = max(-(-int(context.sum()) // self._parts), _LEAST_PART)
        counts = np.minimum(-(-context // share), _MOST_PARTS)
        segment, part = _enumerate(counts)
        items = np.column_stack([described[segment], part, counts[segment]])
        decodes = np.column_stack([described[:, 0], counts.cumsum() - counts, counts])
        return items.astype(np.int32), decodes.astype(np.int32)

    def _padded(self, step: StepInputs, bucket: int) -> StepInputs:
        decodes = _grown(step.decodes, bucket)
        decodes[:, 0] = np.arange(bucket)
        return step._replace(
            tokens=_grown(step.tokens, bucket),
            positions=_grown(step.positions, bucket),
            slots=_grown(step.slots, bucket, NULL_BLOCK * self._block_size),
            logits_indices=_grown(step.logits_indices, bucket),
            parts=_grown(step.parts, bucket + self._parts),  # each count was rounded up
            decodes=decodes,
        )


def _enumerate(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For the members of groups of these sizes: which group each is in, and its place there."""
    group = np.repeat(np.arange(len(counts)), counts)
    return group, np.arange(len(group)) - (counts.cumsum() - counts)[group]


def _grown(array: np.ndarray, length: int, filler: int = 0) -> np.ndarray:
    grown = np.full((length, *array.shape[1:]), filler, array.dtype)
    grown[: len(array)] = array
    return grown
