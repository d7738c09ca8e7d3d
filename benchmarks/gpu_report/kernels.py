"""Attention and matmuls alone, beside torch's own and the memory's bandwidth."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu_report.bench import Bench, job, randomize
from benchmarks.gpu_report.jobs import Job, Row
from octavo.backends.gpu.cache import QKTransform, allocate
from octavo.backends.gpu.packing import Packer
from octavo.backends.gpu.weights import Matrix
from octavo.graph.sharding import lower
from octavo.spec.batch import Batch, Segment
from octavo.spec.formats import FIRST_TOKENS, LATEST_TOKENS, Encoding
from octavo.spec.weights import WeightFormat

_CACHES = ("auto", "fp8", "int8", "int4")
_DECODES = [(64, 512), (64, 2000), (64, 8192), (256, 2000), (8, 32768), (1, 2000), (1, 32768)]
_PREFILLS = [1024, 4096, 16384]
_TOKENS = [1, 16, 64, 256, 1024, 8192]
_ROW = 2**20  # a group that holds any row
WEIGHTS = {
    "int4, groups of 32": WeightFormat(Encoding.INT4, 32, Encoding.BFLOAT16),
    "int4, AWQ": WeightFormat(Encoding.INT4, 128, Encoding.FLOAT16, zero_points=True),
    "int8, groups of 32": WeightFormat(Encoding.INT8, 32, Encoding.BFLOAT16),
    "mxfp4": WeightFormat(Encoding.E2M1, 32, Encoding.BFLOAT16),
    "nvfp4": WeightFormat(Encoding.E2M1, 16, Encoding.E4M3),
    "fp8": WeightFormat(Encoding.E4M3, _ROW, Encoding.FLOAT32),
    "int8 activations": WeightFormat(Encoding.INT8, _ROW, Encoding.FLOAT32, activations=True),
    "fp8 activations": WeightFormat(Encoding.E4M3, _ROW, Encoding.FLOAT32, activations=True),
    "fp8 activations, blocks": WeightFormat(Encoding.E4M3, 128, Encoding.FLOAT32, activations=True),
}
_ONE_LAYER = {"num_hidden_layers": 1}


def jobs(smoke: bool) -> Iterator[Job]:
    yield job("limits", "torch", smoke, _limits)._replace(compiles=None)
    yield job("decode", "attention", smoke, _decode)
    yield job("prefill", "attention", smoke, _prefill)
    for name, format in list(WEIGHTS.items())[: 1 if smoke else None]:
        yield job("matmul", name, smoke, partial(_matmul, format=format))


def _limits(bench: Bench) -> Iterator[Row]:
    size = 16 if bench.smoke else 8192
    seconds = bench.seconds([partial(torch.mm, *bench.random(2, size, size))])
    yield {
        "device": bench.runtime.description,
        "copy GB/s, read plus written": bench.bandwidth / 1e9,
        "16-bit matmul TFLOP/s": 2 * size**3 / seconds / 1e12,
    }


def _attention(bench: Bench, format: str, count: int, context: int, new: int) -> tuple[float, int]:
    """The time for `new` tokens each, with full caches in scattered blocks; and their bytes."""
    runtime, each = bench.runtime, -(-context // 16)
    flags = {"kv_cache_dtype": format, "max_model_len": context}
    _, plan = bench.plan(_ONE_LAYER, num_gpu_blocks_override=count * each, **flags)
    spec, graph = plan.config.specs[0], lower(plan.config, 1, range(1))
    own, groups = plan.kv_format.layers[0], len(plan.groups)
    near = min(context, FIRST_TOKENS + LATEST_TOKENS)
    read = (context - near) * own.head_bytes(spec) + near * (own.fine or own).head_bytes(spec)
    read *= count * spec.kv_heads
    copies = len(bench.copies(read)) if new == 1 else 1
    plan = replace(plan, blocks=copies * count * groups * each)
    cache, packer = (
        allocate(runtime, plan, graph, 0)[1][0],
        Packer(plan, graph.specs, runtime.processors),
    )
    tables = np.random.default_rng(0).permutation(plan.blocks) + 1

    def write(segments: list[Segment]) -> Callable[[], Any]:
        tokens = sum(segment.length for segment in segments)
        step = packer.pack(Batch([0] * tokens, segments)).upload(runtime)
        qkv = bench.random(tokens, sum(spec.sections), dtype=torch.float32)
        return partial(cache.attend, step, cache.write(step, qkv, QKTransform()))

    batches = tables.reshape(copies, count, groups, each).tolist()
    for sequence in (each for batch in batches for each in batch) if bench.real else []:
        write([Segment(0, context, sequence)])
    works = [write([Segment(context - new, new, each) for each in batch]) for batch in batches]
    return bench.seconds(works), read


def _torch_attention(bench: Bench, count: int, context: int, new: int, kind: Any) -> float | None:
    """With 16-bit keys and values that lie in one piece. None if torch has no such kernel."""
    heads, kv_heads, size, *_ = bench.plan(_ONE_LAYER)[1].config.specs[0]
    attend = partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True)
    q, read = bench.random(count, heads, new, size), 4 * count * kv_heads * context * size
    caches = [
        bench.random(2, count, kv_heads, context, size)
        for _ in (bench.copies(read) if new == 1 else range(1))
    ]
    with sdpa_kernel(kind), suppress(RuntimeError):
        return bench.seconds([partial(attend, q, *each, is_causal=new > 1) for each in caches])
    return None


def _decode(bench: Bench) -> Iterator[Row]:
    for count, context in _DECODES if bench.real else [(2, 16)]:
        times, flash = {}, _torch_attention(bench, count, context, 1, SDPBackend.FLASH_ATTENTION)
        for format in _CACHES:
            times[format], read = _attention(bench, format, count, context, 1)
            yield {
                "sequences": count,
                "context": context,
                "cache": format,
                "microseconds": times[format] * 1e6,
                "share of bandwidth": read / times[format] / bench.bandwidth,
                "time against 16 bits": times[format] / times["auto"],
                "time against torch's flash": flash and times[format] / flash,
            }


def _prefill(bench: Bench) -> Iterator[Row]:
    width = bench.plan(_ONE_LAYER)[1].config.specs[0].sections[0]
    for length in _PREFILLS if bench.real else [16]:
        kinds = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION
        flash, cudnn = (_torch_attention(bench, 1, length, length, each) for each in kinds)
        for format in _CACHES:
            seconds, _ = _attention(bench, format, 1, length, length)
            yield {
                "tokens": length,
                "cache": format,
                "microseconds": seconds * 1e6,
                "TFLOP/s": 2 * width * length**2 / seconds / 1e12,
                "time against torch's flash": flash and seconds / flash,
                "time against cuDNN": cudnn and seconds / cudnn,
            }


def _matmul(bench: Bench, format: WeightFormat) -> Iterator[Row]:
    """The four matmuls of a layer."""
    _, plan = bench.plan(_ONE_LAYER)
    table = [each for each in plan.config.graph.weights if each.layer == 0 and each.columns]
    values = sum(each.rows * each.columns for each in table)

    def layers(format: WeightFormat | None) -> list[list[Matrix]]:
        made = [
            [Matrix(bench.runtime, plan, replace(w, format=format), w.columns) for w in table]
            for _ in bench.copies(values * (format.codes.bits if format else 16) // 8)
        ]
        for matrix in (each for layer in made for each in layer):
            randomize(matrix)
        return made

    def run(layer: list[Matrix], inputs: list[torch.Tensor]) -> None:
        for matrix, x in zip(layer, inputs, strict=True):
            matrix.times(x, bench.dtype if matrix.shape.outputs > 2 * x.shape[1] else torch.float32)

    ours, dense = layers(format), layers(None)
    for tokens in [2] if bench.smoke else _TOKENS:
        inputs = [bench.random(tokens, each.columns) for each in table]
        seconds, plain = (
            bench.seconds([partial(run, layer, inputs) for layer in each]) for each in (ours, dense)
        )
        yield {
            "tokens": tokens,
            "microseconds": seconds * 1e6,
            "share of bandwidth": sum(each.nbytes for each in ours[0]) / seconds / bench.bandwidth,
            "TFLOP/s": 2 * tokens * values / seconds / 1e12,
            "time against torch's 16 bits": seconds / plain,
        }
