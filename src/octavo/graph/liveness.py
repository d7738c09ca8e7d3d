"""A value lives from its node to its last reader. That decides what a step holds at a time."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

from octavo.spec.graph import Graph, Node

Kind = TypeVar("Kind", bound=Hashable)


def run(graph: Graph, apply: Callable[..., Any], given: Mapping[int, Any] | None = None) -> Any:
    """Calls `apply(node, *inputs)` for each node, and lets go of values as soon as it can."""
    values = dict(given or {})
    for node in graph:
        values[node.id] = apply(node, *(values[each] for each in node.inputs))
        for each in _dying(graph, node):
            del values[each]
    return values[graph.output.id]


def peak(graph: Graph, size: Callable[[Node], int], scratch: Callable[[Node], int]) -> int:
    """The most that is held at once, by the size of each result and what its node needs besides."""
    live: dict[int, int] = {}
    most = 0
    for node in graph:
        live[node.id] = size(node)
        most = max(most, sum(live.values()) + scratch(node))
        for each in _dying(graph, node):
            live.pop(each, None)
    return most


def assign_buffers(graph: Graph, kind_of: Callable[[Node], Kind]) -> dict[int, tuple[Kind, int]]:
    """A numbered buffer of its kind for each value. Values whose lives do not meet share one."""
    buffers: dict[int, tuple[Kind, int]] = {}
    free: defaultdict[Kind, list[int]] = defaultdict(list)
    made: Counter[Kind] = Counter()
    for node in graph:
        kind = kind_of(node)
        if node.overwrites is not None:
            buffers[node.id] = buffers[node.overwrites]
        elif free[kind]:
            buffers[node.id] = kind, free[kind].pop()
        else:
            buffers[node.id] = kind, made[kind]
            made[kind] += 1
        for each in _dying(graph, node) - {node.overwrites}:
            free[buffers[each][0]].append(buffers[each][1])
    return buffers


def _dying(graph: Graph, node: Node) -> set[int]:
    return {each for each in node.inputs if graph.last_reader[each] == node.id}
