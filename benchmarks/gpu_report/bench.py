"""What the timed parts share: Llama-3.1-8B's shape, the GPU, and a clock."""

import functools
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from gpu import rig

from benchmarks.gpu_report.jobs import Job, Row
from octavo import models
from octavo.backends.gpu.absent import Absent
from octavo.backends.gpu.runtime import Runtime
from octavo.backends.gpu.weights import Matrix
from octavo.planning import host
from octavo.planning.planner import make_plan
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Plan

SHAPE = {
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
_TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64}
COLD_BYTES = 2**29  # read between two reads of the same data, so that no L2 cache holds it


class Bench:
    """With `compiling`, work has no memory and no GPU, and only fills Triton's cache."""

    def __init__(self, smoke: bool, compiling: bool = False) -> None:
        self.smoke, self.compiling, self.real = smoke, compiling, not (smoke or compiling)
        self._flags = {"device": "h100", "interpret": True} if smoke else {"device": rig.KIND}
        self.device = host.probe(EngineOptions(model="8B", **self._flags))
        _, plan = self.plan({"num_hidden_layers": 1})
        self.dtype = getattr(torch, plan.dtype.value)
        self.runtime: Runtime = Absent(self.device) if compiling else rig.runtime_for(plan)

    def plan(self, changes: dict[str, Any], **flags: Any) -> tuple[EngineOptions, Plan]:
        options = EngineOptions(model="8B", **self._flags, **flags)
        raw = SHAPE | changes | (_TINY if self.smoke else {})
        return options, make_plan(options, models.read_config(raw, "8B"), self.device)

    def random(self, *shape: int, dtype: Any = None) -> torch.Tensor:
        return self.runtime.empty(*shape, dtype=dtype or self.dtype).normal_()

    def seconds(self, works: list[Callable[[], Any]]) -> float:
        """For one of them, by the median of 10 replays, so that no time in Python counts."""
        capture = self.runtime.capturer()
        if capture is None:
            began = time.perf_counter()
            works[0]()
            return time.perf_counter() - began
        replay, _ = capture(lambda: deque((work() for work in works), maxlen=0))
        events = [torch.cuda.Event(enable_timing=True) for _ in range(13)]
        for event in events:
            replay()
            event.record()
        torch.cuda.synchronize()
        median = statistics.median(map(torch.cuda.Event.elapsed_time, events[2:], events[3:]))
        return median / 1000 / len(works)

    def copies(self, size: int) -> range:
        """Enough of something of that size to keep each out of the L2 cache."""
        return range(min(-(-COLD_BYTES // size), 128) if self.real else 1)

    @functools.cached_property
    def bandwidth(self) -> float:
        """Of a large copy, counting what it reads and what it writes."""
        source = self.random(2**29 if self.real else 64)
        target = torch.empty_like(source)
        copies = lambda: target.copy_(source), lambda: torch.neg(source, out=target)
        return 2 * source.nbytes / min(self.seconds([each]) for each in copies)


def randomize(matrix: Matrix) -> None:
    """On the device. Zeros would draw less power, and so run faster."""
    if matrix.scales is None:
        matrix.codes.normal_(0, 0.02)
        return
    matrix.codes.random_(0, 256)
    if matrix.shape.code.mantissa > 1:
        matrix.codes &= 0xF7  # no NaN
    if matrix.factors is not None:
        matrix.scales.fill_(0x38)  # 1, in FP8
    (matrix.scales if matrix.factors is None else matrix.factors).fill_(
        0.03 / matrix.shape.code.largest
    )
    if matrix.zeros is not None:
        matrix.zeros.random_(-1, 2)


def job(part: str, name: str, smoke: bool, work: Callable[[Bench], Iterator[Row]]) -> Job:
    def run(compiling: bool) -> Iterator[Row]:
        bench = Bench(smoke, compiling)
        with bench.runtime.active():
            yield from work(bench)

    def compile() -> None:
        list(run(True))

    return Job(part, name, functools.partial(run, False), None if smoke else compile)
