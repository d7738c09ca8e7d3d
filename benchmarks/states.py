"""What recurrent layers cost on the CPU, on the `hybrid` workload's model with random weights:
their time for a token as a sequence grows, and the price of taking snapshots."""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import octavo
from octavo.backends.cpu.backend import CpuBackend
from octavo.checkpoint.tensors import open_weights
from octavo.graph.sharding import lower
from octavo.planning.prepare import prepare
from octavo.spec.batch import Backend, Batch, SamplerOutput, Segment
from octavo.spec.options import EngineOptions
from octavo.spec.rank import Rank

MODEL = str(Path(__file__).parent / "contest" / "qwen3.5-0.8b")
FLAGS = {"device": "cpu", "load_format": "dummy", "skip_tokenizer_init": True}
FLAGS |= {"max_model_len": 17408, "kv_cache_dtype": "fp8", "speculative_config": "none"}
LAYERS = range(3)  # those before the first attention
CHUNK, DECODES = 256, 32
POSITIONS = (1024, 4096, 16384)


def spread(values: list[float], digits: int) -> str:
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def growth(rounds: int) -> None:
    """The first stage of a pipeline, whose results go nowhere."""
    source, plan = prepare(EngineOptions(MODEL, **FLAGS))
    nowhere = SimpleNamespace(send=lambda rows: None)
    backend = CpuBackend(plan, Rank(LAYERS, last=False, communicator=nowhere))
    backend.load(lower(plan.config, 1, LAYERS).weights, open_weights(source, plan.config, True))
    backend.allocate(plan)
    rng, position = random.Random(0), 0

    def step(count: int) -> float:
        """Microseconds for a token and layer."""
        nonlocal position
        batch = Batch(rng.choices(range(40_000), k=count), [Segment(position, count, [])])
        position, began = position + count, time.perf_counter()
        backend.submit(batch)()
        return (time.perf_counter() - began) / count / len(LAYERS) * 1e6

    prefills, decodes = ({each: [] for each in POSITIONS} for _ in range(2))
    for _ in range(rounds):
        position = 0
        for reached in POSITIONS:
            while position < reached - CHUNK:
                step(CHUNK)
            prefills[reached].append(step(CHUNK))
            decodes[reached].append(statistics.median(step(1) for _ in range(DECODES)))
    for each in POSITIONS:
        times = f"prefill {spread(prefills[each], 0)}, decode {spread(decodes[each], 0)}"
        print(f"at {each:,} tokens, in µs for a token and layer: {times}")


def snapshots(rounds: int) -> None:
    """Answers take the most snapshots for their work. The steps that take one alternate with those
    that do not, which cancels the machine's changes of speed."""
    rng = random.Random(0)
    params = octavo.SamplingParams(temperature=0, max_tokens=144, ignore_eos=True)
    for requests in (1, 8):
        with octavo.LLM(MODEL, **FLAGS) as llm:
            steps, shares = _timed(llm._offline.engine.backend), []
            for _ in range(1 + rounds):
                prompts = [rng.choices(range(40_000), k=96) for _ in range(requests)]
                llm.reset_prefix_cache()
                steps.clear()
                llm.generate(prompts, params, use_tqdm=False)
                (_, first), *decodes = steps
                seconds = [each for each, _ in decodes]
                extra = [
                    each - statistics.median(seconds[max(at - 3, 0) : at + 4])
                    for at, (each, taken) in enumerate(decodes)
                    if taken
                ]
                # A prompt's snapshot is the same copy.
                cost = statistics.mean(extra) * (len(extra) + bool(first))
                shares.append(100 * cost / sum(each for each, _ in steps))
        print(
            f"{requests} x (96 + 144), snapshots' share of the time in %: {spread(shares[1:], 2)}; "
            f"{shares[0]:.2f} while their memory is new"
        )


def _timed(backend: Backend) -> list[tuple[float, bool]]:
    """A list that gets each step's seconds, and whether it took snapshots."""
    steps, submit = [], backend.submit

    def timed(batch: Batch) -> Callable[[], list[SamplerOutput]]:
        began, handle = time.perf_counter(), submit(batch)
        steps.append((time.perf_counter() - began, any(each.snapshots for each in batch.states)))
        return handle

    backend.submit = timed
    return steps


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=5, metavar="N")
    rounds = parser.parse_args().rounds
    growth(rounds)
    snapshots(rounds)
