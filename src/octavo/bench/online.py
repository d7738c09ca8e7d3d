"""Times requests on a running server."""

import asyncio
import itertools
import math
import random
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from octavo.bench.client import ApiClient
from octavo.console import progress
from octavo.spec.errors import OctavoError


@dataclass
class Timing:
    sent: float
    arrivals: list[float] = field(default_factory=list)  # of the chunks that hold a choice
    prompt_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


async def time_requests(
    remote: ApiClient,
    path: str,
    bodies: list[dict[str, Any]],
    rate: float,
    concurrency: int | None,
    seed: int,
) -> tuple[float, list[Timing]]:
    """Sends `rate` requests a second, at random moments. Returns the seconds that all took."""
    rng, slots = random.Random(seed), asyncio.Semaphore(concurrency or len(bodies))
    gaps = [rng.expovariate(rate) if rate < math.inf else 0.0 for _ in bodies[1:]]

    async def send(body: dict[str, Any], delay: float) -> Timing:
        await asyncio.sleep(delay)
        async with slots:
            timing = await _time_one(remote, path, body)
        advance(1)
        return timing

    with progress("Requests", len(bodies)) as advance:
        began = time.perf_counter()
        timings = await asyncio.gather(*map(send, bodies, itertools.accumulate(gaps, initial=0.0)))
        return time.perf_counter() - began, timings


async def _time_one(remote: ApiClient, path: str, body: dict[str, Any]) -> Timing:
    timing = Timing(time.perf_counter())
    try:
        async for chunk in remote.stream(path, body | {"stream_options": {"include_usage": True}}):
            if chunk.get("choices"):
                timing.arrivals.append(time.perf_counter())
            if usage := chunk.get("usage"):
                timing.prompt_tokens = usage["prompt_tokens"]
                timing.output_tokens = usage["completion_tokens"]
        if not timing.arrivals:
            timing.error = "the stream was empty."
    except OctavoError as error:
        timing.error = str(error)
    return timing


def summarize(seconds: float, timings: list[Timing]) -> dict[str, float]:
    good = [timing for timing in timings if timing.error is None]
    prompt, output = sum(t.prompt_tokens for t in good), sum(t.output_tokens for t in good)
    results = {
        "duration": seconds,
        "completed": len(good),
        "failed": len(timings) - len(good),
        "total_input_tokens": prompt,
        "total_output_tokens": output,
        "request_throughput": len(good) / seconds,
        "output_throughput": output / seconds,
        "total_token_throughput": (prompt + output) / seconds,
    }
    latencies = {
        "ttft": [t.arrivals[0] - t.sent for t in good],
        "tpot": [
            (t.arrivals[-1] - t.arrivals[0]) / (t.output_tokens - 1)
            for t in good
            if t.output_tokens > 1
        ],
        "itl": [b - a for t in good for a, b in itertools.pairwise(t.arrivals)],
    }
    for name, values in latencies.items():
        milliseconds = 1000 * np.array(values or [0.0])
        results[f"mean_{name}_ms"] = float(milliseconds.mean())
        results[f"median_{name}_ms"] = float(np.median(milliseconds))
        results[f"p99_{name}_ms"] = float(np.percentile(milliseconds, 99))
    return results
