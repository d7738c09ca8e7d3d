"""Shows what ten times each input of a request costs, beside what the budget claims for it.

The model is one small layer of random weights, so that the work around it shows. Each row has a
fresh server. Memory is by how much the first request raises the peaks of both processes, and times
are the medians of the next ones. No two requests share a prefix or a grammar.
"""

import argparse
import json
import random
import re
import statistics
import string
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from launch import MODEL, serve

MIB = 2**20
BUDGET = 1024 * MIB
SHAPE = {"num_hidden_layers": 1, "hidden_size": 72, "head_dim": 8, "max_position_embeddings": 65536}
TEMPLATE = "{{ messages[0].content }}{{ tools | tojson if tools }}"
DASHES = 423  # SmolLM2's token for "--"
Json = dict[str, Any]


def words(count: int) -> list[str]:
    return ["".join(random.choices(string.ascii_lowercase, k=6)) for _ in range(count)]


def chat(text: str = "Hi", **fields: Any) -> Json:
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 32, "ignore_eos": True}
    return body | {"cache_salt": words(1)[0]} | fields


def schema(properties: int) -> Json:
    names = words(properties)
    return {"properties": {name: {"type": "integer"} for name in names}, "required": names}


def stops(count: int) -> Json:
    nearly = ["-" * 1018 + word for word in words(count)]
    return chat(stop=nearly, n=16, max_tokens=600, logit_bias={DASHES: 100})


def tools(count: int) -> Json:
    functions = [{"function": {"name": name, "parameters": schema(2)}} for name in words(count)]
    return chat(tools=functions, tool_choice="required", truncate_prompt_tokens=1000)


def rules(count: int) -> Json:
    chain = [f'r{i} ::= "{word}" r{i + 1}' for i, word in enumerate(words(count))]
    grammar = "\n".join(["root ::= r0", *chain, f'r{count} ::= "."'])
    return chat(structured_outputs={"grammar": grammar})


INPUTS: dict[str, tuple[int, Callable[[int], Json]]] = {
    "tokens of the prompt": (3000, lambda count: chat(" tide" * count)),
    "KB cut to 100 tokens": (1500, lambda kb: chat(" tide" * 200 * kb, truncate_prompt_tokens=100)),
    "stop strings": (25, stops),
    "choices": (100, lambda count: chat(" tide" * 1000, n=count, logprobs=True, top_logprobs=5)),
    "tools": (90, tools),
    "properties of a schema": (300, lambda count: chat(structured_outputs={"json": schema(count)})),
    "rules of a grammar": (100, rules),
}


def fetch(url: str, body: Json | None = None) -> str:
    with urllib.request.urlopen(url, body and json.dumps(body).encode()) as response:
        return response.read().decode()


def memory(processes: list[psutil.Process], field: str) -> int:
    statuses = (Path(f"/proc/{each.pid}/status").read_text() for each in processes)
    return sum(1024 * int(re.search(rf"{field}:\s+(\d+)", each)[1]) for each in statuses)


def measure(url: str, pid: int, make: Callable[[], Json], rounds: int) -> list[float]:
    """Seconds in all, seconds of the server's own process, MiB taken and MiB claimed."""
    route, server = f"{url}/v1/chat/completions", psutil.Process(pid)
    processes = [server, *server.children()]
    fetch(route, chat(" tide" * 2048, n=128, structured_outputs={"regex": "[a-z]+"}))  # warms up
    for process in processes:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
    before, claimed = memory(processes, "VmRSS"), 0.0
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(fetch, route, make())
        while not answer.done():
            share = re.search(r"request_memory_usage_perc\{.*\} (\S+)", fetch(f"{url}/metrics"))[1]
            claimed = max(claimed, float(share) * BUDGET)
        answer.result()
    taken, times = memory(processes, "VmHWM") - before, []
    for _ in range(rounds):
        body = make()
        began, used = time.monotonic(), sum(server.cpu_times()[:2])
        fetch(route, body)
        times.append((time.monotonic() - began, sum(server.cpu_times()[:2]) - used))
    return [*map(statistics.median, zip(*times, strict=True)), taken / MIB, claimed / MIB]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    flags = [MODEL, "--load-format", "dummy", "--hf-overrides", json.dumps(SHAPE)]
    flags += ["--chat-template", TEMPLATE, "--request-memory-bytes", str(BUDGET)]
    flags += ["--speculative-config", "none"]  # the answers of random weights loop
    random.seed(0)
    print(f"{'':30}{'seconds':>12}{'in the server':>14}{'MiB taken':>12}{'MiB claimed':>12}")
    for name, (least, make) in INPUTS.items():
        for size in (least, 10 * least):
            with serve(*flags) as (url, pid):
                row = measure(url, pid, partial(make, size), given.rounds)
            print("{:7} {:22}{:12.2f}{:14.2f}{:12.1f}{:12.1f}".format(size, name, *row), flush=True)


if __name__ == "__main__":
    main()
