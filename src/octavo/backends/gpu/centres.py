"""The tables with which kernels centre and balance keys. `kernels/centres.py` describes them."""

from typing import NamedTuple

import numpy as np
import torch

from octavo.backends.arrays import padded_statistics
from octavo.backends.gpu import layout
from octavo.backends.gpu.runtime import Runtime
from octavo.spec.formats import CENTRED_TOKENS
from octavo.spec.layers import LayerSpec
from octavo.spec.ops import Rope
from octavo.spec.plan import Plan
from octavo.spec.weights import Tensor


class Centring(NamedTuple):
    statistics: Tensor = None
    angles: Tensor = None
    rope: Rope | None = None


class Centres:
    def __init__(self, runtime: Runtime, plan: Plan, tensor: int) -> None:
        self._device, self._plan, self._tensor = runtime.device, plan, tensor
        self._angles: dict[Rope, Tensor] = {}

    def of(self, layer: int, spec: LayerSpec) -> Centring:
        """The format alone decides what is there: kernels are compiled before any statistics."""
        plan, size = self._plan, spec.head_size
        if not plan.centres(layer):
            return Centring()
        found = plan.statistics(layer, self._tensor)
        both = padded_statistics(found, spec.kv_heads, layout.padded(size))
        rope = plan.config.graph.key_rope(layer)
        rope = rope if rope and rope.head_size == size else None
        angles = self._angles_of(rope or Rope(size, ()))
        return Centring(torch.tensor(both, device=self._device), angles, rope)

    def _angles_of(self, rope: Rope) -> Tensor:
        if rope not in self._angles:
            end = self._plan.max_model_len + self._plan.draft_tokens
            positions = np.arange(0, end, CENTRED_TOKENS, dtype=np.float32)
            radians = positions[:, None] * np.array(rope.frequencies, np.float32)
            rows = np.ones((len(positions), layout.padded(rope.head_size)), np.float32)
            first, second = rope.pairs
            rows[:, first], rows[:, second] = np.cos(radians), np.sin(radians)
            self._angles[rope] = torch.tensor(rows, device=self._device)
        return self._angles[rope]
