"""Makes room for LoRA adapters in a graph."""

from collections.abc import Callable
from dataclasses import replace

from octavo.spec import ops
from octavo.spec.adapters import Lora
from octavo.spec.graph import Graph, Node
from octavo.spec.weights import Role, Weight


def with_adapters(graph: Graph, slots: int, rank: int, wanted: Callable[[Weight], bool]) -> Graph:
    """At the matmuls and the token table, as far as they are wanted."""

    def adapted(node: Node) -> Node:
        op = node.op
        if isinstance(op, ops.Embed) and op.weight.role is not Role.TOKENS:
            return node
        if isinstance(op, ops.Matmul | ops.Embed) and wanted(op.weight):
            return node._replace(op=replace(op, lora=Lora(op.weight.parts[0].key, slots, rank)))
        return node

    return Graph(map(adapted, graph))
