"""Shows where Octavo's time goes on a CPU, as ratios from alternating runs.

    python benchmarks/overheads.py [PART ...] [--rounds 5] [--model NAME] [ENGINE FLAG VALUE ...]

The parts are kernels, attention, steps, start and scheduling. All take a few minutes on two
cores. Engine flags, such as `--quantization int8`, are laid over bfloat16 weights and an fp8 cache.
"""

import argparse
import compileall
import dataclasses
import gc
import itertools
import json
import logging
import random
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from contest.limits import Costs, Peaks, measure_rates
from launch import MODEL

import octavo
from octavo import LLM, SamplingParams
from octavo.engine.engine import Engine
from octavo.engine.start import start_engine
from octavo.planning.prepare import prepare
from octavo.spec.batch import Batch, LogitsRequest, SamplerOutput, SamplingMetadata, Segment
from octavo.spec.options import EngineOptions
from octavo.spec.request import Request

Flags = dict[str, Any]
Figures = Iterator[tuple[str, float]]  # a name comes once in each round

CACHE_BYTES = 384 * 2**20  # of 8-bit keys and values: more than a processor's caches hold
SEQUENCES = 128
SAMPLED = {
    "temperature": 0.8,
    "top_p": 0.9,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
}
# Prints the time of the first token.
FIRST_TOKEN = """
import json, sys, time
from octavo import LLM, SamplingParams
prompt, flags = json.loads(sys.argv[1])
LLM(**flags).generate(prompt, SamplingParams(max_tokens=1), use_tqdm=False)
print(time.time())
"""

rng = random.Random(0)


def tokens(count: int) -> list[int]:
    return rng.choices(range(100, 1000), k=count)


class Bare:
    """A back end that is stepped by hand, with a cache full of real keys and values."""

    def __init__(self, flags: Flags, sequences: int, length: int) -> None:
        size = 16
        self._stride = length // size
        shape = {"block_size": size, "num_gpu_blocks_override": sequences * self._stride}
        shape |= {"max_model_len": length, "max_num_batched_tokens": 1024, "max_num_seqs": 64}
        options = EngineOptions.from_keywords(flags | shape)
        engine = start_engine(options, *prepare(options))
        self.plan, self._backend = engine.plan, engine.backend
        # Prefilling all of it would take minutes, and untouched pages cost nothing to read.
        self.step(1, 0, 4 * size)
        config = self.plan.config
        for memory in self._backend.cache.memory:
            leaves = memory.reshape((self.plan.blocks + 1) * config.specs[0].kv_heads, -1)
            leaves[:] = np.resize(leaves[1:5], leaves.shape)  # the first head of blocks 1 to 4

    def step(self, sequences: int, start: int, count: int, repeats: int = 1) -> float:
        """The median seconds for `count` more tokens of each sequence."""
        batch, used = Batch(tokens(sequences * count)), -(-(start + count) // self.plan.block_size)
        for index in range(sequences):
            first = 1 + index * self._stride
            batch.segments.append(Segment(start, count, [list(range(first, first + used))]))
            batch.logits_requests.append(LogitsRequest((index + 1) * count - 1, SamplingMetadata()))
        return statistics.median(
            timed(lambda: self._backend.submit(batch)()) for _ in range(repeats)
        )


def timed(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def kernels(flags: Flags, rounds: int) -> Figures:
    """Whole steps against the machine's peaks, so norms and activations count as lost time."""
    bare = Bare(flags, 16, 1024)
    plan, costs = bare.plan, Costs(bare.plan.config)
    costs.token_bytes = plan.block_bytes / plan.block_size
    # Of an embedding table that is not the head too, a step reads next to nothing.
    table = 0 if plan.config.tied else plan.config.vocab_size * plan.config.hidden_size
    costs.weight_bytes = plan.weights_bytes - table * plan.dtype.bits / 8
    for _ in range(rounds):
        peaks = Peaks.of(measure_rates(plan.device.threads), plan.device.isa)
        yield "machine: bandwidth, GB/s", peaks.bandwidth / 1e9
        yield "machine: peak for matmuls, GFLOP/s", peaks.products / 1e9
        yield "machine: peak for attention, GFLOP/s", peaks.attention / 1e9
        for name, sequences, length in (("matmuls", 16, 64), ("with attention", 1, 1024)):
            share = costs.prefill(peaks, sequences, length) / bare.step(sequences, 0, length)
            yield f"prefill of {sequences} x {length} ({name}), share of peak", share
        for name, sequences, context, repeats in (("bandwidth", 1, 32, 25), ("limit", 16, 1023, 5)):
            seconds = bare.step(sequences, context, 1, repeats)
            share = costs.decode(peaks, sequences, context) / seconds
            yield f"decode of {sequences} after {context} tokens, share of {name}", share


def attention(flags: Flags, rounds: int) -> Figures:
    """A decode step with long contexts, less the same step with empty ones."""
    config = prepare(EngineOptions.from_keywords(flags))[1].config
    length = min(4096, config.max_length)
    sequences = min(64, -int(-CACHE_BYTES // (length * Costs(config).token_bytes)))
    names = ("bfloat16", "fp8", "int8")
    bares = {name: Bare(flags | {"kv_cache_dtype": name}, sequences, length) for name in names}
    for _ in range(rounds):
        cost = {
            name: bare.step(sequences, length - 1, 1, 5) - bare.step(sequences, 0, 1, 5)
            for name, bare in bares.items()
        }
        for name in names:
            yield f"a cached token in {name}, ns", 1e9 * cost[name] / (sequences * (length - 1))
        for name in names[1:]:
            yield f"a cached token in {name}, over bfloat16", cost[name] / cost["bfloat16"]


def steps(flags: Flags, rounds: int) -> Figures:
    """Full decode steps of `LLM.generate`, with the detokenizer. Prompts share a cached prefix."""
    llm = LLM(**flags | {"max_num_seqs": SEQUENCES, "max_model_len": 512})
    backend = llm._offline.engine.backend
    submit, calls = backend.submit, []

    def watched(batch: Batch) -> Callable[[], list[SamplerOutput]]:
        began = time.perf_counter()
        results = submit(batch)()
        full = len(batch.tokens) == len(batch.logits_requests) == SEQUENCES
        calls.append((began, time.perf_counter(), full))
        return lambda: results

    def run(**settings: float) -> tuple[float, float]:
        """A step's seconds, and the share of them that is spent outside the back end."""
        calls.clear()
        params = SamplingParams(max_tokens=7, ignore_eos=True, **settings)
        llm.generate([prefix + tokens(1) for _ in range(SEQUENCES)], params, use_tqdm=False)
        pairs = list(itertools.pairwise(calls))[1:]  # the first step starts the detokenizers
        spans = [(b[0] - a[0], b[0] - a[1]) for a, b in pairs if a[2] and b[2]]
        whole, outside = map(statistics.median, zip(*spans, strict=True))
        return whole, outside / whole

    backend.submit, prefix = watched, tokens(128)
    for _ in range(rounds):
        greedy, sampled = run(temperature=0), run(**SAMPLED)
        yield f"a greedy step of {SEQUENCES} sequences, ms", 1e3 * greedy[0]
        yield "Python and scheduling, share of a greedy step", greedy[1]
        yield "Python and scheduling, share of a sampled step", sampled[1]
        yield "a step with temperature, top-p and penalties, over greedy", sampled[0] / greedy[0]


def start(flags: Flags, rounds: int) -> Figures:
    """From a new process to its first token."""

    def first_token(prompt: str | list[int], **more: bool | str) -> float:
        command = [sys.executable, "-c", FIRST_TOKEN, json.dumps([prompt, flags | more])]
        began, done = time.time(), subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return float(done.stdout) - began

    for folder in octavo.__path__:  # as an installer does; a checkout may have no bytecode
        compileall.compile_dir(folder, quiet=1)
    for _ in range(rounds):
        bare = first_token(tokens(1), skip_tokenizer_init=True)
        yield "start to first token without a tokenizer, s", bare
        if not flags.get("skip_tokenizer_init"):
            yield "start to first token, s", (whole := first_token("Hello"))
            plain = first_token("Hello", kv_cache_dtype="auto")
            yield "start to first token, over the same with no cache format to check", whole / plain


class Instant:
    """A back end that computes nothing."""

    overlaps = False

    def submit(self, batch: Batch) -> Callable[[], list[SamplerOutput]]:
        return lambda: [SamplerOutput(7, 0.0, 0, [])] * len(batch.logits_requests)


def scheduling(flags: Flags, rounds: int) -> Figures:
    """The engine's time for each token that it writes, as one thing grows tenfold."""
    plan = prepare(EngineOptions.from_keywords(flags | {"max_model_len": 1024}))[1]
    params, ids = SamplingParams(temperature=0), itertools.count()

    def engine(running: int, blocks: int) -> Engine:
        sizes = {"max_num_seqs": running, "blocks": blocks, "max_num_batched_tokens": 2**16}
        return Engine(dataclasses.replace(plan, prefix_caching=True, **sizes), Instant())

    def per_token(engine: Engine, count: int, tokens_in: int, tokens_out: int) -> float:
        rest, names = tokens(tokens_in - 1), itertools.islice(ids, count)
        requests = [Request(str(i), [i, *rest], params, tokens_out, seed=0) for i in names]
        began = time.thread_time()
        for request in requests:
            engine.add(request)
        while engine.busy:
            engine.step()
        return (time.thread_time() - began) / (count * tokens_out)

    filled = {times: engine(32, 10_000 * times) for times in (1, 10)}
    for each in filled.values():
        per_token(each, each.plan.blocks * plan.block_size // 1000 + 32, 1008, 1)
    gc.freeze()  # as a server's engine does, or a walk over the libraries falls on some one case
    cases: dict[str, Callable[[int], float]] = {
        "100 running requests": lambda n: per_token(engine(100 * n, 10**5), 1000, 32, 32),
        "a queue of 500": lambda n: per_token(engine(32, 1000), 500 * n, 32, 16),
        "10,000 cached blocks": lambda n: per_token(filled[n], 500, 256, 16),
    }
    for _ in range(rounds):
        for name, case in cases.items():
            small, large = case(1), case(10)
            yield f"scheduling a token with {name}, µs", 1e6 * small
            yield f"scheduling with ten times {name}, over that", large / small


PARTS = {part.__name__: part for part in (kernels, attention, steps, start, scheduling)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=list(PARTS), metavar="PART")
    parser.add_argument("--rounds", type=int, default=5)
    defaults = {"model": MODEL, "dtype": "bfloat16", "kv_cache_dtype": "fp8", "device": "cpu"}
    for field in dataclasses.fields(EngineOptions):
        name, default = "--" + field.name.replace("_", "-"), defaults.get(field.name)
        parser.add_argument(name, default=default, nargs="?", const=True, help=argparse.SUPPRESS)
    flags = {name: value for name, value in vars(parser.parse_args()).items() if value is not None}
    parts, rounds = flags.pop("parts"), flags.pop("rounds")
    flags["speculative_config"] = "none"  # answers to random tokens loop
    if rounds < 1 or not set(parts) <= set(PARTS):
        parser.error(f"give at least one round, and parts from {', '.join(PARTS)}")
    logging.disable(logging.INFO)
    print("| measure | median | range |\n|---|---|---|")
    for part in parts:
        figures = defaultdict(list)
        for name, value in PARTS[part](flags, rounds):
            figures[name].append(value)
        for name, values in figures.items():
            middle, low, high = statistics.median(values), min(values), max(values)
            print(f"| {name} | {middle:.4g} | {low:.4g} to {high:.4g} |", flush=True)


if __name__ == "__main__":
    main()
