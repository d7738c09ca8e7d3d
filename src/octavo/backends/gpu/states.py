"""A layer's recurrent states, and the launches that advance them."""

from collections.abc import Iterator
from typing import cast

import torch
from triton import cdiv

from octavo.backends.gpu import layout
from octavo.backends.gpu.kernels import recurrence
from octavo.backends.gpu.packing import StepInputs
from octavo.backends.gpu.runtime import TORCH_TYPES, Runtime
from octavo.spec import ops
from octavo.spec.cache import StateGroup
from octavo.spec.layers import RecurrenceSpec, StateSpec
from octavo.spec.plan import Plan
from octavo.spec.weights import Tensor

_CHUNK = 16  # tokens, which the kernel's chunks are written for
_CELLS = 4096  # of a state, for a program


class LayerStates:
    def __init__(self, runtime: Runtime, plan: Plan, spec: StateSpec) -> None:
        group = cast(StateGroup, plan.states)
        heads, _, keys, values = spec.recurrence or (0, 0, 0, 0)
        self._runtime, dtype = runtime, TORCH_TYPES[group.dtype]
        self._history = runtime.empty(group.slots, spec.history, spec.channels).zero_()
        self._matrices = runtime.empty(group.slots, heads, values, keys, dtype=dtype).zero_()
        self._precision = layout.state_precision(plan.dtype, plan.device)

    @property
    def arrays(self) -> tuple[Tensor, Tensor]:
        return self._history, self._matrices

    def convolve(
        self, step: StepInputs, op: ops.Convolution, x: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        out = torch.empty_like(x)
        for items, tokens in _kinds(step):
            columns = 512 if tokens == 1 else 64
            self._runtime.launch(
                recurrence.convolve,
                (len(items), cdiv(x.shape[1], columns)),
                *(x, weight, bias, self._history, items, out),
                size=x.shape[1],
                taps=op.weight.taps,
                silu=op.silu,
                tokens=tokens,
                columns=columns,
            )
        return out

    def recur(self, step: StepInputs, spec: RecurrenceSpec, qkv: Tensor, *others: Tensor) -> Tensor:
        """`others` are the gates and the operation's weights."""
        out, keys = self._runtime.empty(len(qkv), spec.sections[2]), layout.padded(spec.key_size)
        values = min(layout.padded(spec.value_size), _CELLS // keys)
        for items, tokens in _kinds(step):
            self._runtime.launch(
                recurrence.recur,
                (len(items), spec.heads, cdiv(spec.value_size, values)),
                *(qkv, *others, self._matrices, items, out),
                **spec._asdict(),
                tokens=tokens,
                keys=keys,
                values=values,
                precision=self._precision,
                num_stages=1,
            )
        return out


def _kinds(step: StepInputs) -> Iterator[tuple[Tensor, int]]:
    """Decodes and longer segments have a kernel each. With the tokens that it takes at a time."""
    return (each for each in zip(step.states, (1, _CHUNK), strict=True) if len(each[0]))
