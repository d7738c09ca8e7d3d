"""Records a graph as kernels on fixed buffers. C++ replays them for each step."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, cast

import numpy as np

from octavo.backends.cpu import layout, lowering
from octavo.backends.cpu.kernels import allocate
from octavo.graph.liveness import run
from octavo.spec import ops
from octavo.spec.cache import StateGroup
from octavo.spec.graph import Graph, Node
from octavo.spec.plan import Plan
from octavo.spec.rank import Communicator, Rank
from octavo.spec.weights import Role, Split, Tensor, Weight


class Recorder:
    def __init__(
        self,
        native: Any,
        program: Any,
        plan: Plan,
        rank: Rank,
        weights: Mapping[tuple[int | None, str], Tensor],
        sites: Mapping[str, Any],
    ) -> None:
        self._native, self._program, self._plan, self._rank = native, program, plan, rank
        self._weights, self._sites = weights, sites
        self._communicator = cast(Communicator, rank.communicator)
        self._buffers: dict[Hashable, Tensor] = {}
        self._arrays: dict[int, np.ndarray] = {}

    def record(
        self, graph: Graph, caches: Mapping[int, Tensor], states: Mapping[int, list[Tensor]]
    ) -> np.ndarray:
        """Returns a view of the logits, which only the last stage of a model with a head has."""
        self._places, self._caches, self._states = lowering.buffers(graph), caches, states
        self._body_end = [node.id for node in graph if not self._places[node.id][0].selected][-1]
        self._head, self._copied = graph.head, lowering.norms_with_copies(graph)
        for rope in graph.ropes:
            self._program.angles(rope.frequencies, rope.scale, self._angles(rope))
        out = run(graph, self._record)
        if not self._rank.last:
            self._call(self._communicator.send, out)
        elif graph.head:
            self._program.sample(out)
            return self._arrays[id(out)][:, : out.width]
        else:
            self._program.hidden(out)
        return np.zeros((0, self._plan.config.vocab_size), np.float32)

    def _record(self, node: Node, x: Tensor = None, *others: Tensor) -> Tensor:
        native, program, w = self._native, self._program, self._weight
        (kind, _), out = self._places[node.id], self._place(node)
        match op := node.op:
            case ops.Embed(weight) if weight.role is Role.POSITIONS:
                program.embed_positions(w(weight), out)
            case ops.Embed(weight) if weight.role is Role.TOKEN_TYPES:
                program.embed_types(w(weight), out)
            case ops.Embed(weight, lora):
                first, site = self._rank.tensor * weight.rows, lora and self._sites[lora.site]
                program.embed(w(weight), out, first, self._plan.config.vocab_size, site)
            case ops.Input():
                program.input(out)
            case ops.Norm(weight, bias, epsilon) if node.id in self._copied:
                operand = self._place(self._copied[node.id])
                program.norm(x, w(weight), w(bias), epsilon, operand, out)
            case ops.Norm(weight, bias, epsilon):
                rest = () if kind.operand else (weight.rows, *others)
                program.norm(x, w(weight), w(bias), epsilon, out, *rest)
            case ops.Matmul(lora=lora):
                if node is self._head:
                    program.hidden(x)
                if lora:
                    program.adapt(x, self._sites[lora.site])
                self._matmul(op, self._staged(x, w(op.weight), kind.selected), bool(others), out)
            case ops.HeadMatmul(weight):
                program.multiply_heads(x, w(weight), out)
            case ops.Convolution(weight, bias, silu):
                history = self._states[node.layer][0]
                program.convolve(x, w(weight), weight.taps, w(bias), silu, history, out)
            case ops.Recurrence(spec, a_log, dt_bias, skip):
                dtype = native.Encoding[cast(StateGroup, self._plan.states).dtype.name]
                vectors, matrices = map(w, (a_log, dt_bias, skip)), self._states[node.layer][1]
                program.recur(x, *others, spec, *vectors, dtype, matrices, out)
            case ops.Route(_, sigmoid, normalize, scale, groups, kept, bias, scales):
                program.route(x, sigmoid, normalize, scale, groups, kept, w(bias), w(scales), out)
            case ops.Experts():
                self._mix(op, x, others[0], kind.selected, out)
            case ops.Attention():
                self._attend(op, node, x, out)
            case ops.Activate(function):
                program.activate(native.Activation[function.name], x, out)
            case ops.Rope():
                program.rope(x, self._angles(op), op.interleaved, op.head_size, out)
            case ops.Add() | ops.Mul():
                program.map(native.Arithmetic[type(op).__name__.upper()], x, *others, 0, out)
            case ops.Scale(constant) | ops.Softcap(constant):
                program.map(native.Arithmetic[type(op).__name__.upper()], x, x, constant, out)
            case ops.ScaleByWeight(weight) if weight.rows > 1:
                program.scale_columns(x, w(weight), out)
            case ops.ScaleByWeight(weight):
                program.map(native.Arithmetic.SCALE, x, x, float(w(weight)[0]), out)
            case ops.SigmoidGate():
                program.map(native.Arithmetic.SIGMOID_GATE, x, *others, 0, out)
            case ops.ScaleByPosition(beta, period):
                program.scale_by_position(x, beta, period, out)
            case ops.Slice():
                program.concat([(x, op.columns.start, node.width)], out)
            case ops.Concat():
                program.concat([(each, 0, each.width) for each in (x, *others)], out)
            case ops.MeanSquare(share):
                program.mean_square(x, share, out)
            case ops.Convert() if node not in self._copied.values():
                program.convert(x, out)
            case ops.Select():
                program.select(x, out)
            case ops.AllReduce():
                self._call(self._communicator.reduce, out)
            case ops.AllGather():
                self._gather(x, out)
            case ops.Receive():
                self._call(self._communicator.receive, out)
        return out

    def _matmul(self, op: ops.Matmul, x: Tensor, adds: bool, out: Tensor) -> None:
        weight, bias = self._weight(op.weight), self._weight(op.bias)
        if op.activation:
            function = self._native.Activation[op.activation.function.name]
            self._program.expand(x, weight, bias, function, out)
        elif op.weight.split is Split.COLUMNS and self._rank.tensor:
            self._program.linear(x, weight, None, out)
        else:
            self._program.linear(x, weight, bias, out, adds)

    def _mix(self, op: ops.Experts, x: Tensor, routes: Tensor, selected: bool, out: Tensor) -> None:
        w, function = self._weight, self._native.Activation[op.activation.function.name]
        key = "results", op.top, out.width, selected
        self._program.mix(
            *(x, routes, w(op.up), w(op.up_bias), function, op.activation.limit or 0, w(op.down)),
            None if self._rank.tensor else w(op.down_bias),
            *(self._buffer(key, out.width, selected, each=op.top), out),
        )

    def _attend(self, op: ops.Attention, node: Node, qkv: Tensor, out: Tensor) -> None:
        spec, cache = op.spec, self._caches[node.layer if op.source is None else op.source]
        self._program.attend(
            *(qkv, cache, spec.scale, spec.window),
            *map(self._weight, op.norm_weights),
            epsilon=op.q_norm.epsilon if op.q_norm else 0,
            angles=op.rope and self._angles(op.rope),
            selected_only=self._rank.last and node.id == self._body_end,
            out=out,
            interleaved=bool(op.rope and op.rope.interleaved),
            softcap=spec.softcap or 0,
            sinks=self._weight(op.sinks),
            causal=spec.causal,
        )

    def _gather(self, own: Tensor, out: Tensor) -> None:
        share, whole, size = self._arrays[id(own)], self._arrays[id(out)], own.width
        ranks, communicator = self._plan.tensor_parallel, self._communicator
        spare = allocate(ranks * share.nbytes).view(np.float32)

        def gather(rows: int) -> None:
            shares = spare[: ranks * share[:rows].size].reshape(ranks, rows, -1)
            communicator.gather(share[:rows], shares)
            for place, each in enumerate(shares):
                to = whole[:rows, place * size : (place + 1) * size]
                to[:] = each[:, : to.shape[1]]

        self._program.call(gather)

    def _call(self, collective: Callable[[np.ndarray], None], x: Tensor) -> None:
        array = self._arrays[id(x)]
        self._program.call(lambda rows: collective(array[:rows]))

    def _weight(self, weight: Weight | None) -> Tensor:
        return weight and self._weights[weight.key]

    def _angles(self, rope: ops.Rope) -> Tensor:
        return self._buffer(rope, 2 * len(rope.frequencies), selected=False)

    def _staged(self, x: Tensor, weight: Tensor, selected: bool) -> Tensor:
        if weight.staged is None:
            return x
        key = weight.staged, weight.width, selected
        out = self._buffer(key, weight.width, selected, weight.staged)
        self._program.stage(x, weight, out)
        return out

    def _place(self, node: Node) -> Tensor:
        kind, _ = place = self._places[node.id]
        operand = self._native.Encoding[self._plan.dtype.name] if kind.operand else None
        return self._buffer(place, node.width, kind.selected, operand)

    def _buffer(
        self, key: Hashable, width: int, selected: bool, operand: Any = None, each: int = 1
    ) -> Tensor:
        """Rows of float32, `each` for a token, or, given its type, a matmul's operand."""
        if key not in self._buffers:
            rows = self._plan.max_num_batched_tokens
            if selected:
                rows = layout.logits_rows(rows, self._plan.max_num_seqs)
            rows *= each
            memory = allocate(layout.buffer_bytes(rows, width))
            if operand is None:
                self._buffers[key] = out = self._native.Rows(memory, rows, width)
                stride = layout.round_up(width, layout.PANEL)
                self._arrays[id(out)] = memory.view(np.float32).reshape(-1, stride)[:rows]
            else:
                self._buffers[key] = self._native.Operand(memory, rows, width, operand)
        return self._buffers[key]
