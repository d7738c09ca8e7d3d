"""What a family calls to describe its model. Naming a weight is what declares it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, pairwise
from typing import Any

from octavo.spec import ops
from octavo.spec.graph import BEFORE_LAYERS, Graph, Node
from octavo.spec.layers import LayerSpec, RecurrenceSpec
from octavo.spec.ops import Activate, Activation, Op, Rope
from octavo.spec.weights import Cut, Part, Role, Split, Weight

Module = str | tuple[str, Cut]

_SPLITS = {
    Role.TOKENS: Split.ROWS,
    Role.LAYER_TOKENS: Split.ROWS,
    Role.HEAD: Split.ROWS,
    Role.QKV: Split.HEADS,
    Role.GATES: Split.HEADS,
    Role.LATENT: Split.HEADS,
    Role.OUT: Split.COLUMNS,
    Role.UP: Split.ROWS,
    Role.DOWN: Split.COLUMNS,
}


def cuts(module: str, sizes: tuple[int, ...], repeats: int = 1) -> list[Module]:
    """The sections of a module's rows, each of which can stand for a module."""
    return [(module, Cut(sizes, section, repeats)) for section in range(len(sizes))]


@dataclass(frozen=True)
class Value:
    """A row for each token. It takes `+`, and `*` by another or by a number."""

    builder: "Builder"
    id: int
    width: int

    def __add__(self, other: "Value") -> "Value":
        return self.builder.elementwise(ops.Add(), self, other)

    def __mul__(self, other: "Value | float") -> "Value":
        if isinstance(other, Value):
            return self.builder.elementwise(ops.Mul(), self, other)
        return self if other == 1 else self.builder.elementwise(ops.Scale(other), self)


class Builder:
    """A `module` is a name in the checkpoint, without its layer's prefix or `.weight`.

    A `ValueError` from here is a fault of the family, and not of the checkpoint.
    """

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._layer = BEFORE_LAYERS
        self._prefix = ""

    def layers(self, prefix: str, count: int) -> Iterator[int]:
        """A layer has at most one attention, convolution and recurrence, and reads the last value
        from before it. That is the residual stream, whose width never changes. It may also read
        what came before all layers."""
        for index in range(count):
            self._layer, self._prefix = index, f"{prefix}.{index}."
            yield index
        self._layer, self._prefix = count, ""

    def embed(self, module: Module, rows: int, width: int, role: Role = Role.TOKENS) -> Value:
        split = _SPLITS.get(role)
        return self._add(ops.Embed(self._weight([module], (rows,), role, width, split=split)))

    def input(self, width: int) -> Value:
        return self._add(ops.Input(width))

    def norm(
        self,
        x: Value,
        module: str | None,
        epsilon: float,
        *,
        parameter: str = "weight",
        size: int | None = None,
        bias: bool = False,
        centered: bool = False,
        offset: float = 0.0,
        across_heads: int | None = None,
    ) -> Value:
        """RMS norm or, with a bias or `centered`, layer norm: of rows, or of heads of some `size`.

        `offset` is added to the stored weight, and with no module there is none. An RMS norm of
        all of Q or K gives their head size as `across_heads`, because ranks share those.
        """
        rows = (size or x.width,)
        _require(not x.width % rows[0] and not (across_heads and (bias or size)), "a norm")
        if module is None:
            ones = Weight(f"ones{rows[0]}", (), None, self._own, Role.NORM, sections=rows, offset=1)
            return self._add(ops.Norm(ones, None, epsilon), x)
        weight = self._weight([module], rows, Role.NORM, None, parameter, offset=offset)
        if across_heads:
            weight = replace(weight, split=Split.HEADS, head_size=across_heads)
        shift = self._weight([module], rows, Role.BIAS) if bias else None
        if centered and not bias:
            shift = Weight(f"{module}.bias", (), None, self._own, Role.BIAS, sections=rows)
        return self._add(ops.Norm(weight, shift, epsilon), x)

    def linear(
        self,
        x: Value,
        role: Role,
        modules: Sequence[Module],
        sections: tuple[int, ...],
        *,
        bias: bool = False,
        head_size: int | tuple[int, ...] = 1,
        transposed: bool = False,
    ) -> Value:
        """One matmul. There is a module for each section of the outputs, or one for all."""
        pair = self._affine(modules, sections, role, x.width, bias, head_size=head_size)
        return self._add(ops.Matmul(replace(pair[0], transposed=transposed), pair[1]), x)

    def by_head(
        self, x: Value, module: Module, heads: int, shape: tuple[int, int], transposed: bool = False
    ) -> Value:
        """A matmul for each head, whose matrix is stored in this shape."""
        rows, columns = shape
        _require(x.width == heads * (rows if transposed else columns), "a matmul by heads")
        weight, _ = self._affine(
            [module], (heads * rows,), Role.LATENT, columns, False, head_size=rows
        )
        return self._add(ops.HeadMatmul(weight, transposed), x)

    def route(
        self, logits: Value, top: int, bias: str = "", expert_scales: str = "", **settings: Any
    ) -> Value:
        """`bias` and `expert_scales` are whole names of tensors, and `settings` are `Route`'s."""
        op = ops.Route(
            top,
            bias=self._vector(bias, logits.width, Role.BIAS) if bias else None,
            expert_scales=self._vector(expert_scales, logits.width) if expert_scales else None,
            **settings,
        )
        size = logits.width // op.groups
        _require(size * op.groups == logits.width and top <= size * op.top_groups, "a router")
        return self._add(op, logits)

    def experts(
        self,
        x: Value,
        routes: Value,
        up: Sequence[str],
        down: str,
        size: int,
        activation: Activate,
        bias: bool = False,
    ) -> Value:
        """Modules have {} for an expert's number. `routes` come from `route`."""
        count = self._nodes[self._nodes[routes.id].inputs[0]].width
        sections = (size,) * (1 + activation.gated)
        first = self._affine(up, sections, Role.UP, x.width, bias, experts=count)
        second = self._affine([down], (x.width,), Role.DOWN, size, bias, experts=count)
        return self._add(ops.Experts(*first, activation, *second, routes.width // 2), x, routes)

    def logits(self, x: Value, vocab_size: int, bias: bool = False) -> Value:
        return self.linear(x, Role.HEAD, ["lm_head"], (vocab_size,), bias=bias)

    def attention(self, qkv: Sequence[Value], spec: LayerSpec, sinks: str = "") -> Value:
        _require(tuple(each.width for each in qkv) == spec.sections, "attention")
        scores = self._vector(sinks, spec.heads, Role.BIAS, split=Split.HEADS) if sinks else None
        return self._add(ops.Attention(spec, sinks=scores), self.concat(*qkv))

    def shared_attention(self, q: Value, source: int) -> Value:
        """Over the keys and values of an earlier layer."""
        spec = Graph(self._nodes).specs[source]
        _require(q.width == spec.sections[0], "attention")
        return self._add(ops.Attention(spec, source=source), q)

    def convolve(
        self,
        x: Value,
        modules: Sequence[Module],
        sections: tuple[int, ...],
        head_sizes: tuple[int, ...],
        taps: int,
        bias: bool,
        silu: bool = True,
    ) -> Value:
        """Sections and heads are those of `x`, by which ranks share it."""

        def wide(counts: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(taps * each for each in counts)

        _require(sum(sections) == x.width and taps > 1, "a convolution")
        flat = [
            each if isinstance(each, str) else (each[0], each[1]._replace(sizes=wide(each[1][0])))
            for each in modules
        ]
        vector = partial(self._weight, split=Split.HEADS)
        weight = vector(flat, wide(sections), Role.NORM, head_size=wide(head_sizes), taps=taps)
        shift = vector(modules, sections, Role.BIAS, head_size=head_sizes) if bias else None
        return self._add(ops.Convolution(weight, shift, silu), x)

    def recur(self, qkv: Value, gates: Value, spec: RecurrenceSpec, module: str) -> Value:
        """With a gate for each head it is Mamba-2, and with two the gated delta rule."""
        delta = gates.width == 2 * spec.heads
        _require(qkv.width == sum(spec.sections) and gates.width == spec.heads << delta, "a state")
        a_log, dt_bias, skip = (
            self._vector(f"{module}.{each}", spec.heads, Role.BIAS, split=Split.HEADS)
            for each in ("A_log", "dt_bias", "D")
        )
        return self._add(ops.Recurrence(spec, a_log, dt_bias, None if delta else skip), qkv, gates)

    def rope(self, x: Value, rope: Rope | None) -> Value:
        return self._add(rope, x) if rope else x

    def activate(self, x: Value, function: Activation, gated: bool = False) -> Value:
        _require(not gated or x.width % 2 == 0, "a gate")
        return self._add(ops.Activate(function, gated), x)

    def softcap(self, x: Value, cap: float | None) -> Value:
        return self._add(ops.Softcap(cap), x) if cap else x

    def tanh(self, x: Value) -> Value:
        return self.softcap(x, 1.0)

    def scale_by_weight(self, x: Value, tensor: str, head_size: int | None = None) -> Value:
        """By one value or, if `x` is heads of this size, by one for each column."""
        by_column: dict[str, Any] = {"rows": x.width, "split": Split.HEADS, "head_size": head_size}
        weight = self._vector(tensor, **by_column) if head_size else self._vector(tensor, 1)
        return self._add(ops.ScaleByWeight(weight), x)

    def sigmoid_gate(self, x: Value, gate: Value) -> Value:
        _require(gate.width in (1, x.width), "a gate")
        return self._add(ops.SigmoidGate(), x, gate)

    def scale_by_position(self, x: Value, beta: float, period: int) -> Value:
        return self._add(ops.ScaleByPosition(beta, period), x)

    def split(self, x: Value, sections: tuple[int, ...]) -> list[Value]:
        _require(sum(sections) == x.width, "a split")
        return [self._add(ops.Slice(sections, index), x) for index in range(len(sections))]

    def layer_share(self, x: Value, width: int) -> Value:
        """This layer's columns, of a value that has so many for each layer."""
        _require(x.width > self._layer * width and not x.width % width, "a split")
        return self._add(ops.Slice((width,) * (x.width // width), self._layer), x)

    def concat(self, *values: Value) -> Value:
        return self._add(ops.Concat(), *values)

    def elementwise(self, op: Op, *values: Value) -> Value:
        _require(len({each.width for each in values}) == 1, type(op).__name__)
        return self._add(op, *values)

    def head(self, result: Value) -> Graph:
        """A graph that need have no layers, as a pooler's."""
        return Graph(self._nodes[: result.id + 1]).pruned()

    def finish(self, logits: Value) -> Graph:
        graph = self.head(logits)
        *parts, head = (Graph(nodes) for _, nodes in groupby(graph, lambda node: node.layer))
        for layer, (before, part) in enumerate(pairwise([*parts, head])):
            kinds = [type(node.op) for node in part]
            if part is head:
                sound = not set(kinds) & set(ops.NEED_EVERY_ROW)
            else:
                sound = kinds.count(ops.Attention) < 2 and part.output.width == before.output.width
                sound &= kinds.count(ops.Recurrence) <= kinds.count(ops.Convolution) < 2
            early = {node.id for node in parts[0]} if part is not head else set()
            sound &= before.output.id in part.given and early >= {*part.given} - {before.output.id}
            if not sound or part.output.layer != layer:
                raise ValueError(f"layer {layer} or the head breaks the rules of Builder.layers")
        if not graph.specs or BEFORE_LAYERS in graph.specs:
            raise ValueError("a model needs attention, and only within its layers")
        if len(set(graph.states.values())) > 1:
            raise ValueError("the recurrent layers must have states of one shape")
        return graph

    def _add(self, op: Op, *inputs: Value) -> Value:
        width = ops.width_of(op, [each.width for each in inputs])
        ids = tuple(each.id for each in inputs)
        self._nodes.append(Node(len(self._nodes), op, ids, width, self._layer))
        return Value(self, len(self._nodes) - 1, width)

    @property
    def _own(self) -> int | None:
        """The layer that a weight belongs to."""
        return self._layer if self._prefix else None

    def _affine(
        self,
        modules: Sequence[Module],
        sections: tuple[int, ...],
        role: Role,
        columns: int,
        bias: bool,
        **settings: Any,
    ) -> tuple[Weight, Weight | None]:
        split = _SPLITS.get(role)
        weight = self._weight(modules, sections, role, columns, split=split, **settings)
        if not bias:
            return weight, None
        split = None if split is Split.COLUMNS else split  # it is added to the ranks' sum
        return weight, self._weight(modules, sections, Role.BIAS, split=split, **settings)

    def _vector(self, tensor: str, rows: int, role: Role = Role.NORM, **settings: Any) -> Weight:
        parts = (Part(self._prefix + tensor, rows),)
        return Weight(tensor, parts, None, self._own, role, **settings)

    def _weight(
        self,
        modules: Sequence[Module],
        sections: tuple[int, ...],
        role: Role,
        columns: int | None = None,
        parameter: str = "weight",
        **settings: Any,
    ) -> Weight:
        def part(module: Module, rows: int) -> Part:
            name, cut = (module, None) if isinstance(module, str) else module
            suffix = "bias" if role is Role.BIAS else parameter
            return Part(f"{self._prefix}{name}.{suffix}", rows, cut=cut)

        parts = tuple(map(part, modules, sections if modules[1:] else (sum(sections),)))
        name = parts[0].key.removeprefix(self._prefix)
        return Weight(name, parts, columns, self._own, role, sections=sections, **settings)


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"the shapes of {what} do not match")
