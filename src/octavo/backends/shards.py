"""Reads one tensor rank's share of each weight, and joins the ranks' heads."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from octavo.backends.arrays import by_field, join_rows
from octavo.graph.sharding import lower, weight_table
from octavo.spec import ops
from octavo.spec.adapters import Factors
from octavo.spec.config import ModelConfig
from octavo.spec.layers import LayerSpec
from octavo.spec.weights import ReadWeight, Split, Weight


class ShardReader:
    """Serves a rank's weight table from a reader of the whole model's. Zeros pad it."""

    def __init__(self, read: ReadWeight, config: ModelConfig, ranks: int, tensor: int) -> None:
        self._read, self._ranks, self._tensor = read, ranks, tensor
        self._wholes = {each.key: each for each in weight_table(config)}

    def __call__(self, weight: Weight, start: int, stop: int) -> Any:
        whole = replace(self._wholes[weight.key], expert=weight.expert)
        if weight.split is None:
            return self._read(whole, start, stop)
        if weight.split is Split.COLUMNS:
            return join_rows(list(self._columns(weight, whole, start, stop)))
        return join_rows(list(self._rows(weight, whole, start, stop)))

    def _rows(self, weight: Weight, whole: Weight, start: int, stop: int) -> Iterator[Any]:
        for first, count, end in _runs(weight, whole, self._ranks, self._tensor):
            low, high = first + max(start, 0), first + min(stop, count)
            start, stop = start - count, stop - count
            if low < min(high, end):
                yield self._read(whole, low, min(high, end))
            if (padding := high - max(low, end)) > 0:
                yield _zeros(self._read(whole, 0, 1), padding)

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
            yield rows._replace(
                codes=share(rows.codes, count), scales=share(rows.scales, groups), zeros=zeros
            )


def share_factors(
    config: ModelConfig, ranks: int, tensor: int, factors: Mapping[str, Factors]
) -> Mapping[str, Factors]:
    """A tensor rank's share of an adapter. Where ranks add up their results, its term of that."""
    if ranks == 1:
        return factors
    sites, shares = lower(config, ranks, range(config.layers)).sites, {}
    for site, (a, b) in factors.items():
        weight = sites[site].weight
        table = isinstance(sites[site], ops.Embed)
        if table or weight.split is Split.COLUMNS:
            count = weight.rows if table else weight.columns or 0
            a = a[..., tensor * count :][..., :count]
            a = np.pad(a, [(0, 0), (0, 0), (0, count - a.shape[2])])
        elif weight.split:
            runs = _runs(weight, config.graph.sites[site].weight, ranks, tensor)
            parts = ((b[first : min(first + count, end)], count) for first, count, end in runs)
            b = np.vstack([np.pad(rows, [(0, count - len(rows)), (0, 0)]) for rows, count in parts])
        shares[site] = Factors(a, b)
    return shares


def _runs(weight: Weight, whole: Weight, ranks: int, tensor: int) -> Iterator[tuple[int, int, int]]:
    """A share as runs of the whole's rows: the first, how many, and where padding begins."""
    end = 0
    for own, rows, size in zip(weight.sections, whole.sections, whole.head_sizes, strict=True):
        first = tensor * own
        if weight.split is Split.HEADS:
            first = tensor * (rows // size) // ranks * size
        yield end + first, own, end + rows
        end += rows


def join_heads(spec: LayerSpec, shares: list[np.ndarray]) -> np.ndarray:
    """From each rank's item of an `Inspection` to the whole model's."""
    ends = np.cumsum(spec.shard(len(shares)).sections[:-1]) // spec.unit
    q, k, v, *latent = zip(*(np.split(each, ends, axis=1) for each in shares), strict=True)
    copies = max(len(shares) // spec.kv_heads, 1)  # of each KV head
    return np.concatenate(sum(latent, q + k[::copies] + v[::copies]), axis=1)


def _zeros(like: Any, rows: int) -> Any:
    return by_field([like], lambda arrays: np.zeros((rows, *arrays[0].shape[1:]), arrays[0].dtype))
