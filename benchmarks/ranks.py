"""Ranks against one process on the same cores: throughput, and the memory of each rank.

    python benchmarks/ranks.py [MODEL] [--rounds 3] [--layouts 1x1 2x1 1x2] [engine flags]

A layout is TPxPP. The default model has the shape of Llama 3.2 1B and random weights. All layouts
stay loaded and take turns, so that a machine whose speed drifts slows them alike. Linux only.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

from octavo import SamplingParams
from octavo.cli.parser import Parser
from octavo.engine.offline import OfflineEngine
from octavo.planning import sysfs
from octavo.spec.options import EngineOptions

ONE_BILLION = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "max_position_embeddings": 8192,
    "num_attention_heads": 32,
    "num_hidden_layers": 16,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
    "vocab_size": 128256,
}
DEFAULTS = ["--skip-tokenizer-init", "--no-enable-prefix-caching", "--kv-cache-dtype=fp8"]
DEFAULTS += ["--speculative-config=none"]


def peak_mib(pid: int) -> int:
    return sysfs.table(Path(f"/proc/{pid}/status"))["VmHWM"] // 1024


def hold(flags: list[str], own: argparse.Namespace, pipe: Connection) -> None:
    """Runs the workload each time it is asked, in a process of its own."""
    [options] = Parser("ranks.py", "", EngineOptions).read(flags)
    offline_engine = OfflineEngine(options)
    offline_engine.start()
    pid, vocabulary = os.getpid(), range(offline_engine.plan.config.vocab_size)
    ranks = list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
    params = SamplingParams(temperature=0, max_tokens=own.output_len, ignore_eos=True)
    pipe.send(offline_engine.plan.peak_bytes // 2**20)
    while (seed := pipe.recv()) is not None:
        rng = random.Random(seed)
        prompts = [rng.choices(vocabulary, k=own.input_len) for _ in range(own.num_prompts)]
        began = time.perf_counter()
        offline_engine.complete(
            [offline_engine.accept(each, params) for each in prompts], show_progress=False
        )
        pipe.send(time.perf_counter() - began)
    pipe.send((list(map(peak_mib, ranks or [pid])), peak_mib(pid) if ranks else 0))
    offline_engine.engine.close()


def compare(model: list[str], own: argparse.Namespace) -> None:
    pipes, planned, context = {}, {}, multiprocessing.get_context("spawn")
    for layout in own.layouts:
        tp, pp = layout.split("x")
        pipes[layout], theirs = context.Pipe()
        flags = [*model, "-tp", tp, "-pp", pp]
        context.Process(target=hold, args=(flags, own, theirs), daemon=True).start()
        theirs.close()
        planned[layout] = pipes[layout].recv()
    seconds: dict[str, list[float]] = {layout: [] for layout in pipes}
    for turn in range(own.rounds):
        for layout in own.layouts[:: -1 if turn % 2 else 1]:
            pipes[layout].send(turn)
            seconds[layout].append(pipes[layout].recv())
    tokens = own.num_prompts * (own.input_len + own.output_len)
    print("| TP x PP | tokens/s | of the first (range) | MiB a rank | planned | engine's MiB |")
    print("|---|---|---|---|---|---|")
    for layout, pipe in pipes.items():
        pipe.send(None)
        ranks, engine = pipe.recv()
        ratios = [a / b for a, b in zip(seconds[own.layouts[0]], seconds[layout], strict=True)]
        share = f"{statistics.median(ratios):.0%} ({min(ratios):.0%} to {max(ratios):.0%})"
        speed, memory = tokens / statistics.median(seconds[layout]), ", ".join(map(str, ranks))
        print(f"| {layout} | {speed:.1f} | {share} | {memory} | {planned[layout]} | {engine} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--layouts", nargs="+", default=["1x1", "2x1", "1x2"])
    sizes = {"--rounds": 3, "--num-prompts": 4, "--input-len": 1024, "--output-len": 100}
    for flag, default in sizes.items():
        parser.add_argument(flag, type=int, default=default)
    own, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        if not flags or flags[0].startswith("-"):
            Path(folder, "config.json").write_text(json.dumps(ONE_BILLION))
            flags = [folder, "--load-format=dummy", *flags]
        compare([flags[0], *DEFAULTS, *flags[1:]], own)


if __name__ == "__main__":
    main()
