"""`octavo bench latency`"""

import copy
from dataclasses import dataclass

import numpy as np

from octavo.bench import offline
from octavo.bench.datasets import DatasetOptions
from octavo.cli.parser import Parser
from octavo.console import progress
from octavo.spec import vllm_flags
from octavo.spec.files import write_json
from octavo.spec.flags import Flags, flag
from octavo.spec.options import EngineOptions
from octavo.spec.sampling import MAX_CHOICES, SamplingParams
from octavo.spec.values import boolean, integer, output_file

_PERCENTILES = (10, 25, 50, 75, 90, 99)


@dataclass(frozen=True)
class LatencyOptions(Flags):
    input_len: int = flag(32, integer(1), "tokens in each prompt")
    output_len: int = flag(128, integer(1), "tokens in each answer")
    batch_size: int = flag(8, integer(1), "requests in the batch")
    n: int = flag(1, integer(1, MAX_CHOICES), "answers to each prompt")
    num_iters_warmup: int = flag(10, integer(0), "rounds that are not timed")
    num_iters: int = flag(30, integer(1), "rounds that are timed")
    disable_detokenize: bool = flag(False, boolean, "make no text of the answers")
    output_json: str | None = flag(None, output_file, "where to save the results")


@dataclass(frozen=True)
class _EngineOptions(EngineOptions):
    # Every round sends the same prompts.
    enable_prefix_caching: bool = flag(False, boolean, "reuse the cache of repeated prefixes")


def run(prog: str, argv: list[str]) -> None:
    sets = (LatencyOptions, _EngineOptions)
    own, options = Parser(prog, "Times one batch.", *sets, vllm=vllm_flags.BENCH_LATENCY).read(argv)
    dataset = DatasetOptions(
        num_prompts=own.batch_size, input_len=own.input_len, output_len=own.output_len
    )
    offline_engine, samples = offline.load(options, dataset)
    params = SamplingParams(n=own.n, detokenize=not own.disable_detokenize)
    rounds, times = own.num_iters_warmup + own.num_iters, []
    with progress("Timing", rounds) as advance:
        for index in range(rounds):
            if index == own.num_iters_warmup:
                before = copy.deepcopy(offline_engine.engine.acceptance)
            times.append(offline.time_samples(offline_engine, samples, params, show=False))
            advance(1)
    latencies = times[own.num_iters_warmup :]
    average = sum(latencies) / len(latencies)
    percentiles = {str(p): float(np.percentile(latencies, p)) for p in _PERCENTILES}
    drafts = offline.report_drafts(offline_engine, before)
    print(f"Avg latency: {average:.4f} seconds")
    for percent, seconds in percentiles.items():
        print(f"{percent}% percentile latency: {seconds:.4f} seconds")
    if own.output_json:
        results = {"avg_latency": average, "latencies": latencies, "percentiles": percentiles}
        write_json(own.output_json, results | drafts)
