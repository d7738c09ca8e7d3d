"""Times requests on an engine in this process."""

import time

from octavo.bench.datasets import DatasetOptions, Sample, make_samples
from octavo.engine.offline import Runner
from octavo.spec.options import EngineOptions
from octavo.spec.sampling import SamplingParams


def load(options: EngineOptions, dataset: DatasetOptions) -> tuple[Runner, list[Sample]]:
    """Makes the samples first, so that bad ones are refused before the weights load."""
    runner = Runner(options)
    frontend = runner.frontend
    special = frontend.tokenizer.special if frontend.tokenizer else set()
    samples = make_samples(
        dataset,
        options.seed,
        [token for token in range(runner.plan.config.vocab_size) if token not in special],
        lambda text: frontend.intake.tokenize(text)[1],
        runner.plan.max_model_len,
    )
    runner.start()
    return runner, samples


def time_samples(runner: Runner, samples: list[Sample], n: int, show: bool = True) -> float:
    """Seconds to answer all the samples, sampling at temperature 1 as vLLM's benchmarks do."""
    began = time.perf_counter()
    replies = [
        runner.accept(prompt, SamplingParams(n=n, max_tokens=length, ignore_eos=True))
        for prompt, length in samples
    ]
    runner.complete(replies, show)
    return time.perf_counter() - began
