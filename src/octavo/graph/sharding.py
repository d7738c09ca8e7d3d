"""Cuts a model's graph for a rank: its share of each weight, its layers, and its collectives."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from octavo.spec import ops
from octavo.spec.config import ModelConfig
from octavo.spec.graph import BEFORE_LAYERS, Graph, Node
from octavo.spec.weights import Role, Split, Weight

Pass = Callable[[Graph], Graph]


def weight_table(config: ModelConfig, ranks: int = 1) -> list[Weight]:
    """What each of some tensor-parallel ranks holds. The token table is first."""
    return list(_shard(config, ranks).weights)


@lru_cache(maxsize=32)  # planning asks again for each setting that it tries
def lower(config: ModelConfig, ranks: int, layers: range, *fusions: Pass) -> Graph:
    """The graph of a rank that has these layers. Unless they are the last, it ends with them."""
    graph = _stage(_shard(config, ranks), layers, config.layers)
    for fuse in fusions:
        graph = fuse(graph)
    return _with_collectives(graph, ranks, config) if ranks > 1 else graph


@lru_cache(maxsize=8)
def _shard(config: ModelConfig, ranks: int) -> Graph:
    """With weights as they are loaded: tied, in their formats, and cut for the fullest rank."""
    scheme, tied = config.quantization, _tied(config)

    def share(weight: Weight, columns: int | None = None) -> Weight:
        weight = tied.get(weight.role, weight)
        sections = weight.sections
        if weight.split is Split.HEADS:
            sizes = zip(sections, weight.head_sizes, strict=True)
            sections = tuple(max(rows // size // ranks, 1) * size for rows, size in sizes)
        elif weight.split is Split.ROWS and ranks > 1:
            unit = scheme.mlp_unit if scheme and weight.layer is not None else 1
            sections = tuple(-(-rows // (ranks * unit)) * unit for rows in sections)
        format = scheme.formats.get(weight.parts[0].key) if scheme and weight.parts else None
        return replace(weight, sections=sections, columns=columns or weight.columns, format=format)

    nodes: dict[int, Node] = {}
    shares: dict[int, tuple[int, ...]] = {}  # the sections of the values that ranks share
    for node in config.graph:
        op, widths = node.op, [nodes[each].width for each in node.inputs]
        match op:
            case ops.Embed() | ops.Norm() | ops.HeadMatmul() | ops.ScaleByWeight():
                op = replace(op, weight=share(op.weight))
            case ops.Matmul(weight, bias):
                op = replace(op, weight=share(weight, widths[0]), bias=bias and share(bias))
                if weight.split in (Split.HEADS, Split.ROWS):
                    shares[node.id] = op.weight.sections
            case ops.Experts(up, up_bias, activation, down, down_bias, top):
                up = share(up)
                down = share(down, up.sections[0])
                op = ops.Experts(up, up_bias and share(up_bias), activation, down, down_bias, top)
            case ops.Attention(spec, sinks=sinks):
                op = replace(op, spec=spec.shard(ranks), sinks=sinks and share(sinks))
            case ops.Convolution(weight, bias, silu):
                op = ops.Convolution(share(weight), bias and share(bias), silu)
            case ops.Recurrence(heads, a_log, dt_bias, skip):
                vectors = share(a_log), share(dt_bias), skip and share(skip)
                op = ops.Recurrence(heads.shard(ranks), *vectors)
            case ops.Slice(sections, index) if ranks > 1:
                op = ops.Slice(shares.get(node.inputs[0], sections), index)
        nodes[node.id] = node._replace(op=op, width=ops.width_of(op, widths))
    return Graph(nodes.values())


def _tied(config: ModelConfig) -> dict[Role, Weight]:
    """A checkpoint may keep a tied table under either name."""
    if not config.tied:
        return {}
    by_role = {each.role: each for each in config.graph.weights}
    table, head = by_role[Role.TOKENS], by_role[Role.HEAD]
    part = table.parts[0]._replace(aliases=(head.parts[0].source,))
    return dict.fromkeys((Role.TOKENS, Role.HEAD), replace(table, parts=(part,)))


def _stage(graph: Graph, layers: range, count: int) -> Graph:
    own = range(layers.start or BEFORE_LAYERS, layers.stop + (layers.stop == count))
    stage = Graph(node for node in graph if node.layer in own)
    if not layers.start:
        return stage
    # What layers read from before the first is worked out again in each stage.
    [stream] = (each for each in stage.given if graph[each].layer != BEFORE_LAYERS)
    received = Node(stream, ops.Receive(), (), graph[stream].width, own.start)
    early = (node for node in graph if node.layer == BEFORE_LAYERS)
    return Graph((received, *early, *stage)).pruned()


def _with_collectives(graph: Graph, ranks: int, config: ModelConfig) -> Graph:
    nodes: list[Node] = []
    spare = graph.next_id
    for node in graph:
        op = node.op
        if isinstance(op, ops.Norm) and op.weight.split:
            nodes.append(Node(spare, ops.MeanSquare(1 / ranks), node.inputs, 1, node.layer))
            nodes.append(Node(spare + 1, ops.AllReduce(), (spare,), 1, node.layer))
            node = node._replace(inputs=(*node.inputs, spare + 1))
        elif _is_partial(op):
            nodes.append(node._replace(id=spare))
            node = node._replace(op=ops.AllReduce(), inputs=(spare,))
        nodes.append(node)
        spare += 2
    if graph.head:
        last = graph.output
        nodes.append(Node(spare, ops.AllGather(), (last.id,), config.vocab_size, last.layer))
    return Graph(nodes)


def _is_partial(op: ops.Op) -> bool:
    """Whether each rank has only a term of the result."""
    if isinstance(op, ops.Embed):
        return op.weight.split is not None
    return any(each.split is Split.COLUMNS for each in ops.weights_of(op))
