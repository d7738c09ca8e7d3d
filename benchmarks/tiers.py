"""Times what `--kv-cache-dir` gains after a restart, and what writing to it costs.

Runs with the folder and without alternate. Speculation is off.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

from contest.field import SMALL
from contest.limits import processor

from octavo import LLM, SamplingParams
from octavo.engine.engine import Engine


def start(folder: str, format: str) -> LLM:
    flags = {"kv_cache_dtype": format, "speculative_config": "none", "skip_tokenizer_init": True}
    return LLM(SMALL, device="cpu", kv_cache_dir=folder, **flags)


def answer(llm: LLM, seed: int, prompts: int, length: int, count: int) -> tuple[float, list]:
    rng = random.Random(seed)
    tokens = [rng.choices(range(100, 40_000), k=length) for _ in range(prompts)]
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=0)
    began = time.perf_counter()
    outputs = llm.generate(tokens, params, use_tqdm=False)
    return time.perf_counter() - began, [each.outputs for each in outputs]


def uncache(folder: str) -> None:
    """Has the system drop its copy of the files, as a reboot would."""
    for path in Path(folder).rglob("*.sqlite3"):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restart(folder: str, format: str, rounds: int) -> str:
    seconds: dict[str, list[float]] = {"cold": [], "restarted": [], "read from the disk": []}
    for turn in range(rounds):
        results = []
        for kind, taken in seconds.items():
            with start(folder, format) as llm:
                if kind == "read from the disk":
                    uncache(folder)
                own, result = answer(llm, turn, 1, 8191, 1)
            taken.append(own)
            results.append(result)
        if results.count(results[0]) < len(results):
            raise SystemExit("a hit gave other bits")
    times = {kind: statistics.median(each) for kind, each in seconds.items()}
    words = (f"{kind} {own:.2f} s ({times['cold'] / own:.0f}x)" for kind, own in times.items())
    return f"first token of 8K: {', '.join(words)}"


def writing(folder: str, format: str, rounds: int) -> str:
    """Short answers to new prompts write most for their time, which runs until all is written."""
    with start(folder, format) as llm:
        tiered = llm._offline.engine
        plain = Engine(tiered.plan, tiered.backend)  # on the same weights and memory
        ratios = []
        for turn in range(-1, rounds):  # the first touches the memory
            seconds = {}
            for engine in [plain, tiered][:: 1 if turn % 2 else -1]:
                llm._offline.engine = engine
                engine.reset()
                began = time.perf_counter()
                answer(llm, 1000 + turn, 4, 256, 8)
                if engine.tiers and engine.tiers.disk:
                    engine.save()
                    engine.tiers.disk.drain()
                seconds[engine] = time.perf_counter() - began
            ratios += [seconds[plain] / seconds[tiered]] * (turn >= 0)
        llm._offline.engine = tiered
        tiered.reset()
    low, median, high = statistics.quantiles(ratios)
    return (
        f"throughput while writing: {median:.3f} of that without (quartiles {low:.3f}, {high:.3f})"
    )


def main() -> None:
    parts = {"restart": (restart, 2), "writing": (writing, 20)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--under", help="where to make the folder (default: the temporary one)")
    given = parser.parse_args()
    print(f"{processor()}, {SMALL}, cache {given.kv_cache_dtype}")
    for name, (measure, rounds) in parts.items():
        if given.only in (None, name):
            with tempfile.TemporaryDirectory(dir=given.under) as folder:
                print(measure(folder, given.kv_cache_dtype, given.rounds or rounds), flush=True)


if __name__ == "__main__":
    main()
