"""Reads one tensor rank's share of each weight, and joins the ranks' heads."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from octavo.graph.sharding import weight_table
from octavo.spec.config import ModelConfig
from octavo.spec.ops import LayerSpec
from octavo.spec.weights import Quantized, ReadWeight, Split, Weight


class ShardReader:
    """Serves a rank's weight table from a reader of the whole model's. Zeros pad it."""

    def __init__(self, read: ReadWeight, config: ModelConfig, ranks: int, tensor: int) -> None:
        self._read, self._ranks, self._tensor = read, ranks, tensor
        self._wholes = {each.key: each for each in weight_table(config)}

    def __call__(self, weight: Weight, start: int, stop: int) -> Any:
        whole = self._wholes[weight.key]
        if weight.split is None:
            return self._read(whole, start, stop)
        if weight.split is Split.COLUMNS:
            return _stack(list(self._columns(weight, whole, start, stop)))
        return _stack(list(self._rows(weight, whole, start, stop)))

    def _rows(self, weight: Weight, whole: Weight, start: int, stop: int) -> Iterator[Any]:
        for first, count, end in self._runs(weight, whole):
            low, high = first + max(start, 0), first + min(stop, count)
            start, stop = start - count, stop - count
            if low < min(high, end):
                yield self._read(whole, low, min(high, end))
            if (padding := high - max(low, end)) > 0:
                yield _zeros(self._read(whole, 0, 1), padding)

    def _runs(self, weight: Weight, whole: Weight) -> Iterator[tuple[int, int, int]]:
        """The share as runs of the whole's rows: the first, how many, and where padding begins."""
        end, size = 0, weight.head_size
        for own, rows in zip(weight.sections, whole.sections, strict=True):
            first = self._tensor * own
            if weight.split is Split.HEADS:
                first = self._tensor * (rows // size) // self._ranks * size
            yield end + first, own, end + rows
            end += rows

    def _columns(self, weight: Weight, whole: Weight, start: int, stop: int) -> Iterator[Any]:
        count, ranks = weight.columns or 1, self._ranks

        def share(rows: np.ndarray, width: int) -> np.ndarray:
            own = rows[:, self._tensor * width :][:, :width]
            return np.pad(own, [(0, 0), (0, width - own.shape[1])])

        step = -(-(stop - start) // ranks)  # whole rows take no more room than the result
        for low in range(start, stop, step):
            rows = self._read(whole, low, min(low + step, stop))
            if weight.format is None:
                yield share(rows, count)
                continue
            # Planning has chosen groups that divide a share, and no order.
            groups = weight.format.groups(count)
            zeros = None if rows.zeros is None else share(rows.zeros, groups)
            yield Quantized(share(rows.codes, count), share(rows.scales, groups), zeros)


def join_heads(spec: LayerSpec, shares: list[np.ndarray]) -> np.ndarray:
    """From each rank's item of an `Inspection` to the whole model's."""
    own = spec.shard(len(shares))
    distinct = shares[:: max(len(shares) // spec.kv_heads, 1)]  # the others copy these KV heads
    q = [each[:, : own.heads] for each in shares]
    k = [each[:, own.heads : own.heads + own.kv_heads] for each in distinct]
    v = [each[:, own.heads + own.kv_heads :] for each in distinct]
    return np.concatenate(q + k + v, axis=1)


def _by_field(pieces: list[Any], make: Callable[[list[np.ndarray]], np.ndarray]) -> Any:
    if not isinstance(first := pieces[0], Quantized):
        return make(pieces)
    fields = zip(*(piece[:3] for piece in pieces), strict=True)
    codes, scales, zeros = (None if each[0] is None else make(list(each)) for each in fields)
    return Quantized(codes, scales, zeros, first.order)


def _zeros(like: Any, rows: int) -> Any:
    return _by_field([like], lambda arrays: np.zeros((rows, *arrays[0].shape[1:]), arrays[0].dtype))


def _stack(pieces: list[Any]) -> Any:
    def join(arrays: list[np.ndarray]) -> np.ndarray:
        mixed = len({each.dtype for each in arrays}) > 1
        return np.concatenate([each.astype(np.float32) for each in arrays] if mixed else arrays)

    return pieces[0] if len(pieces) == 1 else _by_field(pieces, join)
