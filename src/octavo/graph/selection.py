"""Drops the rows whose logits nobody wants, at some point after they stop affecting others."""

from octavo.spec import ops
from octavo.spec.graph import Graph, Node


def select_early(graph: Graph) -> Graph:
    """Right after the last operation that needs every row."""
    last = max(at for at, node in enumerate(graph) if isinstance(node.op, ops.NEED_EVERY_ROW))
    return _select(graph, graph.nodes[last + 1])


def select_for_head(graph: Graph) -> Graph:
    """After the last layer, which then stays like the others."""
    return _select(graph, next(node for node in graph if node.layer == graph.output.layer))


def _select(graph: Graph, first: Node) -> Graph:
    body, rest = graph.cut(first.id)
    ids = {value: graph.next_id + at for at, value in enumerate(rest.given)}
    selects = (Node(id, ops.Select(), (x,), graph[x].width, first.layer) for x, id in ids.items())
    after = (node._replace(inputs=tuple(ids.get(x, x) for x in node.inputs)) for node in rest)
    return Graph((*body, *selects, *after))
