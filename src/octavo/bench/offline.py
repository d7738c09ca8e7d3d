"""Times requests on an engine in this process."""

import time
from dataclasses import replace

from octavo.bench.datasets import DatasetOptions, Sample, make_samples
from octavo.engine.offline import OfflineEngine
from octavo.spec.options import EngineOptions
from octavo.spec.sampling import SamplingParams


def load(options: EngineOptions, dataset: DatasetOptions) -> tuple[OfflineEngine, list[Sample]]:
    """Makes the samples first, so that bad ones are refused before the weights load."""
    offline_engine = OfflineEngine(options)
    frontend = offline_engine.frontend
    special = frontend.tokenizer.special if frontend.tokenizer else set()
    samples = make_samples(
        dataset,
        options.seed,
        [token for token in range(offline_engine.plan.config.vocab_size) if token not in special],
        lambda text: frontend.input_processor.tokenize(text)[1],
        offline_engine.plan.max_model_len,
    )
    offline_engine.start()
    return offline_engine, samples


def time_samples(
    offline_engine: OfflineEngine, samples: list[Sample], params: SamplingParams, show: bool = True
) -> float:
    """Seconds to answer all the samples, each at its full length."""
    began = time.perf_counter()
    processors = [
        offline_engine.accept(prompt, replace(params, max_tokens=length, ignore_eos=True))
        for prompt, length in samples
    ]
    offline_engine.complete(processors, show)
    return time.perf_counter() - began
