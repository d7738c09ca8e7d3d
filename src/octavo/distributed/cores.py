"""Finds a machine's cores, and shares them among its ranks."""

import os
from itertools import pairwise
from pathlib import Path

Nodes = tuple[tuple[int, ...], ...]  # the cores of each NUMA node, as Linux numbers them

CPUS = "sys/devices/system/cpu"
_ROOTED = Path("/", CPUS)


def usable(cpus: Path = _ROOTED) -> Nodes:
    """The cores that this process may use. The threads of one physical core are neighbours."""
    nodes: dict[str, list[int]] = {}
    for _, core in _by_physical_core(cpus):
        node = next((each.name for each in (cpus / f"cpu{core}").glob("node[0-9]*")), "")
        nodes.setdefault(node, []).append(core)
    return tuple(map(tuple, nodes.values()))


def siblings(cpus: Path = _ROOTED) -> frozenset[int]:
    """The usable cores that are only a further hardware thread of another."""
    pairs = pairwise(_by_physical_core(cpus))
    return frozenset(core for (before, _), (physical, core) in pairs if physical == before)


def _by_physical_core(cpus: Path) -> list[tuple[int, int]]:
    """Each usable core, after the number of its physical core's first thread."""

    def physical(core: int) -> int:
        try:
            threads = (cpus / f"cpu{core}/topology/thread_siblings_list").read_text()
            return int(threads.replace("-", ",").split(",")[0])
        except (OSError, ValueError):
            return core

    linux = hasattr(os, "sched_getaffinity")
    allowed = os.sched_getaffinity(0) if linux else range(os.cpu_count() or 1)
    return sorted((physical(core), core) for core in allowed)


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
