"""A model as a list of operations, each after those that it reads. The last gives the result."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from octavo.spec.layers import LayerSpec, StateSpec
from octavo.spec.ops import (
    AllReduce,
    Attention,
    Concat,
    Convolution,
    Embed,
    Matmul,
    Op,
    Recurrence,
    Rope,
    weights_of,
)
from octavo.spec.weights import Role, Weight

BEFORE_LAYERS = -1


class Node(NamedTuple):
    id: int
    op: Op
    inputs: tuple[int, ...]
    width: int
    layer: int  # `BEFORE_LAYERS`, a layer or, in the head, the count of layers

    @property
    def overwrites(self) -> int | None:
        """The input whose place its result takes."""
        residual = isinstance(self.op, Matmul) and len(self.inputs) > 1
        return self.inputs[-1] if residual or isinstance(self.op, AllReduce) else None


class Graph:
    """Immutable. A pass makes another, in which values keep their ids."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.nodes = tuple(nodes)

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes)

    def __getitem__(self, id: int) -> Node:
        return self._by_id[id]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.nodes == other.nodes

    def __hash__(self) -> int:
        return len(self.nodes)  # cheap, for the caches of passes

    def __reduce__(self) -> tuple[type, tuple[tuple[Node, ...]]]:
        return Graph, (self.nodes,)

    @property
    def output(self) -> Node:
        return self.nodes[-1]

    @cached_property
    def weights(self) -> list[Weight]:
        return list({each.key: each for node in self for each in weights_of(node.op)}.values())

    @cached_property
    def specs(self) -> dict[int, LayerSpec]:
        """Of the layers that have a cache."""
        return {layer: op.spec for layer, op in self.attentions.items() if op.source is None}

    @cached_property
    def attentions(self) -> dict[int, Attention]:
        return {node.layer: node.op for node in self if isinstance(node.op, Attention)}

    @cached_property
    def states(self) -> dict[int, StateSpec]:
        """Of the recurrent layers, which are all alike in that."""
        recurrences = {node.layer: node.op.spec for node in self if isinstance(node.op, Recurrence)}
        return {
            node.layer: StateSpec(node.op.weight.taps - 1, node.width, recurrences.get(node.layer))
            for node in self
            if isinstance(node.op, Convolution)
        }

    @cached_property
    def head(self) -> Node | None:
        """The matmul that gives logits. It takes the hidden states, or else they are the result."""
        matmuls = ((node, node.op) for node in self if isinstance(node.op, Matmul))
        return next((n for n, op in matmuls if op.weight.role in (Role.HEAD, Role.TOKENS)), None)

    @cached_property
    def sites(self) -> dict[str, Matmul | Embed]:
        """The operations that have room for adapters."""
        ops = (node.op for node in self)
        return {op.lora.site: op for op in ops if isinstance(op, Matmul | Embed) and op.lora}

    @cached_property
    def ropes(self) -> list[Rope]:
        """The distinct ones. A step works out the angles of each once."""
        found = (node.op.rope if isinstance(node.op, Attention) else node.op for node in self)
        return list(dict.fromkeys(each for each in found if isinstance(each, Rope)))

    def key_rope(self, layer: int) -> Rope | None:
        """The RoPE of a layer's keys, whether or not its attention is fused."""
        node = next(n for n in self if n.layer == layer and isinstance(n.op, Attention))
        joined = self[node.inputs[0]]
        keys = self[joined.inputs[1]].op if isinstance(joined.op, Concat) else None
        return self.attentions[layer].rope or (keys if isinstance(keys, Rope) else None)

    @cached_property
    def reads(self) -> Counter[int]:
        return Counter(each for node in self for each in node.inputs)

    @cached_property
    def last_reader(self) -> dict[int, int]:
        return {each: node.id for node in self for each in node.inputs}

    @property
    def given(self) -> list[int]:
        """The values that a part of a graph reads from before it."""
        return [each for each in self.reads if each not in self._by_id]

    @cached_property
    def next_id(self) -> int:
        return max(self._by_id) + 1

    def cut(self, at: int) -> tuple["Graph", "Graph"]:
        """Before the node with this id."""
        place = self.nodes.index(self[at])
        return Graph(self.nodes[:place]), Graph(self.nodes[place:])

    def pruned(self) -> "Graph":
        """Without the nodes that the result does not need."""
        needed = {self.output.id}
        for node in reversed(self.nodes):
            if node.id in needed:
                needed.update(node.inputs)
        return Graph(node for node in self if node.id in needed)

    @cached_property
    def _by_id(self) -> dict[int, Node]:
        return {node.id: node for node in self}
