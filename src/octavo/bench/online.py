"""Times requests on a running server."""

import asyncio
import itertools
import math
import random
import time
from dataclasses import dataclass, field
from typing import Any

from octavo.bench.client import ApiClient
from octavo.console import progress
from octavo.spec.errors import OctavoError

_EVEN = 1e12  # a burstiness above which the gaps are alike


@dataclass
class Timing:
    sent: float
    arrivals: list[float] = field(default_factory=list)  # of the chunks that hold a choice
    text: str = ""
    prompt_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None

    def latencies(self) -> dict[str, list[float]]:
        """In seconds. An answer of one token has no TPOT, and one that failed has none at all."""
        if self.error is not None:
            return {"ttft": [], "tpot": [], "itl": [], "e2el": []}
        first, last, later = self.arrivals[0], self.arrivals[-1], self.output_tokens - 1
        return {
            "ttft": [first - self.sent],
            "tpot": [(last - first) / later] if later > 0 else [],
            "itl": [b - a for a, b in itertools.pairwise(self.arrivals)],
            "e2el": [last - self.sent],
        }


def moments(count: int, rate: float, burstiness: float, seed: int) -> list[float]:
    """When to send, in seconds. Gaps are gamma-distributed, and scaled to average 1 / `rate`."""
    rng = random.Random(seed)
    even = burstiness > _EVEN
    gaps = [1.0 if even else rng.gammavariate(burstiness, 1) for _ in range(count - 1)]
    scale = len(gaps) / rate / (math.fsum(gaps) or 1)
    return [moment * scale for moment in itertools.accumulate(gaps, initial=0.0)]


async def time_requests(
    remote: ApiClient,
    path: str,
    bodies: list[dict[str, Any]],
    delays: list[float],
    concurrency: int | None,
    pooling: bool = False,
) -> tuple[float, list[Timing]]:
    """Sends each request after its delay. Returns the seconds that all took."""
    slots = asyncio.Semaphore(concurrency or len(bodies))

    async def send(body: dict[str, Any], delay: float) -> Timing:
        await asyncio.sleep(delay)
        async with slots:
            timing = await (_time_whole if pooling else _time_one)(remote, path, body)
        advance(1)
        return timing

    with progress("Requests", len(bodies)) as advance:
        began = time.perf_counter()
        timings = await asyncio.gather(*map(send, bodies, delays))
        return time.perf_counter() - began, timings


async def _time_whole(remote: ApiClient, path: str, body: dict[str, Any]) -> Timing:
    timing = Timing(time.perf_counter())
    try:
        usage = (await remote.post(path, body)).get("usage") or {}
        timing.arrivals.append(time.perf_counter())
        timing.prompt_tokens = usage.get("prompt_tokens") or usage.get("total_tokens") or 0
    except OctavoError as error:
        timing.error = str(error)
    return timing


async def _time_one(remote: ApiClient, path: str, body: dict[str, Any]) -> Timing:
    timing = Timing(time.perf_counter())
    try:
        async for chunk in remote.stream(path, body | {"stream_options": {"include_usage": True}}):
            if choices := chunk.get("choices"):
                timing.arrivals.append(time.perf_counter())
                match choices:
                    case [{"text": str(piece)} | {"delta": {"content": str(piece)}}, *_]:
                        timing.text += piece
            if usage := chunk.get("usage"):
                timing.prompt_tokens = usage["prompt_tokens"]
                timing.output_tokens = usage["completion_tokens"]
        if not timing.arrivals:
            timing.error = "the stream was empty."
    except OctavoError as error:
        timing.error = str(error)
    return timing
