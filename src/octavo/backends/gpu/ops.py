"""The operations of one step. Matmuls take the model's dtype; the residual stream is float32."""

from typing import NamedTuple

import torch
from triton import cdiv

from octavo import models
from octavo.backends.gpu import layout
from octavo.backends.gpu.cache import LayerCache, QKTransform
from octavo.backends.gpu.kernels import rows
from octavo.backends.gpu.packing import StepInputs
from octavo.backends.gpu.runtime import TORCH_TYPES, Runtime
from octavo.backends.gpu.weights import Matrix
from octavo.spec.config import Activation
from octavo.spec.model import Tensor
from octavo.spec.plan import Plan
from octavo.spec.rank import Rank

_ELEMENTS = 2048  # for a program of the norm and the gate


class Stream(NamedTuple):
    """The residual stream, with what the next norm will do to it as it reads it."""

    x: Tensor
    addend: Tensor = None
    bias: Tensor = None
    logits_indices: Tensor = None


class Model:
    """A rank's share of a model, and all else that lasts from step to step."""

    def __init__(self, runtime: Runtime, plan: Plan, rank: Rank) -> None:
        self.runtime, self.plan, self.rank = runtime, plan, rank
        self.weights: dict[int | None, dict[str, Tensor]] = {}
        self.caches: list[LayerCache] = []
        self.communicator = (
            rank.communicator if plan.tensor_parallel > 1 else None
        )  # of its tensor group
        self.drawn = runtime.empty(plan.max_num_batched_tokens, dtype=torch.int32).zero_()
        self.head: Matrix  # known once a step has run
        frequencies = rank.config.rope.frequencies if rank.config.rope else ()
        self.frequencies = torch.tensor(frequencies, dtype=torch.float32, device=runtime.device)

    def forward(
        self, step: StepInputs, incoming: Tensor | None, seen: list[Tensor] | None = None
    ) -> Tensor:
        """The selected rows, normed for `logits`; or the residual stream, for the next stage."""
        ops = GpuOps(self, step, incoming, seen)
        selected = models.forward_stage(ops, self.rank, self.weights, self.caches)
        return selected if self.rank.last else ops.outgoing

    def logits(self, selected: Tensor) -> Tensor:
        own = self.head.times(selected)
        if self.communicator is None:
            return own
        shares = self.runtime.empty(self.plan.tensor_parallel, *own.shape)
        self.communicator.gather(own, shares)
        whole = shares.transpose(0, 1).reshape(len(own), -1)
        return whole[:, : self.plan.config.vocab_size].contiguous()


class GpuOps:
    def __init__(
        self, model: Model, step: StepInputs, incoming: Tensor | None, seen: list[Tensor] | None
    ) -> None:
        self._model, self._step, self._incoming, self._seen = model, step, incoming, seen
        self._runtime, self._config = model.runtime, model.rank.config
        self._dtype = TORCH_TYPES[model.plan.dtype]
        self._cos = self._sin = self.outgoing = None
        if rope := self._config.rope:
            angles = step.positions[:, None] * model.frequencies
            self._cos, self._sin = angles.cos(), angles.sin()
            if rope.scale != 1:
                self._cos, self._sin = self._cos * rope.scale, self._sin * rope.scale

    def embed(self, tokens: Matrix, positions: Matrix | None = None) -> Stream:
        step, drawn = self._step, self._model.drawn
        first = self._model.rank.tensor * tokens.shape.outputs
        x = self._reduced(tokens.look_up(step.tokens, drawn, first))
        return Stream(x, positions and positions.look_up(step.positions, drawn))

    def norm(self, x: Stream, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        count, size = (
            len(x.x if x.logits_indices is None else x.logits_indices),
            self._config.hidden_size,
        )
        out = self._runtime.empty(count, size, dtype=self._dtype)
        padded = layout.power_of_two(size)
        some = max(_ELEMENTS // padded, 1)
        if count:
            self._runtime.launch(
                rows.norm,
                (cdiv(count, some),),
                *(*x, weight, bias, out, count),
                size=size,
                epsilon=self._config.norm_epsilon,
                rows=some,
                padded=padded,
                num_warps=min(some * padded // 512, 16),
            )
        return out

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        return weight.times(x) if bias is None else weight.times(x).add_(bias)

    def attend(
        self,
        qkv: Tensor,
        cache: LayerCache,
        scale: float,
        window: int | None = None,
        q_norm: Tensor | None = None,
        k_norm: Tensor | None = None,
    ) -> tuple[Tensor, LayerCache]:
        seen = None
        if self._seen is not None:
            seen = torch.empty_like(qkv)
            self._seen.append(seen.view(len(qkv), -1, self._config.head_size))
        transform = QKTransform(self._cos, self._sin, q_norm, k_norm)
        queries = cache.write(self._step, qkv, transform, scale, seen)
        return cache.attend(self._step, queries, window), cache

    def expand(
        self, x: Tensor, weight: Matrix, bias: Tensor | None, activation: Activation, gated: bool
    ) -> Tensor:
        wide = weight.times(x, self._dtype)
        count, size = len(x), weight.shape.outputs // (1 + gated)
        out = self._runtime.empty(count, size, dtype=self._dtype)
        columns = min(layout.power_of_two(size), _ELEMENTS)
        some = _ELEMENTS // columns
        self._runtime.launch(
            rows.gate,
            (cdiv(count, some), cdiv(size, columns)),
            *(wide, bias, out, count),
            size=size,
            activation=activation.value,
            gated=gated,
            rows=some,
            columns=columns,
        )
        return out

    def project(self, x: Tensor, weight: Matrix, bias: Tensor | None, residual: Stream) -> Stream:
        # `x` comes from a norm of the residual, which has made its last addition by now.
        return Stream(residual.x, self._reduced(weight.times(x)), bias)

    def select(self, x: Stream) -> Stream:
        return x._replace(logits_indices=self._step.logits_indices)

    def logits(self, x: Tensor, weight: Matrix) -> Tensor:
        """Leaves the matmul to `Model.logits`, which takes a few rows at a time."""
        self._model.head = weight
        return x

    def receive(self) -> Stream:
        return Stream(torch.clone(self._incoming))

    def send(self, x: Stream) -> None:
        total = x.x + x.addend
        self.outgoing = total if x.bias is None else total.add_(x.bias)

    def _reduced(self, x: Tensor) -> Tensor:
        if self._model.communicator is not None:
            self._model.communicator.reduce(x)
        return x
