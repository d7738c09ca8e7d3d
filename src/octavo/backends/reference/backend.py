from collections import defaultdict
from collections.abc import Callable

import numpy as np

from octavo import models
from octavo.backends.arrays import NUMPY_TYPES
from octavo.backends.reference import sampling
from octavo.backends.reference.cache import Store
from octavo.backends.reference.ops import ReferenceOps
from octavo.backends.reference.weights import dequantize
from octavo.spec.batch import Batch, CacheReport, Inspection, SamplerOutput
from octavo.spec.formats import KVFormat, LayerFormat
from octavo.spec.model import ReadWeight, Weight
from octavo.spec.plan import Plan
from octavo.spec.rank import Rank


class ReferenceBackend:
    description = "the reference back end"
    overlaps = False

    def __init__(self, plan: Plan, rank: Rank) -> None:
        self._plan = plan
        self._weights: dict[int | None, dict[str, np.ndarray]] = defaultdict(dict)

    def load(self, table: list[Weight], read: ReadWeight) -> None:
        for weight in table:
            array = read(weight, 0, weight.rows)
            if weight.format:
                array = dequantize(array, weight.format)
            elif weight.columns is not None:
                array = array.astype(NUMPY_TYPES[self._plan.dtype])
            self._weights[weight.layer][weight.name] = array.astype(np.float32)

    def measure(self) -> None:
        return None

    def allocate(self, plan: Plan) -> None:
        heads = plan.config.kv_heads
        shape = ((plan.blocks + 1) * plan.block_size, heads, plan.config.head_size)
        self.caches = []
        for index, (k, v) in enumerate(plan.kv_format.layers):
            scales = plan.scales(index, range(heads))
            self.caches.append((Store(k, *shape, scales.k), Store(v, *shape, scales.v)))

    def submit(self, batch: Batch) -> Callable[[], list[SamplerOutput]]:
        logits = self.inspect(batch).logits
        sampled = [
            sampling.sample(row, wanted)
            for row, wanted in zip(logits, batch.logits_requests, strict=True)
        ]
        return lambda: sampled

    def inspect(self, batch: Batch, heads: bool = False) -> Inspection:
        ops = ReferenceOps(self._plan.config, self._plan.block_size, batch, watched=heads)
        logits = models.forward(ops, self._plan.config, self._weights, self.caches)
        return Inspection(logits, ops.heads)

    def cache_report(self) -> CacheReport:
        return CacheReport(
            KVFormat(tuple(LayerFormat(k.encoding, v.encoding) for k, v in self.caches)),
            len(self.caches[0][0].codes) // self._plan.block_size,
            sum(each.bytes for pair in self.caches for each in pair),
        )


create = ReferenceBackend
