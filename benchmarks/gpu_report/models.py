"""Whole models with random weights, through the engine."""

import random
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.gpu_report.bench import Bench, job, randomize
from benchmarks.gpu_report.experts import MIXTURE
from benchmarks.gpu_report.jobs import Job, Row
from octavo import SamplingParams
from octavo.backends.gpu import absent
from octavo.backends.gpu.executor import GpuBackend
from octavo.backends.gpu.weights import Matrix
from octavo.engine.engine import Engine
from octavo.graph.sharding import weight_table
from octavo.planning.planner import settle
from octavo.spec.ops import Experts
from octavo.spec.rank import Rank
from octavo.spec.request import Request
from octavo.spec.weights import Role

_WORKLOADS = [(1, 32, 128), (100, 1024, 100), (256, 128, 128), (16, 8192, 128)]  # requests, in, out
_W8A8 = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}
_SETUPS = {  # changes to the config, and flags
    "16 bits": ({}, {}),
    "16 bits, fp8 cache": ({}, {"kv_cache_dtype": "fp8"}),
    "fp8 weights, activations and cache": (_W8A8, {"kv_cache_dtype": "fp8"}),
    "int4 weights, int8 cache": ({}, {"quantization": "int4", "kv_cache_dtype": "int8"}),
    "Qwen3-30B-A3B, fp8": (MIXTURE | _W8A8, {"kv_cache_dtype": "fp8"}),
}


def jobs(smoke: bool) -> Iterator[Job]:
    for name, (changes, flags) in list(_SETUPS.items())[: 1 if smoke else None]:
        yield job("models", name, smoke, partial(_serve, changes=changes, flags=flags))


def _serve(bench: Bench, changes: dict[str, Any], flags: dict[str, Any]) -> Iterator[Row]:
    flags = flags | {"enable_prefix_caching": False, "max_model_len": 64 if bench.smoke else 8448}
    if bench.compiling:
        _, plan = bench.plan(changes | {"num_hidden_layers": 2}, **flags)
        absent.dummy_run(replace(plan, max_num_batched_tokens=512), bench.runtime)
        return
    bandwidth = bench.bandwidth
    bench.runtime.release()
    options, plan = bench.plan(changes, **flags)
    backend, table = GpuBackend(plan, Rank.whole(plan), bench.runtime), weight_table(plan.config)
    backend.load(table, None)
    for each in backend.model.weights.values():
        randomize(each) if isinstance(each, Matrix) else each.fill_(1)
    began = time.perf_counter()
    plan = settle(options, plan, backend.measure())
    backend.allocate(plan)
    yield {
        "seconds to start": time.perf_counter() - began,
        "cache tokens": plan.cache_tokens,
        "graphs": backend.graphs is not None,
        "overlap": backend.overlaps,
    }
    tops = (node.op.top for node in plan.config.graph if isinstance(node.op, Experts))
    top, held = next(tops, 1), backend.model.weights
    sizes = ((held[w.key].nbytes, w.experts) for w in table if w.role is not Role.TOKENS)
    read = sum(size * (top / experts if experts else 1) for size, experts in sizes)
    for count, prompt, answer in [(2, 3, 2)] if bench.smoke else _WORKLOADS:
        seconds = generate(Engine(plan, backend), count, prompt, answer, temperature=0)
        row = {"requests": f"{count} x ({prompt} + {answer})"}
        row["total tokens/s"] = count * (prompt + answer) / seconds
        row["output tokens/s"] = count * answer / seconds
        if count == 1:
            row["share of bandwidth"] = answer * read / seconds / bandwidth
        yield row
    if not bench.smoke:
        for count, prompt, answer in _WORKLOADS[:3:2]:
            sampled = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1}
            seconds = generate(Engine(plan, backend), count, prompt, answer, **sampled)
            name = f"{count} x ({prompt} + {answer}), top-p and a penalty"
            yield {"requests": name, "output tokens/s": count * answer / seconds}
        yield {"GiB taken": bench.runtime.taken_bytes() / 2**30, "planned": plan.peak_bytes / 2**30}


def generate(engine: Engine, count: int, prompt: int, answer: int, **sampling: float) -> float:
    generator, params = random.Random(0), SamplingParams(max_tokens=answer, **sampling)
    vocabulary = range(engine.plan.config.vocab_size)
    for index in range(count):
        engine.add(Request(str(index), generator.choices(vocabulary, k=prompt), params, answer, 0))
    began, tokens = time.perf_counter(), 0
    while engine.busy:
        tokens += sum(each.finish_reason != "error" for each in engine.step())
    if tokens != count * answer:
        raise RuntimeError(f"{tokens} tokens came back, not {count * answer}")
    return time.perf_counter() - began
