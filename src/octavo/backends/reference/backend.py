from collections import defaultdict
from collections.abc import Callable

import numpy as np

from octavo import models
from octavo.backends.arrays import NUMPY_TYPES
from octavo.backends.reference import sampling
from octavo.backends.reference.cache import Store
from octavo.backends.reference.ops import ReferenceOps
from octavo.spec.batch import Batch, CacheReport, Picked
from octavo.spec.formats import KVFormat, LayerFormat
from octavo.spec.model import ReadWeight, Weight
from octavo.spec.plan import Plan


class ReferenceBackend:
    description = "the reference back end"

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._weights: dict[int | None, dict[str, np.ndarray]] = defaultdict(dict)
        shape = ((plan.blocks + 1) * plan.block_size, plan.config.kv_heads, plan.config.head_size)
        self.caches = [(Store(k, *shape), Store(v, *shape)) for k, v in plan.kv_format.layers]

    def load(self, table: list[Weight], read: ReadWeight) -> None:
        for weight in table:
            array = read(weight, 0, weight.rows)
            if weight.columns is not None:
                array = array.astype(NUMPY_TYPES[self._plan.dtype])
            self._weights[weight.layer][weight.name] = array.astype(np.float32)

    def submit(self, batch: Batch) -> Callable[[], list[Picked]]:
        ops = ReferenceOps(self._plan.config, self._plan.block_size, batch)
        logits = models.forward(ops, self._plan.config, self._weights, self.caches)
        picked = [sampling.pick(row, pick) for row, pick in zip(logits, batch.picks, strict=True)]
        return lambda: picked

    def cache_report(self) -> CacheReport:
        return CacheReport(
            KVFormat(tuple(LayerFormat(k.encoding, v.encoding) for k, v in self.caches)),
            len(self.caches[0][0].codes) // self._plan.block_size,
            sum(each.codes.nbytes + each.scales.nbytes for pair in self.caches for each in pair),
        )


create = ReferenceBackend
