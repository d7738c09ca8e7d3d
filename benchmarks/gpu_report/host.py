"""What a step costs the host, with a stand-in for a GPU that does nothing. It needs no GPU."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from gpu import rig

from benchmarks.gpu_report.jobs import Job, Row
from octavo import SamplingParams
from octavo.backends.gpu.executor import GpuBackend
from octavo.backends.gpu.runtime import Capture, Runtime
from octavo.engine.engine import Engine
from octavo.graph.sharding import weight_table
from octavo.spec.rank import Rank
from octavo.spec.request import Request

_SAMPLING = {"greedy": {"temperature": 0}, "sampled, with a penalty": {"frequency_penalty": 0.1}}


class StandIn(Runtime):
    device, description, processors = torch.device("cpu"), "a stand-in", 132

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        pass

    def multiply(self, x: torch.Tensor, weight: torch.Tensor, dtype: Any) -> torch.Tensor:
        return self.empty(len(x), len(weight), dtype=dtype)

    def capturer(self) -> Capture:
        return lambda work: (lambda: None, work())

    def empty(self, *shape: int, dtype: Any = torch.float32) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype)

    def download(self, tensors: Sequence[torch.Tensor]) -> Callable[[], list[np.ndarray]]:
        return lambda: [each.numpy() for each in tensors]


def jobs(smoke: bool) -> Iterator[Job]:
    yield Job("host", "stand-in", partial(_steps, *((4, 20, 2) if smoke else (256, 1024, 64))))


def _steps(count: int, context: int, steps: int) -> Iterator[Row]:
    flags = {"max_num_seqs": count + 2, "max_num_batched_tokens": 8 * context}
    flags |= {"num_gpu_blocks_override": count * context // 4, "enable_prefix_caching": True}
    raw = rig.config(vocab_size=64, hidden_size=16, max_position_embeddings=8192)
    plan = rig.plan_for(raw, absent=True, max_model_len=2 * context, **flags)
    backend = GpuBackend(replace(plan, interpret=False), Rank.whole(plan), StandIn())
    backend.load(weight_table(plan.config), None)
    backend.allocate(plan)
    generator = np.random.default_rng(0)

    def add(engine: Engine, params: SamplingParams, prompt: int, answer: int) -> None:
        tokens = generator.integers(64, size=prompt).tolist()
        engine.add(Request(str(generator.random()), tokens, params, answer, 0))

    for name, sampling in _SAMPLING.items():
        engine, params = Engine(plan, backend), SamplingParams(**sampling)
        for index in range(count):
            add(engine, params, context - index % 16, context)
        while engine.scheduler.waiting:
            engine.step()
        for prefill in (0, context // 4):
            times = []
            for _ in range(steps + 2):
                if prefill:
                    add(engine, params, prefill, 2)
                began = time.perf_counter()
                engine.step()
                times.append(time.perf_counter() - began)
            row = {"sequences": count, "context": context, "prefill": prefill, "sampling": name}
            yield row | {
                "milliseconds": statistics.median(times[2:]) * 1e3,
                "graphs": bool(backend.graphs),
            }
