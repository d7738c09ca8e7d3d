"""The memory of the KV cache and of recurrent states. `native/cache.h` describes the layout."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from octavo.backends import sizes
from octavo.backends.arrays import padded_statistics
from octavo.backends.cpu import layout
from octavo.backends.cpu.kernels import allocate
from octavo.spec.cache import StateGroup
from octavo.spec.formats import CENTRED_TOKENS, layer_of
from octavo.spec.graph import Graph
from octavo.spec.ops import Rope
from octavo.spec.plan import Plan
from octavo.spec.rank import Rank
from octavo.spec.weights import Tensor

_SHELF = 64  # blocks


class Cache:
    def __init__(self, native: Any, plan: Plan, rank: Rank, graph: Graph) -> None:
        self._native, self._plan, self._rank, self._specs = native, plan, rank, graph.specs
        self._places, self._blocks = sizes.arrange_plan(plan, graph.specs, layout), plan.blocks + 1
        # Each region starts on a huge page, or its first blocks would touch two.
        self.memory = [allocate(self._blocks * size) for size in self._places.regions]
        self._angles: dict[Rope | None, Tensor] = {None: None}
        self.layers = {layer: self._layer(layer, at) for at, layer in enumerate(graph.specs)}
        self.states: dict[int, list[Tensor]] = {}  # for the convolution, and any recurrence
        self._slots = np.zeros((plan.states.slots if plan.states else 0, 0), np.uint8)
        if plan.states and graph.states:
            self._add_states(plan.states, graph)

    def read(self, blocks: Sequence[int], slots: Sequence[int]) -> list[bytes]:
        """Straight from views: new memory for a copy between would take as long again."""
        parts = [(runs, at.tolist()) for runs, at, _ in self._runs(blocks)]
        views = ([runs[row] for runs, at in parts for row in at[i]] for i in range(len(blocks)))
        copies = list(map(b"".join, views))
        return copies + [self._slots[slot].tobytes() for slot in slots]

    def write(self, blocks: Mapping[int, bytes], slots: Mapping[int, bytes]) -> None:
        rest = np.frombuffer(b"".join(blocks.values()), np.uint8)
        rest = rest.reshape(len(blocks), self._places.block_bytes)
        for runs, at, size in self._runs(list(blocks)):
            runs[at], rest = rest[:, :size].reshape(*at.shape, runs.shape[1]), rest[:, size:]
        for slot, data in slots.items():
            self._slots[slot] = np.frombuffer(data, np.uint8)

    def _runs(self, blocks: Sequence[int]) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
        """Each region as rows, which of them these blocks have, and a block's bytes in it."""
        places, block = self._places, np.array(blocks, np.int64)[:, None]
        first = block - block % _SHELF
        width = np.minimum(self._blocks - first, _SHELF)
        counts = [spec.kv_heads for spec in self._specs.values()] if places.lone else [1]
        for memory, size, heads in zip(self.memory, places.regions, counts, strict=False):
            at = first * heads + np.arange(heads) * width + block % _SHELF
            yield memory.reshape(self._blocks * heads, size // heads), at, size

    def _layer(self, layer: int, region: int) -> Tensor:
        plan, spec = self._plan, self._specs[layer]
        own, *fine = (self._part(each, region) for each in plan.kv_format.parts([layer]))
        if fine:
            own.refine(*fine)
        if statistics := plan.statistics(layer, self._rank.tensor):
            width = layout.round_up(spec.head_size, layout.SIDE)
            padded = padded_statistics(statistics, spec.kv_heads, width)
            rope = plan.config.graph.key_rope(layer)
            own.centre(padded.ravel(), self._centres(rope), bool(rope and rope.interleaved))
        return own

    def _part(self, part: int, region: int) -> Tensor:
        plan, places, layer = self._plan, self._places, layer_of(part)
        spec, format = self._specs[layer], plan.kv_format.parts([layer])[part]
        start, stride = places.in_bytes(part, self._blocks)
        return self._native.Cache(
            self.memory[region] if places.lone else self.memory[0][start:],
            *(self._native.Encoding[each.name] for each in (plan.dtype, *format)),
            *(plan.block_size, spec.kv_heads, spec.head_size),
            np.array(plan.scales(layer, self._rank.tensor), np.float32).ravel(),
            table=places.group_of[part],
            stride=stride,
            rope_size=spec.rope_size,
        )

    def _centres(self, rope: Rope | None) -> Tensor:
        """The cosines and sines at the positions that keys are centred for."""
        if rope and rope not in self._angles:
            positions = np.arange(0, self._plan.max_model_len, CENTRED_TOKENS, dtype=np.float32)
            angles = positions[:, None] * np.array(rope.frequencies, np.float32)
            width = 2 * len(rope.frequencies)
            memory = allocate(4 * len(positions) * layout.round_up(width, layout.PANEL))
            rows = memory.view(np.float32).reshape(len(positions), -1)
            rows[:, :width] = np.hstack([np.cos(angles), np.sin(angles)])
            self._angles[rope] = self._native.Rows(memory, len(rows), width)
        return self._angles[rope]

    def _add_states(self, group: StateGroup, graph: Graph) -> None:
        """A slot lies in one piece, and so takes no memory until it is used."""
        parts = {i: layout.state_parts(spec, group.dtype) for i, spec in graph.states.items()}
        stride, start = sum(map(sum, parts.values())), 0
        self.memory.append(memory := allocate(group.slots * stride))
        self._slots = memory.reshape(group.slots, stride)
        for layer, size in ((i, size) for i in parts for size in parts[i] if size):
            states = self._native.States(memory[start:], size, stride)
            self.states.setdefault(layer, []).append(states)
            start += size
