"""Times requests on an engine in this process."""

import time
from dataclasses import replace
from typing import Any

from octavo.bench import report
from octavo.bench.datasets import DatasetOptions, Sample, make_samples
from octavo.engine import acceptance
from octavo.engine.offline import OfflineEngine
from octavo.spec.adapters import Adapter
from octavo.spec.options import EngineOptions
from octavo.spec.sampling import SamplingParams
from octavo.spec.speculation import OFF, Acceptance


def load(options: EngineOptions, dataset: DatasetOptions) -> tuple[OfflineEngine, list[Sample]]:
    """Makes the samples first, so that bad ones are refused before the weights load."""
    asked = (
        options.speculative_config,
        options.spec_method,
        options.spec_model,
        options.spec_tokens,
    )
    if dataset.random and all(each is None for each in asked):  # its answers loop, and flatter it
        options = replace(options, speculative_config=OFF)
    offline_engine = OfflineEngine(options)
    frontend = offline_engine.frontend
    frontend.check_command()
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
    offline_engine: OfflineEngine,
    samples: list[Sample],
    params: SamplingParams,
    show: bool = True,
    adapter: Adapter | None = None,
) -> float:
    """Seconds to answer all the samples, each at its full length."""
    began = time.perf_counter()
    processors = [
        offline_engine.accept(
            prompt, replace(params, max_tokens=length, ignore_eos=True), adapter=adapter
        )
        for prompt, length in samples
    ]
    offline_engine.complete(processors, show)
    return time.perf_counter() - began


def report_drafts(offline_engine: OfflineEngine, before: Acceptance) -> dict[str, Any]:
    """Prints the figures on speculation since then, and returns them."""
    figures = acceptance.figures(acceptance.since(before, offline_engine.engine.acceptance))
    for line in report.lines(figures):
        print(line)
    return figures
