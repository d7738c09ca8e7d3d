from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from octavo.backends import sizes
from octavo.backends.cpu import kernels, layout
from octavo.backends.cpu.adapters import Slots, by_adapter
from octavo.backends.cpu.cache import Cache
from octavo.backends.cpu.recorder import Recorder
from octavo.backends.cpu.weights import Packer
from octavo.backends.shards import share_factors
from octavo.spec import ops
from octavo.spec.adapters import Factors
from octavo.spec.batch import Batch, CacheReport, Encoded, Inspection, LogitsRequest, SamplerOutput
from octavo.spec.formats import Encoding, LayerFormat
from octavo.spec.plan import Plan
from octavo.spec.rank import Rank
from octavo.spec.weights import ReadWeight, Role, Tensor, Weight


class CpuBackend:
    overlaps = False

    def __init__(self, plan: Plan, rank: Rank) -> None:
        device = plan.device
        isa = kernels.choose(device.isa)
        self.description = f"the CPU ({isa}, {device.threads} threads)"
        self._plan, self._rank = plan, rank
        self._native = kernels.load(isa)
        self._program = self._native.Program(device.threads)
        self._weights: dict[tuple[int | None, str], Tensor] = {}
        self._graph = layout.program(plan.config, plan.tensor_parallel, rank.layers)
        self._slots = Slots(self._native, self._graph, plan.dtype)

    def load(self, table: list[Weight], read: ReadWeight) -> None:
        dtype = self._plan.dtype
        packer = Packer(self._native, self._program, dtype)
        rest = kernels.allocate(layout.weights_bytes(table, dtype))
        gated = {each.key for node in self._graph for each in _gated(node.op) if each}
        heads = {n.op.weight.key: n.op for n in self._graph if isinstance(n.op, ops.HeadMatmul)}
        tables = {n.op.weight.key for n in self._graph if isinstance(n.op, ops.Embed)}
        for weight in table:
            tied = self._plan.config.tied and weight.role is Role.TOKENS
            memory, rest = np.split(rest, [layout.weight_bytes(weight, dtype)])
            if op := heads.get(weight.key):
                self._weights[weight.key] = packer.pack_heads(op, read, memory)
            elif weight.key in tables and not (tied or weight.format):
                self._weights[weight.key] = packer.pack_table(weight, read, memory)
            else:
                self._weights[weight.key] = packer.pack(weight, read, memory, weight.key in gated)

    def measure(self) -> None:
        return None

    def allocate(self, plan: Plan) -> None:
        native = self._native
        self._program = native.Program(self._plan.device.threads)
        self.cache = cache = Cache(native, plan, self._rank, self._graph)
        self._plan = replace(plan, device=self._plan.device)
        recorder = Recorder(
            native, self._program, plan, self._rank, self._weights, self._slots.sites
        )
        self._logits = recorder.record(self._graph, cache.layers, cache.states)

    def read_cache(self, blocks: Sequence[int], slots: Sequence[int]) -> Callable[[], list[bytes]]:
        copies = self.cache.read(blocks, slots)
        return lambda: copies

    def write_cache(self, blocks: Mapping[int, bytes], slots: Mapping[int, bytes]) -> None:
        self.cache.write(blocks, slots)

    def load_adapter(self, slot: int, factors: Mapping[str, Factors]) -> None:
        plan = self._plan
        own = share_factors(plan.config, plan.tensor_parallel, self._rank.tensor, factors)
        self._slots.load(slot, own)

    def submit(self, batch: Batch) -> Callable[[], list[SamplerOutput]]:
        sampled, _ = self._run(by_adapter(batch))
        return lambda: sampled

    def encode(self, batch: Batch) -> Callable[[], Encoded]:
        encoded = self._run(by_adapter(batch))
        return lambda: encoded

    def inspect(self, batch: Batch, heads: bool = False) -> Inspection:
        rows, head = [wanted.row for wanted in batch.logits_requests], self._graph.head
        tokens, specs = len(batch.tokens), list(self._graph.specs.values()) * heads
        ends = np.cumsum([0, *(tokens * sum(spec.sections) for spec in specs)])
        watched = np.empty(ends[-1], np.float32)
        requests = [LogitsRequest(row, 0) for row in rows if head]
        step = replace(batch, logits_requests=requests, hidden_rows=[] if head else rows)
        _, hidden = self._run(step, watched if heads else None)
        parts = zip(np.split(watched, ends[1:]), specs, strict=False)
        seen = [part.reshape(tokens, -1, spec.unit) for part, spec in parts]
        return Inspection(self._logits[: len(rows)].copy() if head else hidden, seen)

    def _run(self, batch: Batch, watched: np.ndarray | None = None) -> Encoded:
        graph, last = self._graph, self._rank.last
        rows = batch.hidden_rows if last else []
        width = (graph[graph.head.inputs[0]] if graph.head else graph.output).width
        hidden = np.empty((len(rows), width), np.float32)
        results = self._program.run(
            *(batch.tokens, batch.segments, batch.logits_requests if last else [], watched),
            *(batch.states, batch.adapters, batch.token_types),
            inputs=np.frombuffer(batch.inputs, np.float32) if batch.inputs else None,
            hidden_rows=rows,
            hidden=hidden,
        )
        return Encoded(list(map(SamplerOutput._make, results)), hidden)

    def cache_report(self) -> CacheReport:
        caches = self.cache.layers.items()
        found = {i: LayerFormat(*(Encoding[e.name] for e in c.encodings)) for i, c in caches}
        format = sizes.allocated_format(self._plan, self._rank.layers, found)
        blocks = min((cache.blocks for _, cache in caches), default=self._plan.blocks + 1)
        return CacheReport(format, blocks, sum(map(len, self.cache.memory)))


def _gated(op: ops.Op) -> tuple[Weight | None, ...]:
    """The weights that a fused gate takes."""
    match op:
        case ops.Matmul(weight, bias, ops.Activate(gated=True)):
            return weight, bias
        case ops.Experts(weight, bias, ops.Activate(gated=True)):
            return weight, bias
    return ()


create = CpuBackend
