"""Compares the server's throughput in each dialect with that of `LLM`, in alternating runs.

All answer the same chats, which the server streams. Every run starts with an empty prefix cache.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import aiohttp
from launch import MODEL, serve

WORDS = "the sea came in over old stone and left salt on every road to town by first light"
Chats = list[list[dict[str, str]]]


def offline(model: str, cache: str, chats: Chats, length: int) -> tuple[int, float]:
    """The tokens, and their seconds."""
    from octavo import LLM, SamplingParams

    with LLM(
        model, kv_cache_dtype=cache, generation_config="vllm", speculative_config="none"
    ) as llm:
        began = time.perf_counter()
        outputs = llm.chat(
            chats, SamplingParams(max_tokens=length, ignore_eos=True), use_tqdm=False
        )
        seconds = time.perf_counter() - began
    return sum(len(o.prompt_token_ids) + len(o.outputs[0].token_ids) for o in outputs), seconds


def bodies(chat: list[dict[str, str]], prompt: list[int], length: int) -> dict[str, dict[str, Any]]:
    usage = {"max_tokens": length, "stream_options": {"include_usage": True}}
    return {
        "completions": {"prompt": prompt} | usage,
        "chat/completions": {"messages": chat} | usage,
        "responses": {"input": chat, "max_output_tokens": length},
        "messages": {"messages": chat, "max_tokens": length},
    }


async def stream(session: aiohttp.ClientSession, path: str, body: dict[str, Any]) -> int:
    """The tokens of the prompt and the answer."""
    usage: dict[str, int] = {}
    async with session.post(path, json=body | {"stream": True, "ignore_eos": True}) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                usage = event.get("response", event).get("usage") or usage
    names = ("input_tokens", "cache_read_input_tokens", "output_tokens")
    return usage.get("total_tokens") or sum(usage[name] for name in names)


async def served(url: str, chats: Chats, length: int, turn: int) -> dict[str, tuple[int, float]]:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    settings: dict[str, Any] = {"connector": connector, "timeout": timeout}
    async with aiohttp.ClientSession(url, raise_for_status=True, **settings) as session:
        requests, results = [], {}
        for chat in chats:
            async with session.post("/tokenize", json={"messages": chat}) as response:
                requests.append(bodies(chat, (await response.json())["tokens"], length))
        names = list(requests[0])
        for name in (
            names[(turn + at) % len(names)] for at in range(len(names))
        ):  # each leads once
            (await session.post("/reset_prefix_cache")).release()
            began = time.perf_counter()
            tokens = await asyncio.gather(
                *(stream(session, f"/v1/{name}", r[name]) for r in requests)
            )
            results[name] = sum(tokens), time.perf_counter() - began
    return {name: results[name] for name in names}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--kv-cache-dtype", default="fp8")
    parser.add_argument("--num-prompts", type=int, default=64)
    parser.add_argument("--input-len", type=int, default=128, help="words, of about a token each")
    parser.add_argument("--output-len", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=4)
    given, rng = parser.parse_args(), random.Random(0)
    texts = (
        " ".join(rng.choices(WORDS.split(), k=given.input_len)) for _ in range(given.num_prompts)
    )
    chats = [[{"role": "user", "content": text}] for text in texts]
    model, cache, length = given.model, given.kv_cache_dtype, given.output_len
    ratios: dict[str, list[float]] = {}
    for turn in range(given.rounds):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
            tokens, seconds = apart.submit(offline, model, cache, chats, length).result()
        with serve(
            model, "--kv-cache-dtype", cache, "--generation-config", "vllm", "-sc", "none"
        ) as (url, _):
            results = asyncio.run(served(url, chats, length, turn))
        line = f"offline {tokens / seconds:.0f}"
        for name, (count, taken) in results.items():
            if count != tokens:
                raise SystemExit(f"/v1/{name} counted {count} tokens, and LLM {tokens}")
            ratios.setdefault(name, []).append(seconds / taken)
            line += f", {name} {count / taken:.0f}"
        print(line, "tokens/s", flush=True)
    for name, each in ratios.items():
        print(f"/v1/{name}: {statistics.median(each):.1%} of offline (median)")


if __name__ == "__main__":
    main()
