"""The operations, as a recording: the model runs through them once, and C++ replays the result."""

from typing import Any

from octavo.backends.cpu import layout
from octavo.backends.cpu.kernels import allocate
from octavo.spec.config import Activation
from octavo.spec.model import Tensor
from octavo.spec.plan import Plan


class Recorder:
    def __init__(self, native: Any, program: Any, plan: Plan) -> None:
        self._native = native
        self._program = program
        self._plan = plan
        self._epsilon = plan.config.norm_epsilon
        self._buffers: dict[tuple[str, int, bool], Tensor] = {}
        self._angles: Tensor | None = None
        self._attentions_left = plan.config.layers

    def embed(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        config = self._plan.config
        if config.rotary:
            self._angles = self._buffer("angles", config.head_size)
            self._program.angles(config.rotary.frequencies, config.rotary.scale, self._angles)
        out = self._buffer("residual", config.hidden_size)
        self._program.embed(tokens, positions, out)
        return out

    def norm(self, x: Tensor, gain: Tensor, bias: Tensor | None = None) -> Tensor:
        out = self._buffer("norm", x.width, operand=True)
        self._program.norm(x, gain, bias, self._epsilon, out)
        return out

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        out = self._buffer("linear", weight.results)
        self._program.linear(x, weight, bias, out)
        return out

    def attend(
        self,
        qkv: Tensor,
        cache: Tensor,
        scale: float,
        window: int | None = None,
        q_gain: Tensor | None = None,
        k_gain: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        config, last = self._plan.config, self._attentions_left == 1
        out = self._buffer("attend", config.heads * config.head_size, operand=True)
        self._program.attend(
            qkv, cache, scale, window, q_gain, k_gain, self._epsilon, self._angles, last, out
        )
        self._attentions_left -= 1
        return self.select(out) if last else out, cache

    def expand(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, gated: bool
    ) -> Tensor:
        out = self._buffer("expand", weight.results, operand=True)
        self._program.expand(x, weight, bias, self._native.Activation[activation.name], out)
        return out

    def project(self, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor) -> Tensor:
        if self._picked_only:
            residual = self.select(residual)
        self._program.linear(x, weight, bias, residual, add=True)
        return residual

    def select(self, x: Tensor) -> Tensor:
        role = next(role for (role, _, _), buffer in self._buffers.items() if buffer is x)
        out = self._buffer(role, x.width, isinstance(x, self._native.Operand))
        if out is not x:
            self._program.select(x, out)
        return out

    def logits(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.linear(x, weight)

    @property
    def _picked_only(self) -> bool:
        """After the last attention no row affects another, so only the picked ones go on."""
        return not self._attentions_left

    def _buffer(self, role: str, width: int, operand: bool = False) -> Tensor:
        key, plan, native = (role, width, self._picked_only), self._plan, self._native
        if key not in self._buffers:
            rows = plan.max_num_batched_tokens
            if self._picked_only:
                rows = layout.picked_rows(rows, plan.max_num_seqs)
            shape = (allocate(layout.buffer_bytes(rows, width)), rows, width)
            dtype = native.Encoding[plan.dtype.name]
            self._buffers[key] = native.Operand(*shape, dtype) if operand else native.Rows(*shape)
        return self._buffers[key]
