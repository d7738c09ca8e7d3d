from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from octavo.backends import sizes
from octavo.backends.arrays import NUMPY_TYPES
from octavo.backends.reference import layout, sampling
from octavo.backends.reference.cache import Store
from octavo.backends.reference.ops import ReferenceOps
from octavo.backends.reference.recurrence import State
from octavo.backends.reference.weights import dequantize
from octavo.graph.liveness import run
from octavo.spec.adapters import Factors
from octavo.spec.batch import Batch, CacheReport, Encoded, Inspection, SamplerOutput
from octavo.spec.formats import LayerFormat, layer_of
from octavo.spec.plan import Plan
from octavo.spec.rank import Rank
from octavo.spec.weights import ReadWeight, Weight


class ReferenceBackend:
    description = "the reference back end"
    overlaps = False

    def __init__(self, plan: Plan, rank: Rank) -> None:
        self._plan = plan
        self._weights: dict[tuple[int | None, str], np.ndarray] = {}
        self._adapters: dict[int, Mapping[str, Factors]] = {}
        self._graph = layout.program(plan.config, 1, rank.layers)

    def load(self, table: list[Weight], read: ReadWeight) -> None:
        for weight in table:
            members = np.empty((weight.depth, weight.rows, *filter(None, [weight.columns])), "f")
            for member in weight.members:
                array = read(member, 0, weight.rows)
                if weight.format:
                    array = dequantize(array, weight.format)
                elif weight.columns is not None:
                    array = array.astype(NUMPY_TYPES[self._plan.dtype])
                members[member.expert] = array
            self._weights[weight.key] = members if weight.experts else members[0]

    def measure(self) -> None:
        return None

    def allocate(self, plan: Plan) -> None:
        self._plan, slots = plan, (plan.blocks + 1) * plan.block_size
        places = sizes.arrange_plan(plan, self._graph.specs, layout)
        self._stores: dict[Any, Store] = {}
        self._caches: dict[int, tuple[int, list[Store]]] = {}
        for part, format in plan.kv_format.parts(self._graph.specs).items():
            spec, scales = self._graph.specs[layer := layer_of(part)], plan.scales(layer)
            self._caches[part] = places.group_of[part], []
            pieces = layout.pieces(spec, format, plan.block_size)
            sides = format.sides(spec), pieces, places.offsets[part], scales
            for (encoding, width), (kind, size), offset, static in zip(*sides, strict=True):
                if kind not in self._stores:
                    count = places.sizes[kind] // size * slots
                    self._stores[kind] = Store(encoding, count, spec.kv_heads, width)
                own = slice(offset // size * slots, (offset // size + 1) * slots)
                self._caches[part][1].append(self._stores[kind].part(own, static))
        group, states = plan.states, self._graph.states.items()
        self._states = {layer: State.empty(spec, group) for layer, spec in states if group}

    def submit(self, batch: Batch) -> Callable[[], list[SamplerOutput]]:
        sampled, _ = self.encode(batch)()
        return lambda: sampled

    def encode(self, batch: Batch) -> Callable[[], Encoded]:
        result = run(self._graph, ops := self._ops(batch, False))
        sampled = list(map(sampling.sample, result, batch.logits_requests))
        hidden = ops.hidden if self._graph.head else result
        return lambda: Encoded(sampled, hidden[len(sampled) :])

    def load_adapter(self, slot: int, factors: Mapping[str, Factors]) -> None:
        self._adapters[slot] = factors

    def inspect(self, batch: Batch, heads: bool = False) -> Inspection:
        return Inspection(run(self._graph, ops := self._ops(batch, heads)), ops.heads)

    def _ops(self, batch: Batch, heads: bool) -> ReferenceOps:
        held = self._weights, self._caches, self._states, self._adapters
        return ReferenceOps(self._plan, *held, batch, heads)

    def read_cache(self, blocks: Sequence[int], slots: Sequence[int]) -> Callable[[], list[bytes]]:
        views = [*map(self._block, blocks), *map(self._slot, slots)]
        copies = [b"".join(each.tobytes() for each in own) for own in views]
        return lambda: copies

    def write_cache(self, blocks: Mapping[int, bytes], slots: Mapping[int, bytes]) -> None:
        views = [*map(self._block, blocks), *map(self._slot, slots)]
        for own, data in zip(views, [*blocks.values(), *slots.values()], strict=True):
            for each in own:
                each[...] = np.frombuffer(data, each.dtype, each.size).reshape(each.shape)
                data = data[each.nbytes :]

    def _block(self, block: int) -> list[np.ndarray]:
        shape = self._plan.blocks + 1, self._plan.block_size
        arrays = (x for each in self._stores.values() for x in (each.codes, each.scales) if x.size)
        return [x.reshape(-1, *shape, *x.shape[1:])[:, block] for x in arrays]

    def _slot(self, slot: int) -> list[np.ndarray]:
        return [each[slot] for state in self._states.values() for each in state]

    def cache_report(self) -> CacheReport:
        plan, caches = self._plan, {layer: sides for layer, (_, sides) in self._caches.items()}
        found = {layer: LayerFormat(k.encoding, v.encoding) for layer, (k, v) in caches.items()}
        return CacheReport(
            sizes.allocated_format(plan, range(plan.config.layers), found),
            min(len(k.codes) for k, _ in caches.values()) // plan.block_size,
            sum(each.bytes for each in self._stores.values())
            + sum(each.nbytes for state in self._states.values() for each in state),
        )


create = ReferenceBackend
