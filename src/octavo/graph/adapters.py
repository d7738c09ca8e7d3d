"""Makes room for LoRA adapters in a graph."""

from collections.abc import Callable
from dataclasses import replace

from octavo.spec import ops
from octavo.spec.adapters import Lora
from octavo.spec.graph import Graph
from octavo.spec.weights import Role, Weight


def adaptable(graph: Graph) -> dict[int, ops.Matmul | ops.Embed]:
    """The matmuls and the token table, by their nodes' ids."""
    return {
        id: op
        for id, op, *_ in graph
        if isinstance(op, ops.Matmul)
        or (isinstance(op, ops.Embed) and op.weight.role is Role.TOKENS)
    }


def with_adapters(graph: Graph, slots: int, rank: int, wanted: Callable[[Weight], bool]) -> Graph:
    sites = {
        id: replace(op, lora=Lora(op.weight.parts[0].key, slots, rank))
        for id, op in adaptable(graph).items()
        if wanted(op.weight)
    }
    return Graph(node._replace(op=sites.get(node.id, node.op)) for node in graph)
