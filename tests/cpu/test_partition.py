"""Work is cut so that it keeps 64 threads busy, which no test machine has."""

import heapq

import numpy as np
import pytest

THREADS = 64


def efficiency(costs):
    """The share of time that threads work, when each takes the next task as it falls idle."""
    ends = [0] * THREADS
    for cost in costs:
        heapq.heapreplace(ends, ends[0] + cost)
    return sum(costs) / (THREADS * max(ends))


@pytest.mark.parametrize(
    ("rows", "gemv"),
    [(1, True), (7, True), *((rows, False) for rows in (1, 7, 128, 300, 1000, 2048))],
)
@pytest.mark.parametrize(
    ("outputs", "inputs"), [(2048, 2048), (4096, 14336), (6144, 4096), (28672, 4096), (50257, 768)]
)
def test_a_matmul_is_covered_once_and_evenly(rig, rows, gemv, outputs, inputs):
    tasks = rig().native.matmul_tasks(rows, outputs, inputs, THREADS, gemv)
    costs = [(bottom - top) * (right - left) for top, bottom, left, right in tasks]
    for block in {task[:2] for task in tasks}:
        edges = [edge for task in tasks if task[:2] == block for edge in task[2:]]
        assert [0, *edges[1:-1:2], outputs] == [*edges[::2], edges[-1]]
    assert sum(costs) == rows * outputs
    assert efficiency(costs) > 0.8


@pytest.mark.parametrize(
    ("start", "length"), [(32767, 1), (131071, 1), (30000, 4), (0, 2048), (30000, 512), (8000, 64)]
)
@pytest.mark.parametrize(("kv_heads", "group", "size"), [(8, 4, 128), (3, 3, 64), (1, 8, 256)])
def test_one_long_sequence_is_covered_once_and_evenly(rig, start, length, kv_heads, group, size):
    tasks = rig().native.attention_tasks(start, length, kv_heads, group, size, THREADS)
    seen, costs = np.zeros((kv_heads, length), int), []
    for head, first, stop, low, high in tasks:
        pairs = (np.arange(first, stop) + 1).clip(low, high) - low
        seen[head, first - start : stop - start] += pairs
        costs.append(pairs.sum())
    assert (seen == start + 1 + np.arange(length)).all()
    assert efficiency(costs) > 0.8
