"""Joins operations into those that back ends have kernels for. Each back end takes those it has."""

from dataclasses import replace

from octavo.spec import ops
from octavo.spec.graph import Graph, Node
from octavo.spec.weights import Split


def fuse_attention(graph: Graph) -> Graph:
    """Takes RoPE and QK-norm into attention, which then reads the QKV matmul's own result."""
    nodes: list[Node] = []
    spare = graph.next_id
    for node in graph:
        if isinstance(op := node.op, ops.Attention) and op.source is not None:
            node = _with_own_queries(graph, node, op)
        elif isinstance(op, ops.Attention) and not op.spec.rope_size:
            joined = graph[node.inputs[0]]
            q, k, v = (graph[each] for each in joined.inputs)
            size, own = op.spec.head_size, q.layer == k.layer == node.layer
            if own and isinstance(q.op, ops.Rope) and q.op == k.op and q.op.head_size == size:
                op, q, k = replace(op, rope=q.op), graph[q.inputs[0]], graph[k.inputs[0]]
            q_norm, k_norm = (_head_norm(each, size, node.layer) for each in (q, k))
            if q_norm and k_norm and q_norm.epsilon == k_norm.epsilon:
                op = replace(op, q_norm=q_norm, k_norm=k_norm)
                q, k = graph[q.inputs[0]], graph[k.inputs[0]]
            slices = [(ops.Slice(op.spec.sections, i), v.inputs, node.layer) for i in range(3)]
            inputs = v.inputs
            if [(each.op, each.inputs, each.layer) for each in (q, k, v)] != slices:
                nodes.append(joined._replace(id=spare, inputs=(q.id, k.id, v.id)))
                inputs, spare = (spare,), spare + 1
            node = node._replace(op=op, inputs=inputs)
        nodes.append(node)
    return Graph(nodes).pruned()


def fuse_activation(graph: Graph) -> Graph:
    def fused(node: Node) -> Node:
        if not isinstance(node.op, ops.Activate):
            return node
        matmul = _lone_matmul(graph, node.inputs[0])
        if matmul is None or matmul.weight.split is Split.COLUMNS:  # the ranks' sum comes first
            return node
        op = replace(matmul, activation=node.op)
        return node._replace(op=op, inputs=graph[node.inputs[0]].inputs)

    return Graph(map(fused, graph)).pruned()


def fuse_residual(graph: Graph) -> Graph:
    """Lets a matmul add to a value that nothing reads afterwards."""
    nodes, overwritten = [], set[int]()
    for node in graph:
        for term, residual in (node.inputs[::-1], node.inputs) * isinstance(node.op, ops.Add):
            matmul, inputs = _lone_matmul(graph, term), graph[term].inputs
            # The matmul moves down to here, so its own input must last that long.
            lasts = residual not in inputs and overwritten.isdisjoint(inputs)
            if matmul and lasts and graph.last_reader[residual] == node.id:
                overwritten.add(residual)
                node = node._replace(op=matmul, inputs=(*inputs, residual))
                break
        nodes.append(node)
    return Graph(nodes).pruned()


def adds_before_norms(graph: Graph) -> set[int]:
    """The sums that the norm right after them can make, in the place of their first term."""
    return {
        add.id
        for add, norm in zip(graph.nodes, graph.nodes[1:], strict=False)
        if isinstance(add.op, ops.Add)
        and graph.last_reader[add.inputs[0]] == add.id
        and is_row_norm(norm)
        and norm.inputs == (add.id,)
    }


def matmul_operands(graph: Graph) -> set[int]:
    """The values that are only multiplied by weights, and so may have the weights' type."""
    others = {graph.output.id}
    for node in reversed(graph.nodes):
        if isinstance(node.op, ops.Matmul | ops.Experts):
            others.update(node.inputs[1:])
        elif node.id in others or not isinstance(node.op, ops.Select):
            others.update(node.inputs)
    return {node.id for node in graph} - others


def is_row_norm(node: Node) -> bool:
    op = node.op
    return isinstance(op, ops.Norm) and op.weight.rows == node.width and len(node.inputs) == 1


def _with_own_queries(graph: Graph, node: Node, op: ops.Attention) -> Node:
    q, size = graph[node.inputs[0]], op.spec.head_size
    if isinstance(q.op, ops.Rope) and q.layer == node.layer and q.op.head_size == size:
        op, q = replace(op, rope=q.op), graph[q.inputs[0]]
    if norm := _head_norm(q, size, node.layer):
        op, q = replace(op, q_norm=norm), graph[q.inputs[0]]
    return node._replace(op=op, inputs=(q.id,))


def _head_norm(node: Node, size: int, layer: int) -> ops.Norm | None:
    op = node.op
    if isinstance(op, ops.Norm) and node.layer == layer and not (op.bias or op.weight.split):
        return op if op.weight.rows == size else None
    return None


def _lone_matmul(graph: Graph, value: int) -> ops.Matmul | None:
    """The plain matmul that gives a value, if only one node reads that."""
    op, inputs = graph[value].op, graph[value].inputs
    if isinstance(op, ops.Matmul) and not op.activation and len(inputs) == graph.reads[value] == 1:
        return op
    return None
