"""Packs LoRA adapters into their slots, and brings each one's rows together in a step."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from octavo.backends.arrays import NUMPY_TYPES
from octavo.backends.cpu import kernels, layout
from octavo.backends.cpu.layout import PANEL, SIDE, round_up
from octavo.spec import ops
from octavo.spec.adapters import Factors
from octavo.spec.batch import Batch
from octavo.spec.formats import Encoding
from octavo.spec.graph import Graph


class Slots:
    """`native/lora.h` describes the layout."""

    def __init__(self, native: Any, graph: Graph, dtype: Encoding) -> None:
        self.sites: dict[str, Any] = {}
        self._ops, self._type = graph.sites, NUMPY_TYPES[dtype]
        self._memory: dict[str, np.ndarray] = {}
        rest = kernels.allocate(layout.adapters_bytes(graph, dtype))
        for op in self._ops.values():
            if op.lora:
                (site, slots, _), shape = op.lora, layout.site_shape(op)
                own, rest = np.split(rest, [slots * layout.slot_bytes(op, dtype)])
                self._memory[site] = own.view(self._type).reshape(slots, -1)
                self.sites[site] = native.Site(
                    own, native.Encoding[dtype.name], slots, shape.inputs, shape.panels
                )

    def load(self, slot: int, factors: Mapping[str, Factors]) -> None:
        for name, site in self.sites.items():
            if name not in factors:
                site.load(slot, 0, 0, [])
                continue
            a, b, section_of = _arranged(self._ops[name], factors[name])
            site.load(slot, *a.shape[:2], section_of.tolist())
            if len(a):
                memory = self._memory[name][slot]
                a = a.reshape(-1, a.shape[2])
                memory = self._pack(a, round_up(a.shape[1], PANEL), site.paired, memory)
                self._pack(b, b.shape[1], site.paired, memory)

    def _pack(self, matrix: np.ndarray, depth: int, paired: bool, memory: np.ndarray) -> np.ndarray:
        """Returns the memory after it."""
        padded = np.zeros((round_up(len(matrix), SIDE), depth), self._type)
        padded[: len(matrix), : matrix.shape[1]] = matrix
        word = f"u{padded.itemsize << paired}"
        leaves = padded.view(word).reshape(-1, SIDE, depth >> paired).swapaxes(1, 2)
        memory[: padded.size].view(word).reshape(leaves.shape)[:] = leaves
        return memory[padded.size :]


def _arranged(op: ops.Matmul | ops.Embed, factors: Factors) -> tuple[np.ndarray, ...]:
    """A without its empty sections, B in the panels' order, and the section of each leaf of B."""
    (a, b), shape = factors, layout.site_shape(op)
    live = a.any(axis=(1, 2))
    if not live.all():
        a = a[live]
    numbers = np.where(live, live.cumsum() - 1, -1)
    if not shape.aligned:
        own = np.repeat(numbers, shape.sections)[:, None] == np.arange(len(a))
        b = (own[:, :, None] * b[:, None]).reshape(len(b), -1)
        a, numbers = a.reshape(min(len(a), 1), b.shape[1], a.shape[2]), np.zeros_like(numbers)
    if a.shape[1] % 2:
        a, b = np.pad(a, [(0, 0), (0, 1), (0, 0)]), np.pad(b, [(0, 0), (0, 1)])

    def in_panels(rows: np.ndarray, padding: int) -> np.ndarray:
        halves = rows.reshape(1 + shape.gated, len(rows) >> shape.gated, rows.shape[1])
        size = shape.panels * PANEL // len(halves)
        if size > halves.shape[1]:
            halves = np.pad(
                halves,
                [(0, 0), (0, size - halves.shape[1]), (0, 0)],
                "constant",
                constant_values=padding,
            )
        leaves = halves.reshape(len(halves), size // SIDE, SIDE, rows.shape[1]).swapaxes(0, 1)
        return leaves.reshape(shape.panels * PANEL, rows.shape[1])

    return a, in_panels(b, 0), in_panels(np.repeat(numbers, shape.sections)[:, None], -1)[::SIDE, 0]


def by_adapter(batch: Batch) -> Batch:
    """With its segments in the order of their slots, so that an adapter is read once. Logits and
    hidden states keep their order."""
    slots = batch.adapters
    if slots == sorted(slots):
        return batch
    order = sorted(range(len(slots)), key=slots.__getitem__)
    rows = np.repeat(slots, [each.length for each in batch.segments]).argsort(kind="stable")
    place = rows.argsort().tolist()

    def moved(values: list[Any], order: list[int]) -> list[Any]:
        return values and [values[i] for i in order]

    inputs = np.frombuffer(batch.inputs, np.uint8).reshape(
        len(rows), len(batch.inputs) // len(rows)
    )
    return replace(
        batch,
        tokens=moved(batch.tokens, rows.tolist()),
        token_types=moved(batch.token_types, rows.tolist()),
        inputs=inputs[rows].tobytes(),
        segments=moved(batch.segments, order),
        states=moved(batch.states, order),
        adapters=moved(slots, order),
        logits_requests=[each._replace(row=place[each.row]) for each in batch.logits_requests],
        hidden_rows=[place[row] for row in batch.hidden_rows],
    )
