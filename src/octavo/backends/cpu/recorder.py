"""The operations, as a recording: the model runs through them once, and C++ replays the result."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from octavo.backends.cpu import layout
from octavo.backends.cpu.kernels import allocate
from octavo.spec.config import Activation
from octavo.spec.model import Tensor
from octavo.spec.plan import Plan
from octavo.spec.rank import Communicator, Rank


class Recorder:
    def __init__(self, native: Any, program: Any, plan: Plan, rank: Rank) -> None:
        self._native = native
        self._program = program
        self._plan, self._rank, self._config = plan, rank, rank.config
        self._dtype = native.Encoding[plan.dtype.name]
        self._epsilon = plan.config.norm_epsilon
        self._buffers: dict[tuple[str, int, bool], Tensor] = {}
        self._arrays: dict[int, np.ndarray] = {}
        self._attentions_left = plan.config.layers - rank.layers.start
        self._angles: Tensor | None = None
        if rope := plan.config.rope:
            self._angles = self._buffer("angles", plan.config.head_size)
            program.angles(rope.frequencies, rope.scale, self._angles)

    def array(self, rows: Tensor) -> np.ndarray:
        """A view of a float32 buffer, with its padding."""
        return self._arrays[id(rows)]

    def embed(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        out, place = self._buffer("residual", self._config.hidden_size), self._rank.tensor
        first, vocab = place * self._config.vocab_size, self._plan.config.vocab_size
        self._program.embed(tokens, None if place else positions, out, first, vocab)
        return self._reduced(out)

    def receive(self) -> Tensor:
        out = self._buffer("residual", self._config.hidden_size)
        self._call(self._communicator.receive, out)
        return out

    def send(self, x: Tensor) -> None:
        self._call(self._communicator.send, x)

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        out = self._buffer("norm", x.width, self._dtype)
        self._program.norm(x, weight, bias, self._epsilon, out)
        return out

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        out = self._buffer("linear", weight.results)
        self._program.linear(self._staged(x, weight), weight, bias, out)
        return out

    def attend(
        self,
        qkv: Tensor,
        cache: Tensor,
        scale: float,
        window: int | None = None,
        q_norm: Tensor | None = None,
        k_norm: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        config, last = self._config, self._attentions_left == 1
        out = self._buffer("attend", config.heads * config.head_size, self._dtype)
        self._program.attend(
            qkv, cache, scale, window, q_norm, k_norm, self._epsilon, self._angles, last, out
        )
        self._attentions_left -= 1
        return self.select(out) if last else out, cache

    def expand(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, gated: bool
    ) -> Tensor:
        out = self._buffer("expand", weight.results, self._dtype)
        kind = self._native.Activation[activation.name]
        self._program.expand(self._staged(x, weight), weight, bias, kind, out)
        return out

    def project(self, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor) -> Tensor:
        if self._selected_only:
            residual = self.select(residual)
        adds = self._rank.tensor == 0  # the others' matmuls join the residual as they are reduced
        self._program.linear(
            self._staged(x, weight), weight, bias if adds else None, residual, adds
        )
        return self._reduced(residual)

    def select(self, x: Tensor) -> Tensor:
        role = next(role for (role, _, _), buffer in self._buffers.items() if buffer is x)
        out = self._buffer(
            role, x.width, self._dtype if isinstance(x, self._native.Operand) else None
        )
        if out is not x:
            self._program.select(x, out)
        return out

    def logits(self, x: Tensor, weight: Tensor) -> Tensor:
        own, ranks = self.linear(x, weight), self._plan.tensor_parallel
        if ranks == 1:
            return own
        out = self._buffer("logits", self._plan.config.vocab_size)
        share, whole, size, communicator = (
            self.array(own),
            self.array(out),
            own.width,
            self._communicator,
        )
        spare = allocate(ranks * share.nbytes).view(np.float32)

        def gather(rows: int) -> None:
            shares = spare[: ranks * share[:rows].size].reshape(ranks, rows, -1)
            communicator.gather(share[:rows], shares)
            for place, each in enumerate(shares):
                to = whole[:rows, place * size : (place + 1) * size]
                to[:] = each[:, : to.shape[1]]

        self._program.call(gather)
        return out

    @property
    def _selected_only(self) -> bool:
        """After the last attention no row affects another, so only the selected ones go on."""
        return not self._attentions_left

    @property
    def _communicator(self) -> Communicator:
        return cast(Communicator, self._rank.communicator)

    def _call(self, collective: Callable[[np.ndarray], None], x: Tensor) -> None:
        array = self.array(x)
        self._program.call(lambda rows: collective(array[:rows]))

    def _reduced(self, x: Tensor) -> Tensor:
        if self._plan.tensor_parallel > 1:
            self._call(self._communicator.reduce, x)
        return x

    def _staged(self, x: Tensor, weight: Tensor) -> Tensor:
        if weight.staged is None:
            return x
        out = self._buffer(weight.staged.name, weight.width, weight.staged)
        self._program.stage(x, weight, out)
        return out

    def _buffer(self, role: str, width: int, operand: Any = None) -> Tensor:
        """Rows of float32 or, given its type, a matmul's operand."""
        key, plan, native = (role, width, self._selected_only), self._plan, self._native
        if key not in self._buffers:
            rows = plan.max_num_batched_tokens
            if self._selected_only:
                rows = layout.logits_rows(rows, plan.max_num_seqs)
            memory = allocate(layout.buffer_bytes(rows, width))
            if operand is None:
                self._buffers[key] = out = native.Rows(memory, rows, width)
                stride = layout.round_up(width, layout.PANEL)
                self._arrays[id(out)] = memory.view(np.float32).reshape(-1, stride)[:rows]
            else:
                self._buffers[key] = native.Operand(memory, rows, width, operand)
        return self._buffers[key]
