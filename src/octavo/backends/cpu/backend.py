from collections import defaultdict
from collections.abc import Callable

import numpy as np

from octavo import models
from octavo.backends.cpu import kernels, layout
from octavo.backends.cpu.recorder import Recorder
from octavo.backends.cpu.weights import Packer
from octavo.spec.batch import Batch, CacheReport, Inspection, LogitsRequest, SamplerOutput
from octavo.spec.formats import Encoding, KVFormat, LayerFormat
from octavo.spec.model import ReadWeight, Tensor, Weight
from octavo.spec.plan import Plan
from octavo.spec.rank import Rank


class CpuBackend:
    overlaps = False

    def __init__(self, plan: Plan, rank: Rank) -> None:
        device = plan.device
        isa = kernels.supported()[0] if device.isa == "auto" else device.isa
        self.description = f"the CPU ({isa}, {device.threads} threads)"
        self._plan, self._rank = plan, rank
        self._native = kernels.load(isa)
        self._program = self._native.Program(device.threads)
        self._weights: dict[int | None, dict[str, Tensor]] = defaultdict(dict)

    def load(self, table: list[Weight], read: ReadWeight) -> None:
        dtype = self._plan.dtype
        packer = Packer(self._native, self._program, dtype)
        rest = kernels.allocate(layout.weights_bytes(table, dtype))
        for weight in table:
            memory, rest = np.split(rest, [layout.weight_bytes(weight, dtype)])
            self._weights[weight.layer][weight.name] = packer.pack(weight, read, memory)

    def measure(self) -> None:
        return None

    def allocate(self, plan: Plan) -> None:
        native, rank, config = self._native, self._rank, self._rank.config
        self._program = native.Program(self._plan.device.threads)
        self.cache_memory, self._caches = [], []
        for layer in rank.layers:
            format = plan.kv_format.layers[layer]
            size = (plan.blocks + 1) * layout.block_bytes(config, format, plan.block_size)
            self.cache_memory.append(kernels.allocate(size))
            encodings = (native.Encoding[each.name] for each in (plan.dtype, *format))
            shape = (plan.block_size, config.kv_heads, config.head_size)
            scales = np.array(plan.scales(layer, rank.kv_heads), np.float32).ravel()
            self._caches.append(native.Cache(self.cache_memory[-1], *encodings, *shape, scales))
        recorder = Recorder(native, self._program, plan, rank)
        logits = models.forward_stage(recorder, rank, self._weights, self._caches)
        self._logits = np.zeros((0, plan.config.vocab_size), np.float32)
        if logits is not None:
            self._program.sample(logits)
            self._logits = recorder.array(logits)[:, : logits.width]

    def submit(self, batch: Batch) -> Callable[[], list[SamplerOutput]]:
        logits_requests = batch.logits_requests if self._rank.last else []
        results = self._program.run(batch.tokens, batch.segments, logits_requests)
        return lambda: list(map(SamplerOutput._make, results))

    def inspect(self, batch: Batch, heads: bool = False) -> Inspection:
        config = self._rank.config
        logits_requests = [
            LogitsRequest(wanted.row, 0) for wanted in batch.logits_requests if self._rank.last
        ]
        shape = (len(batch.tokens), config.heads + 2 * config.kv_heads, config.head_size)
        watched = np.empty((len(self._caches) * heads, *shape), np.float32)
        self._program.run(batch.tokens, batch.segments, logits_requests, watched if heads else None)
        return Inspection(self._logits[: len(logits_requests)].copy(), list(watched))

    def cache_report(self) -> CacheReport:
        layers = (LayerFormat(*(Encoding[e.name] for e in c.encodings)) for c in self._caches)
        size = sum(cache.blocks * cache.block_bytes for cache in self._caches)
        return CacheReport(KVFormat(tuple(layers)), self._caches[0].blocks, size)


create = CpuBackend
