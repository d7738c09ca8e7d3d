"""Finds the channels whose scale can move from one weight to the next, and change no result."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from octavo.spec import ops
from octavo.spec.graph import Graph, Node
from octavo.spec.weights import Weight


class Link(NamedTuple):
    """Dividing the writers' last section and multiplying the readers' columns alike cancels out."""

    writers: tuple[Weight, ...]  # a norm's weight or a gated MLP's first matrix, and any bias
    readers: tuple[Weight, ...]
    by_expert: bool = False  # whether each expert has channels of its own


def links(graph: Graph) -> list[Link]:
    """Of a graph that is neither fused nor shared by ranks."""
    readers: dict[int, list[Node]] = defaultdict(list)
    for node in graph:
        for each in node.inputs:
            readers[each].append(node)
    uses = Counter(each.key for node in graph for each in ops.weights_of(node.op))
    found = (link for node in graph for link in _links(graph, node, readers))
    return [link for link in found if all(uses[w.key] == 1 for w in link.writers + link.readers)]


def _links(graph: Graph, node: Node, readers: dict[int, list[Node]]) -> Iterator[Link]:
    matrices = tuple(filter(None, (_first_matrix(each.op) for each in readers[node.id])))
    linear = 0 < len(matrices) == len(readers[node.id])
    match node.op:
        case ops.Norm(weight, bias) if linear and weight.parts and weight.rows == node.width:
            yield Link(_given(weight, bias), matrices)
        case ops.Activate(gated=True, limit=None) if linear:
            wide = graph[node.inputs[0]]
            op, alone = wide.op, len(readers[wide.id]) == 1
            if alone and isinstance(op, ops.Matmul) and op.weight.sections[-1] == node.width:
                yield Link(_given(op.weight, op.bias), matrices)
        case ops.Experts(up, bias, ops.Activate(gated=True, limit=None), down):
            yield Link(_given(up, bias), (down,), by_expert=True)


def _first_matrix(op: ops.Op) -> Weight | None:
    if isinstance(op, ops.Experts):
        return op.up
    return op.weight if isinstance(op, ops.Matmul) else None


def _given(weight: Weight, bias: Weight | None) -> tuple[Weight, ...]:
    return (weight, bias) if bias else (weight,)
