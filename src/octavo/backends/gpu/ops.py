"""The operations of one step. Matmuls take the model's dtype; the residual stream is float32."""

from typing import Any, cast

import numpy as np
import torch
from triton import cdiv

from octavo.backends import plain, sizes
from octavo.backends.gpu import experts, layout
from octavo.backends.gpu.adapters import Site
from octavo.backends.gpu.cache import LayerCache, QKTransform
from octavo.backends.gpu.kernels import rows
from octavo.backends.gpu.packing import StepInputs, adapter_tiles
from octavo.backends.gpu.runtime import TORCH_TYPES, Runtime
from octavo.backends.gpu.states import LayerStates
from octavo.backends.sizes import power_of_two
from octavo.graph import fusion
from octavo.graph.liveness import run
from octavo.spec import ops
from octavo.spec.graph import Node
from octavo.spec.plan import Plan
from octavo.spec.rank import Communicator, Rank
from octavo.spec.weights import Role, Split, Tensor, Weight

_ELEMENTS = 2048  # for a program of the norm and the gate


class Model:
    """A rank's share of a model, and all else that lasts from step to step."""

    def __init__(self, runtime: Runtime, plan: Plan, rank: Rank) -> None:
        self.runtime, self.plan, self.rank = runtime, plan, rank
        self.graph = graph = layout.program(plan.config, plan.tensor_parallel, rank.layers)
        self.operands, self.sums = fusion.matmul_operands(graph), fusion.adds_before_norms(graph)
        self.reduced = {node.inputs[0] for node in graph if isinstance(node.op, ops.AllReduce)}
        self.weights: dict[tuple[int | None, str], Tensor] = {}
        self.sites = {name: Site(runtime, plan.dtype, op) for name, op in graph.sites.items()}
        self.caches: dict[int, LayerCache] = {}
        self.states: dict[int, LayerStates] = {}
        self.tensor_group = rank.communicator if plan.tensor_parallel > 1 else None
        self.drawn = runtime.empty(plan.max_num_batched_tokens, dtype=torch.int32).zero_()
        self.frequencies = {
            rope: torch.tensor(rope.frequencies, dtype=torch.float32, device=runtime.device)
            for rope in graph.ropes
        }
        self._body, self._head = sizes.cut_at_logits(graph)

    def forward(
        self, step: StepInputs, incoming: Tensor | None, seen: list[Tensor] | None = None
    ) -> Tensor:
        """The selected rows' hidden states; or the residual stream, for the next stage."""
        result = run(self._body, _Step(self, step, incoming, seen))
        return result if self.rank.last else result.float()

    def logits(self, selected: Tensor, adapters: np.ndarray | None) -> Tensor:
        """Apart from the rest, so that it can take a few rows at a time. With each row's slot."""
        step = _Step(self)
        if adapters is not None and self._head.sites:
            [step.tiles] = self.runtime.upload([adapter_tiles(adapters)])
        return run(self._head, step, dict.fromkeys(self._head.given, selected))


class _Step:
    def __init__(
        self,
        model: Model,
        step: StepInputs | None = None,
        incoming: Tensor | None = None,
        seen: list[Tensor] | None = None,
    ) -> None:
        self._model, self._incoming, self._seen = model, incoming, seen
        self._step: Any = step
        self._runtime, self._dtype = model.runtime, TORCH_TYPES[model.plan.dtype]
        self.tiles: Any = step.adapters if step else ()  # of the rows that have an adapter
        self._addend = None  # that the next norm adds to its input
        self._angles = {
            rope: plain.angles(torch, rope, frequencies, step.positions)
            for rope, frequencies in model.frequencies.items()
            if step
        }

    def __call__(self, node: Node, *inputs: Tensor) -> Tensor:
        model, step, op, w = self._model, self._step, node.op, self._weight
        if isinstance(op, ops.Matmul):
            narrow = node.id in model.reduced and self._dtype is torch.bfloat16
            return self._matmul(
                op, inputs[0].to(self._dtype), self._dtype if narrow else torch.float32
            )
        if isinstance(op, ops.AllReduce):
            return self._reduce(*inputs)
        if isinstance(op, ops.Experts):
            return self._mix(op, inputs[0].to(self._dtype), inputs[1])
        if node.id in model.sums:
            x, self._addend = inputs
            return x.float()
        x, *others = [each.float() for each in inputs] or [None]
        match op:
            case ops.Embed(weight) if weight.role is Role.POSITIONS:
                return w(weight).look_up(step.positions, model.drawn)
            case ops.Embed(weight) if weight.role is Role.TOKEN_TYPES:
                return w(weight).look_up(step.token_types, model.drawn)
            case ops.Embed(weight, lora):
                wanted = step.tokens, model.drawn, model.rank.tensor * weight.rows
                x = w(weight).look_up(*wanted)
                if lora and len(self.tiles):
                    model.sites[lora.site].add_rows(x, *wanted, self.tiles)
                return x
            case ops.Input():
                return step.inputs.clone()  # a sum may be made in its place
            case ops.Norm() if fusion.is_row_norm(node):
                return self._norm(
                    op, x, self._dtype if node.id in model.operands else torch.float32
                )
            case ops.Norm(weight) if not others:
                return self._norm(op, x.view(-1, weight.rows), torch.float32).view(x.shape)
            case ops.Norm(weight, bias):
                return plain.norm(torch, op, w(weight), w(bias), x, *others)
            case ops.Attention():
                return self._attend(op, model.caches[node.layer], x)
            case ops.HeadMatmul(weight):
                matrix = w(weight).codes[0]
                return plain.by_head(torch, op, matrix, x.to(matrix.dtype)).float()
            case ops.Convolution(weight, bias):
                return model.states[node.layer].convolve(step, op, x, w(weight), w(bias))
            case ops.Recurrence(spec, a_log, dt_bias, skip):
                vectors = map(w, (a_log, dt_bias, skip))
                return model.states[node.layer].recur(step, spec, x, *others, *vectors)
            case ops.Route(bias=bias, expert_scales=scales):
                return experts.route(self._runtime, op, x, w(bias), w(scales), step.slots)
            case ops.ScaleByWeight(weight):
                return x * w(weight)
            case ops.Activate():
                return self._activate(op, x, None, torch.float32)
            case ops.Rope():
                return plain.rope(torch, op, *self._angles[op], x)
            case ops.Select():
                self.tiles = step.selected_adapters
                return x.index_select(0, step.selected)
            case ops.Receive():
                return torch.clone(self._incoming)
            case ops.AllGather():
                shares = self._runtime.empty(model.plan.tensor_parallel, *x.shape)
                cast(Communicator, model.tensor_group).gather(x, shares)
                return shares.transpose(0, 1).reshape(len(x), -1)[:, : node.width].contiguous()
        return plain.apply(torch, op, step and step.positions, x, *others)

    def _matmul(self, op: ops.Matmul, x: Tensor, dtype: Any) -> Tensor:
        def product(dtype: Any) -> Tensor:
            y = self._weight(op.weight).times(x, dtype)
            if op.lora and len(self.tiles):
                self._model.sites[op.lora.site].add_product(y, x, self.tiles)
            return y

        bias = self._weight(op.bias)
        if op.activation:
            return self._activate(op.activation, product(self._dtype), bias, self._dtype)
        if bias is None or (op.weight.split is Split.COLUMNS and self._model.rank.tensor):
            return product(dtype)
        return product(torch.float32).add_(bias)

    def _mix(self, op: ops.Experts, x: Tensor, routes: experts.Routes) -> Tensor:
        runtime, w, dtype = self._runtime, self._weight, self._dtype
        x = experts.multiply(runtime, w(op.up), w(op.up_bias), x, routes, dtype)
        x = self._activate(op.activation, x, None, dtype)
        bias = None if self._model.rank.tensor else w(op.down_bias)
        dtype = dtype if dtype is torch.bfloat16 else torch.float32  # float16 has too little range
        x = experts.multiply(runtime, w(op.down), bias, x, routes, dtype)
        return experts.combine(runtime, x, routes)

    def _reduce(self, x: Tensor) -> Tensor:
        """Rows travel in bfloat16, since a partial sum may be out of float16's range."""
        if self._dtype is not torch.float32 and x.shape[1] > 1:
            x = x.to(torch.bfloat16)
        cast(Communicator, self._model.tensor_group).reduce(x)
        return x

    def _norm(self, op: ops.Norm, x: Tensor, dtype: Any) -> Tensor:
        (count, size), addend, self._addend = x.shape, self._addend, None
        out = self._runtime.empty(count, size, dtype=dtype)
        padded = power_of_two(size)
        some = max(_ELEMENTS // padded, 1)
        if count:
            self._runtime.launch(
                rows.norm,
                (cdiv(count, some),),
                *(x, addend, self._weight(op.weight), self._weight(op.bias), out, count),
                size=size,
                epsilon=op.epsilon,
                rows=some,
                padded=padded,
                num_warps=min(some * padded // 512, 16),
            )
        return out

    def _attend(self, op: ops.Attention, cache: LayerCache, qkv: Tensor) -> Tensor:
        seen = None
        if self._seen is not None and op.source is None:
            seen = torch.empty_like(qkv)
            self._seen.append(seen.view(len(qkv), -1, op.spec.unit))
        cos, sin = self._angles[op.rope] if op.rope else (None, None)
        q_norm, k_norm = map(self._weight, op.norm_weights)
        queries = cache.write(self._step, qkv, QKTransform(cos, sin, q_norm, k_norm), seen)
        return cache.attend(self._step, queries, self._weight(op.sinks))

    def _activate(self, op: ops.Activate, wide: Tensor, bias: Tensor, dtype: Any) -> Tensor:
        count, size = len(wide), wide.shape[1] // (1 + op.gated)
        out = self._runtime.empty(count, size, dtype=dtype)
        columns = min(power_of_two(size), _ELEMENTS)
        some = _ELEMENTS // columns
        self._runtime.launch(
            rows.gate,
            (cdiv(count, some), cdiv(size, columns)),
            *(wide, bias, out, count),
            size=size,
            activation=op.function.value,
            gated=op.gated,
            limit=op.limit,
            rows=some,
            columns=columns,
        )
        return out

    def _weight(self, weight: Weight | None) -> Tensor:
        return weight and self._model.weights[weight.key]
