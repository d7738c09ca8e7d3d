"""A layer of Qwen3-30B-A3B's experts, from the router's logits to the sum, beside torch's own."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from benchmarks.gpu_report.bench import Bench, job, randomize
from benchmarks.gpu_report.jobs import Job, Row
from benchmarks.gpu_report.kernels import WEIGHTS
from octavo.backends.gpu import experts
from octavo.backends.gpu.weights import Matrix
from octavo.spec import ops
from octavo.spec.weights import WeightFormat

MIXTURE = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
}
TINY = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_TOKENS = [1, 16, 256, 1024, 8192]
_FORMATS = ["16 bits", "int4, AWQ", "mxfp4", "nvfp4", "fp8 activations, blocks"]


def jobs(smoke: bool) -> Iterator[Job]:
    for name in _FORMATS[: 1 if smoke else None]:
        yield job("experts", name, smoke, partial(_layer, format=WEIGHTS.get(name)))


def _layer(bench: Bench, format: WeightFormat | None) -> Iterator[Row]:
    _, plan = bench.plan(MIXTURE | {"num_hidden_layers": 1} | (TINY if bench.smoke else {}))
    runtime = bench.runtime
    [op] = (node.op for node in plan.config.graph if isinstance(node.op, ops.Experts))
    up, down = (
        Matrix(runtime, plan, replace(w, format=format), w.columns) for w in (op.up, op.down)
    )
    randomize(up), randomize(down)

    def ours(x: torch.Tensor, logits: torch.Tensor) -> None:
        routes = experts.route(runtime, ops.Route(op.top), logits, None, None, slots)
        wide = experts.multiply(runtime, up, None, x, routes, x.dtype)
        narrow = experts.multiply(runtime, down, None, gate(wide), routes, x.dtype)
        experts.combine(runtime, narrow, routes)

    def torchs(x: torch.Tensor, logits: torch.Tensor) -> None:
        shares, chosen = logits.softmax(1).topk(op.top)
        numbers, order = chosen.view(-1).sort()
        ends = torch.searchsorted(numbers, every, right=True, out_int32=True)
        wide = torch._grouped_mm(x[order // op.top], up.codes.mT, ends)
        narrow = torch._grouped_mm(gate(wide), down.codes.mT, ends)
        shares.to(x.dtype)[:, None] @ narrow[order.argsort()].view(len(x), op.top, -1)

    def gate(wide: torch.Tensor) -> torch.Tensor:
        return torch.mul(*wide.chunk(2, 1))

    every = torch.arange(op.up.experts, device=runtime.device)
    for tokens in [2] if bench.smoke else _TOKENS:
        x = bench.random(tokens, op.up.columns)
        slots = runtime.empty(tokens, 1, dtype=torch.int64).fill_(1)
        # Each run has routes of its own, so that the L2 cache holds no expert for long.
        runs = 16 if bench.real and tokens < 256 else 1
        logits = bench.random(runs, tokens, len(every), dtype=torch.float32)
        seconds, theirs = bench.seconds([partial(ours, x, each) for each in logits]), None
        if not bench.real:
            yield {"tokens": tokens, "microseconds": seconds * 1e6}
            continue
        if format is None and bench.device.isa in ("sm_90", "sm_100"):  # else torch has no kernel
            theirs = bench.seconds([partial(torchs, x, e) for e in logits])
        used = sum(len(each.topk(op.top).indices.unique()) for each in logits) / runs
        read = (up.nbytes + down.nbytes) * used / len(every)
        yield {
            "tokens": tokens,
            "microseconds": seconds * 1e6,
            "share of bandwidth": read / seconds / bench.bandwidth,
            "TFLOP/s": 2 * tokens * ops.multiplications(op) / seconds / 1e12,
            "time against torch's grouped matmul": seconds / theirs if theirs else None,
        }
