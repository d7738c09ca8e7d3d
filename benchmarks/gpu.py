"""Measures the GPU back end on the shape of Llama-3.1-8B, with random weights.

    python benchmarks/gpu.py [decode] [prefill] [model] [--json FILE]

It downloads nothing and needs only NumPy, ml_dtypes, PyTorch and Triton. From a checkout that is
not installed, put PYTHONPATH=src before it. `--smoke` tries the script on the CPU, interpreted and
at a tiny size; its figures mean nothing.
"""

import argparse
import functools
import json
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
from torch.nn.attention import SDPBackend, sdpa_kernel

from octavo import SamplingParams, models
from octavo.backends.gpu.backend import create
from octavo.backends.gpu.cache import QKTransform, allocate
from octavo.backends.gpu.interpreted import Interpreted
from octavo.backends.gpu.packing import Packer, StepInputs
from octavo.backends.gpu.present import Present
from octavo.backends.gpu.runtime import TORCH_TYPES, Runtime
from octavo.checkpoint.dummy import Dummy
from octavo.engine.engine import Engine
from octavo.graph.sharding import lower, weight_table
from octavo.planning import host
from octavo.planning.planner import make_plan, settle
from octavo.spec.batch import Batch, Segment
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Plan
from octavo.spec.rank import Rank
from octavo.spec.request import Request
from octavo.spec.weights import Weight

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
TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64}
FORMATS = ("auto", "fp8", "int8", "int4")
DECODES = [(64, 512), (64, 2000), (64, 8192), (256, 2000), (8, 32768), (1, 2000), (1, 32768)]
PREFILLS = [1024, 4096, 16384]
WORKLOADS = [(100, 1024, 100), (256, 128, 256), (32, 8192, 256), (1, 32, 256)]  # requests, in, out
SETUPS = [(None, ("auto", "fp8", "int8")), ("int4", ("fp8",))]  # weights, and their caches
COLD_BYTES = 2**29  # read between two reads of the same data, so that no L2 cache holds it

Row = dict[str, Any]


class Bench:
    def __init__(self, smoke: bool) -> None:
        self.smoke = smoke
        kind = "rocm" if torch.version.hip else "cuda"
        self.flags = {"device": "h100", "interpret": True} if smoke else {"device": kind}
        self.device = host.probe(EngineOptions(model="8B", **self.flags))
        _, plan = self.plan(layers=1)
        self.runtime: Runtime = Interpreted(plan) if smoke else Present(plan, 0)

    def plan(self, layers: int | None = None, **flags: Any) -> tuple[EngineOptions, Plan]:
        raw = (
            SHAPE | (TINY if self.smoke else {}) | ({"num_hidden_layers": layers} if layers else {})
        )
        options = EngineOptions(model="8B", **self.flags, **flags)
        return options, make_plan(options, models.read_config(raw, "8B"), self.device)

    def seconds(self, work: Callable[[], Any]) -> float:
        """The median of 20 replays, so that Python's time to launch kernels does not count."""
        capture = self.runtime.capturer()
        if capture is None:
            began = time.perf_counter()
            work()
            return time.perf_counter() - began
        replay, _ = capture(work)
        events = [torch.cuda.Event(enable_timing=True) for _ in range(24)]
        for event in events:
            replay()
            event.record()
        torch.cuda.synchronize()
        return statistics.median(map(torch.cuda.Event.elapsed_time, events[3:], events[4:])) / 1000

    def layer(self, format: str, count: int, context: int, new: int) -> tuple[Callable, int]:
        """Attention of `new` tokens each, to full caches in scattered blocks; and their bytes."""
        runtime, each = self.runtime, -(-context // 16)
        flags = {"num_gpu_blocks_override": count * each, "max_model_len": context}
        _, plan = self.plan(layers=1, kv_cache_dtype=format, **flags)
        spec, graph = plan.config.specs[0], lower(plan.config, 1, range(1))
        cache = allocate(runtime, plan, graph, 0)[1][0]
        packer = Packer(plan, graph.specs, runtime.processors)
        tables = (np.random.default_rng(0).permutation(count * each) + 1).reshape(count, each)

        def write(segments: list[Segment]) -> tuple[StepInputs, Any]:
            tokens = sum(segment.length for segment in segments)
            step = packer.pack(Batch([0] * tokens, segments)).upload(runtime)
            qkv = torch.randn(tokens, sum(spec.sections), device=runtime.device)
            return step, cache.write(step, qkv, QKTransform())

        for table in tables.tolist():
            write([Segment(0, context, [table])])
        step, queries = write([Segment(context - new, new, [table]) for table in tables.tolist()])
        read = count * context * plan.block_bytes // plan.block_size
        return functools.partial(cache.attend, step, queries), read

    def decode(self) -> Iterator[Row]:
        source = self.runtime.empty(64 if self.smoke else 2**28).normal_()
        target = torch.empty_like(source)
        copies = lambda: target.copy_(source), lambda: torch.neg(source, out=target)
        bandwidth = 2 * source.nbytes / min(map(self.seconds, copies))  # the driver's or a kernel's
        yield {"copy GB/s, read plus written": bandwidth / 1e9}
        for count, context in [(2, 16)] if self.smoke else DECODES:
            times = {}
            for format in FORMATS:
                times[format], read = self._cold_decode(format, count, context)
                yield {
                    "sequences": count,
                    "context": context,
                    "cache": format,
                    "microseconds": times[format] * 1e6,
                    "share of copy bandwidth": read / times[format] / bandwidth,
                    "time against 16 bits": times[format] / times["auto"],
                }

    def _cold_decode(self, format: str, count: int, context: int) -> tuple[float, int]:
        first, read = self.layer(format, count, context, 1)
        others = 0 if self.smoke else max(COLD_BYTES // read, 1)
        layers = [first, *(self.layer(format, count, context, 1)[0] for _ in range(others))]
        return self.seconds(lambda: [attend() for attend in layers]) / len(layers), read

    def prefill(self) -> Iterator[Row]:
        _, plan = self.plan(layers=1)
        (heads, _, size, *_), dtype = plan.config.specs[0], TORCH_TYPES[plan.dtype]
        for length in [16] if self.smoke else PREFILLS:
            qkv = self.runtime.empty(3, 1, heads, length, size, dtype=dtype).normal_()
            attend = torch.nn.functional.scaled_dot_product_attention
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                flash = self.seconds(functools.partial(attend, *qkv, is_causal=True))
            for format in FORMATS:
                seconds = self.seconds(self.layer(format, 1, length, length)[0])
                yield {
                    "tokens": length,
                    "cache": format,
                    "microseconds": seconds * 1e6,
                    "TFLOP/s": 2 * heads * size * length**2 / seconds / 1e12,
                    "time against torch's flash attention": seconds / flash,
                }

    def model(self) -> Iterator[Row]:
        for quantization, formats in SETUPS:
            yield from self._serve(quantization, formats)

    def _serve(self, quantization: str | None, formats: tuple[str, ...]) -> Iterator[Row]:
        flags = {"quantization": quantization, "enable_prefix_caching": False}
        flags["max_model_len"] = 64 if self.smoke else 16384
        _, plan = self.plan(**flags)
        backend, dummy = create(plan, Rank.whole(plan)), Dummy()

        def read(weight: Weight, start: int, stop: int) -> Any:
            part, rows = weight.parts[0], np.arange(start, stop)
            if weight.format:
                return dummy.quantized(weight, part, weight.format, rows)
            return dummy.plain(weight, part, rows)

        backend.load(weight_table(plan.config), read)
        measured = backend.measure()
        for format in formats:
            plan = settle(*self.plan(kv_cache_dtype=format, **flags), measured)
            backend.allocate(plan)
            for count, prompt, answer in [(2, 3, 2)] if self.smoke else WORKLOADS:
                generate(Engine(plan, backend), count, min(prompt, 40), 2)  # compiles what is new
                seconds = generate(Engine(plan, backend), count, prompt, answer)
                yield {
                    "weights": quantization or plan.dtype.value,
                    "cache": format,
                    "requests": f"{count} x ({prompt} + {answer})",
                    "total tokens/s": count * (prompt + answer) / seconds,
                    "output tokens/s": count * answer / seconds,
                    "graphs": backend.graphs is not None,
                    "overlap": backend.overlaps,
                }


def generate(engine: Engine, count: int, prompt: int, answer: int) -> float:
    generator, params = random.Random(0), SamplingParams(temperature=0, max_tokens=answer)
    vocabulary = range(engine.plan.config.vocab_size)
    for index in range(count):
        engine.add(Request(str(index), generator.choices(vocabulary, k=prompt), params, answer, 0))
    began, tokens = time.perf_counter(), 0
    while engine.busy:
        tokens += sum(each.finish_reason != "error" for each in engine.step())
    if tokens != count * answer:
        raise SystemExit(f"{tokens} tokens came back, not {count * answer}")
    return time.perf_counter() - began


def main() -> None:
    known = ["decode", "prefill", "model"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(known)}; default: all")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    parser.add_argument("--smoke", action="store_true", help="try the script without a GPU")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(known):
        parser.error(f"there is no part {unknown.pop()}")
    if not (arguments.smoke or torch.cuda.is_available()):
        parser.error("PyTorch sees no GPU. To try the script without one, pass --smoke")
    bench = Bench(arguments.smoke)
    versions = f"torch {torch.__version__}, triton {triton.__version__}"
    results: dict[str, Any] = {"device": f"{bench.runtime.description}, {versions}"}
    print(results["device"])
    for part in arguments.parts or known:
        print(f"\n{part}")
        results[part] = []
        with bench.runtime.active():
            for row in getattr(bench, part)():
                results[part].append(row)
                cells = (
                    f"{k}: {round(v, 2) if isinstance(v, float) else v}" for k, v in row.items()
                )
                print(" ", "  ".join(cells), flush=True)
                if arguments.json:
                    arguments.json.write_text(json.dumps(results, indent=2))
            bench.runtime.release()


if __name__ == "__main__":
    main()
