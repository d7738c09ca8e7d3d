"""The CPU's passes. Its kernels keep a value as rows, or in tiles as the operand of a matmul."""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from octavo.graph import fusion
from octavo.graph.liveness import assign_buffers
from octavo.graph.selection import select_early
from octavo.graph.sharding import lower
from octavo.spec import ops
from octavo.spec.config import ModelConfig
from octavo.spec.graph import Graph, Node


class Kind(NamedTuple):
    """Values of one kind may share a buffer."""

    width: int
    operand: bool
    selected: bool  # it has only the rows whose logits are wanted
    heads: bool  # attention leaves its padding alone, which must then stay zero


@lru_cache(maxsize=32)
def program(config: ModelConfig, ranks: int, layers: range) -> Graph:
    fusions = fusion.fuse_attention, fusion.fuse_activation, fusion.fuse_residual
    graph = lower(config, ranks, layers, *fusions)
    return _with_conversions(select_early(graph) if layers.stop == config.layers else graph)


@lru_cache(maxsize=32)
def buffers(graph: Graph) -> dict[int, tuple[Kind, int]]:
    operands, selected = _operands(graph), set[int]()

    def kind_of(node: Node) -> Kind:
        if selected or isinstance(node.op, ops.Select):
            selected.add(node.id)
        heads = isinstance(node.op, ops.Attention)
        return Kind(node.width, node.id in operands, node.id in selected, heads)

    return assign_buffers(graph, kind_of)


def norms_with_copies(graph: Graph) -> dict[int, Node]:
    """The norms whose result is wanted in both forms, as after a sum in BERT, each with the
    conversion that it makes on its way."""
    return {
        norm.id: after
        for norm, after in pairwise(graph)
        if fusion.is_row_norm(norm) and after.op == ops.Convert() and after.inputs == (norm.id,)
    }


def _operands(graph: Graph) -> set[int]:
    found, multiplied = set[int](), fusion.matmul_operands(graph)
    for node in graph:
        match node.op:
            case ops.Select():
                operand = node.inputs[0] in found
            case ops.Convert():
                operand = node.inputs[0] not in found
            case ops.Attention() | ops.Matmul(activation=ops.Activate()):
                operand = True
            case _:
                operand = node.id in multiplied and fusion.is_row_norm(node)
        found.update([node.id] * operand)
    return found


def _with_conversions(graph: Graph) -> Graph:
    nodes: list[Node] = []
    operands, converted = _operands(graph), dict[int, int]()

    def as_form(value: int, operand: bool, layer: int) -> int:
        if (value in operands) == operand:
            return value
        if value not in converted:
            converted[value] = graph.next_id + len(converted)
            nodes.append(Node(converted[value], ops.Convert(), (value,), graph[value].width, layer))
        return converted[value]

    for node in graph:
        if not isinstance(node.op, ops.Select):
            multiplies = isinstance(node.op, ops.Matmul | ops.Experts)
            inputs = (
                as_form(x, multiplies and not i, node.layer) for i, x in enumerate(node.inputs)
            )
            node = node._replace(inputs=tuple(inputs))
        nodes.append(node)
    as_form(graph.output.id, False, graph.output.layer)
    return Graph(nodes)
