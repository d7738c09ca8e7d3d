"""Shares a machine's cores among its ranks."""

import os
from itertools import pairwise
from pathlib import Path

Nodes = tuple[tuple[int, ...], ...]  # the cores of each NUMA node


def usable(cpus: Path = Path("/sys/devices/system/cpu")) -> Nodes:
    """The cores that this process may use. The threads of one physical core are neighbours."""

    def physical(core: int) -> tuple[int, int]:
        try:
            siblings = (cpus / f"cpu{core}/topology/thread_siblings_list").read_text()
            return int(siblings.replace("-", ",").split(",")[0]), core
        except (OSError, ValueError):
            return core, core

    nodes: dict[str, list[int]] = {}
    for core in sorted(os.sched_getaffinity(0), key=physical):
        node = next((each.name for each in (cpus / f"cpu{core}").glob("node[0-9]*")), "")
        nodes.setdefault(node, []).append(core)
    return tuple(map(tuple, nodes.values()))


def share(nodes: Nodes, ranks: int) -> list[tuple[int, ...]]:
    """Cores of its own for each rank: a part of one node, or whole nodes. Needs a core a rank."""
    if ranks <= len(nodes):
        return [sum(nodes[low:high], ()) for low, high in _cuts(len(nodes), ranks)]
    counts = [1] * len(nodes)
    for _ in range(ranks - len(nodes)):  # each goes where it gets the most
        counts[max(range(len(nodes)), key=lambda i: len(nodes[i]) / (counts[i] + 1))] += 1
    return [
        node[low:high]
        for node, count in zip(nodes, counts, strict=True)
        for low, high in _cuts(len(node), count)
    ]


def _cuts(size: int, parts: int) -> list[tuple[int, int]]:
    return list(pairwise(size * part // parts for part in range(parts + 1)))
