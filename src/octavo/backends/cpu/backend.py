from collections import defaultdict
from collections.abc import Callable

import numpy as np

from octavo import models
from octavo.backends.arrays import NUMPY_TYPES
from octavo.backends.cpu import kernels, layout
from octavo.backends.cpu.recorder import Recorder
from octavo.spec.batch import Batch, CacheReport, Picked
from octavo.spec.formats import Encoding, KVFormat, LayerFormat
from octavo.spec.model import ReadWeight, Tensor, Weight
from octavo.spec.plan import Plan
from octavo.spec.rank import Rank

_VALUES_PER_READ = 2**21  # so that loading needs little memory beside the packed weights


class CpuBackend:
    overlaps = False

    def __init__(self, plan: Plan, rank: Rank) -> None:
        device = plan.device
        isa = kernels.supported()[0] if device.isa == "auto" else device.isa
        self.description = f"the CPU ({isa}, {device.threads} threads)"
        self._plan = plan
        self._native = native = kernels.load(isa)
        self._program = native.Program(device.threads)
        self._dtype = native.Encoding[plan.dtype.name]

    def measure(self) -> None:
        return None

    def allocate(self, plan: Plan) -> None:
        native, config = self._native, plan.config
        self._program = native.Program(plan.device.threads)
        self.cache_memory = [
            kernels.allocate((plan.blocks + 1) * layout.block_bytes(config, each, plan.block_size))
            for each in plan.kv_format.layers
        ]
        shape = (plan.block_size, config.kv_heads, config.head_size)
        self._caches = [
            native.Cache(memory, self._dtype, *(native.Encoding[e.name] for e in format), *shape)
            for memory, format in zip(self.cache_memory, plan.kv_format.layers, strict=True)
        ]
        recorder = Recorder(native, self._program, plan)
        self._program.sample(models.forward(recorder, config, self._weights, self._caches))

    def load(self, table: list[Weight], read: ReadWeight) -> None:
        plan = self._plan
        weights: dict[int | None, dict[str, Tensor]] = defaultdict(dict)
        rest = kernels.allocate(layout.weights_bytes(table, plan.dtype))
        for weight in table:
            memory, rest = np.split(rest, [layout.weight_bytes(weight, plan.dtype)])
            pack = self._vector if weight.columns is None else self._matrix
            weights[weight.layer][weight.name] = pack(weight, read, memory)
        self._weights = weights

    def submit(self, batch: Batch) -> Callable[[], list[Picked]]:
        results = self._program.run(batch.tokens, batch.segments, batch.picks)
        return lambda: list(map(Picked._make, results))

    def cache_report(self) -> CacheReport:
        layers = (LayerFormat(*(Encoding[e.name] for e in c.encodings)) for c in self._caches)
        size = sum(cache.blocks * cache.block_bytes for cache in self._caches)
        return CacheReport(KVFormat(tuple(layers)), self._caches[0].blocks, size)

    def _vector(self, weight: Weight, read: ReadWeight, memory: np.ndarray) -> Tensor:
        vector, halves = memory.view(np.float32), 2 if weight.gated else 1
        values = read(weight, 0, weight.rows).reshape(halves, -1)
        vector.reshape(halves, -1)[:, : values.shape[1]] = values
        return vector

    def _matrix(self, weight: Weight, read: ReadWeight, memory: np.ndarray) -> Tensor:
        matrix = self._native.Matrix(memory, self._dtype, weight.rows, weight.columns, weight.gated)
        step = layout.round_up(_VALUES_PER_READ // (weight.columns or 1) + 1, layout.SIDE)
        for start in range(0, weight.rows, step):
            rows = read(weight, start, min(start + step, weight.rows))
            rows = np.ascontiguousarray(rows, NUMPY_TYPES[self._plan.dtype])
            self._program.fill(matrix, start, rows.view(np.uint8))
        return matrix


create = CpuBackend
