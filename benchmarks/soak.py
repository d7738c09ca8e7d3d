"""Loads a server whose cache is too small, with clients of which a tenth hang up and a tenth send
bad input. It fails unless every good request is answered, no block leaks and memory is flat."""

import argparse
import asyncio
import json
import random
import sys
import time
from collections import Counter
from contextlib import suppress
from typing import Any

import aiohttp
import psutil
from launch import MODEL, serve
from prometheus_client.parser import text_string_to_metric_families

KINDS = 48  # different good requests; each must get the same answer every time
MOST_GROWTH = 0.02
BAD = [
    b"{",
    b"[" * 5000,
    b'{"prompt": ""}',
    b'{"prompt": "\\ud800"}',
    b'{"prompt": [999999999]}',
    b'{"prompt": "a", "temperature": NaN}',
    b'{"prompt": "a", "max_tokens": -1, "stream": true}',
    b'{"prompt": "a", "structured_outputs": {"regex": "("}}',
    b'{"prompt": "%s"}' % (b"word " * 1000),
]


def good_request(kind: int) -> dict[str, Any]:
    rng = random.Random(kind)
    prompt = rng.choices(range(100, 10_000), k=rng.randint(8, 96))
    body = {"prompt": prompt, "max_tokens": rng.randint(8, 96), "seed": kind, "ignore_eos": True}
    return body | ({"structured_outputs": {"regex": "[a-z ]{900}"}} if kind % 8 == 0 else {})


class Soak:
    def __init__(self, session: aiohttp.ClientSession, seconds: float) -> None:
        self.session = session
        self.end = time.monotonic() + seconds
        self.counts: Counter[str] = Counter()
        self.answers: dict[int, str] = {}

    async def client(self, index: int) -> None:
        rng = random.Random(index)
        act = {0: self.hang_up, 1: self.misbehave}.get(index % 10, self.behave)
        while time.monotonic() < self.end:
            await act(rng)

    async def behave(self, rng: random.Random) -> None:
        kind = rng.randrange(KINDS)
        body = good_request(kind)
        try:
            text, tokens = await self.ask(body, stream=rng.random() < 0.5)
        except (aiohttp.ClientError, KeyError):
            self.counts["FAILED good requests"] += 1
            return
        right = tokens == body["max_tokens"] and self.answers.setdefault(kind, text) == text
        self.counts["good requests answered" if right else "FAILED to repeat an answer"] += 1

    async def hang_up(self, rng: random.Random) -> None:
        """Leaves after a while, which is mostly in the queue, or at its first token."""
        body = good_request(rng.randrange(KINDS)) | {"max_tokens": 400}
        if rng.random() < 0.5:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.ask(body, rng.random() < 0.5), rng.uniform(0, 5))
            self.counts["hang-ups after a time"] += 1
        else:
            async with self.session.post("/v1/completions", json=body | {"stream": True}) as reply:
                await reply.content.readline()
                reply.close()
            self.counts["hang-ups while running"] += 1

    async def misbehave(self, rng: random.Random) -> None:
        async with self.session.post("/v1/completions", data=rng.choice(BAD)) as reply:
            refused = reply.status == 400 and "error" in await reply.json()
        self.counts["bad requests refused" if refused else "FAILED to refuse"] += 1
        await asyncio.sleep(rng.uniform(0, 2))

    async def ask(self, body: dict[str, Any], stream: bool) -> tuple[str, int]:
        if stream:
            body = body | {"stream": True, "stream_options": {"include_usage": True}}
        async with self.session.post("/v1/completions", json=body) as reply:
            lines = (await reply.read()).splitlines()
        chunks = [json.loads(line.removeprefix(b"data:")) for line in lines if line.endswith(b"}")]
        text = "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])
        return text, chunks[-1]["usage"]["completion_tokens"]

    async def metrics(self) -> dict[str, float]:
        async with self.session.get("/metrics") as reply:
            families = text_string_to_metric_families(await reply.text())
        return {s.name.removeprefix("vllm:"): s.value for each in families for s in each.samples}


async def soak(url: str, pid: int, clients: int, seconds: float) -> list[str]:
    """Returns what went wrong."""
    processes = [psutil.Process(pid), *psutil.Process(pid).children()]
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=600)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
        run = Soak(session, seconds)
        load, memory = asyncio.gather(*map(run.client, range(clients))), []
        for tenth in range(1, 11):
            await asyncio.sleep(seconds / 10)
            memory.append([process.memory_info().rss / 2**20 for process in processes])
            front, engine = memory[-1]
            print(f"{tenth * seconds / 10:4.0f} s: server {front:.1f} MiB, engine {engine:.1f} MiB")
        await load
        await asyncio.sleep(1)
        metrics = await run.metrics()
    left = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    report = {
        name: metrics[name] for name in ("num_preemptions_total", "generation_tokens_total", *left)
    }
    for name, value in sorted({**run.counts, **report}.items()):
        print(f"{name}: {value:g}")
    faults = [name for name in run.counts if name.startswith("FAILED")]
    faults += [f"{name} is not 0 at the end" for name in left if metrics[name]]
    if not metrics["num_preemptions_total"]:
        faults.append("nothing was preempted")
    if any(
        last > (1 + MOST_GROWTH) * early for early, last in zip(memory[2], memory[-1], strict=True)
    ):
        faults.append("memory grew after the warm-up")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=300)
    given = parser.parse_args()
    cache = ["--kv-cache-dtype", "fp8", "--kv-cache-memory-bytes", "48M", "--max-model-len", "512"]
    with serve(given.model, *cache) as (url, pid):
        faults = asyncio.run(soak(url, pid, given.clients, given.seconds))
    sys.exit("; ".join(faults) or None)


if __name__ == "__main__":
    main()
