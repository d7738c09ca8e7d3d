"""The results of `bench serve`, under vLLM's keys."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from octavo.bench.online import Timing
from octavo.spec.errors import shown
from octavo.spec.flags import Flags, flag
from octavo.spec.values import boolean, choice, listed, number, pairs

_METRICS = ("ttft", "tpot", "itl", "e2el")
_TOTALS = {
    "completed": "Successful requests",
    "failed": "Failed requests",
    "duration": "Benchmark duration (s)",
    "total_input_tokens": "Total input tokens",
    "total_output_tokens": "Total generated tokens",
    "request_throughput": "Request throughput (req/s)",
    "request_goodput": "Request goodput (req/s)",
    "output_throughput": "Output token throughput (tok/s)",
    "total_token_throughput": "Total token throughput (tok/s)",
}
_DRAFTS = {
    "spec_decode_acceptance_rate": "Draft acceptance rate (%)",
    "spec_decode_acceptance_length": "Mean acceptance length",
    "spec_decode_num_drafts": "Drafts",
    "spec_decode_draft_tokens": "Draft tokens",
    "spec_decode_accepted_tokens": "Accepted tokens",
}


def _percentile(value: Any) -> float:
    if not 0 <= number(value) <= 100:
        raise ValueError(f"must be from 0 to 100, not {shown(value)}")
    return number(value)


def _goals(value: Any) -> dict[str, float]:
    metric = choice(["ttft", "tpot", "e2el"])
    goals = {metric(name): number(limit) for name, limit in pairs(":")(value).items()}
    if min(goals.values(), default=0) < 0:
        raise ValueError(f"must have milliseconds of 0 or more, not {shown(value)}")
    return goals


@dataclass(frozen=True)
class ReportOptions(Flags):
    percentile_metrics: tuple[str, ...] | None = flag(
        None, listed(choice(_METRICS)), f"the latencies to report (default: {','.join(_METRICS)})"
    )
    metric_percentiles: tuple[float, ...] | None = flag(
        None, listed(_percentile), "the percentiles of each, as in 50,90,99 (default: 99)"
    )
    goodput: dict[str, float] | None = flag(
        None, _goals, "a good request's limits in ms, as in ttft:500 tpot:50 e2el:9000", many=True
    )
    save_detailed: bool = flag(False, boolean, "save each request's lengths, times and text too")


def summarize(
    options: ReportOptions, seconds: float, timings: list[Timing], pooling: bool = False
) -> dict[str, Any]:
    good = [timing for timing in timings if timing.error is None]
    latencies = [timing.latencies() for timing in good]
    prompt, output = sum(t.prompt_tokens for t in good), sum(t.output_tokens for t in good)
    goals = (options.goodput or {}).items()
    met = sum(
        all(1000 * value <= limit for name, limit in goals for value in each[name])
        for each in latencies
    )
    results: dict[str, Any] = {
        "duration": seconds,
        "completed": len(good),
        "failed": len(timings) - len(good),
        "total_input_tokens": prompt,
        "total_output_tokens": output,
        "request_throughput": len(good) / seconds,
        "request_goodput": met / seconds if goals else None,
        "output_throughput": output / seconds,
        "total_token_throughput": (prompt + output) / seconds,
    }
    percentiles = options.metric_percentiles or (99,)
    for key in ("total_output_tokens", "output_throughput") if pooling else ():
        del results[key]
    for name in ["e2el"] if pooling else options.percentile_metrics or _METRICS:
        values = 1000 * np.array([value for each in latencies for value in each[name]] or [0.0])
        statistics = {"mean": values.mean(), "median": np.median(values), "std": values.std()}
        statistics |= {f"p{p:g}": np.percentile(values, p) for p in percentiles}
        results |= {f"{key}_{name}_ms": float(value) for key, value in statistics.items()}
    return results | (_details(timings) if options.save_detailed else {})


def lines(results: dict[str, Any]) -> Iterator[str]:
    labels = dict(_TOTALS)
    for key in results:
        if key.endswith("_ms") and not key.startswith("std_"):
            statistic, name, _ = key.split("_")
            labels[key] = f"{statistic.title()} {name.upper()} (ms)"
    for key, label in (labels | _DRAFTS).items():
        if (value := results.get(key)) is not None:
            yield f"{label + ':':36}{value:>12.{0 if isinstance(value, int) else 2}f}"
    if rates := results.get("spec_decode_per_position_acceptance_rates"):
        yield "Acceptance by position (%): " + " ".join(f"{100 * rate:.1f}" for rate in rates)


def _details(timings: list[Timing]) -> dict[str, list[Any]]:
    latencies = [timing.latencies() for timing in timings]
    return {
        "input_lens": [timing.prompt_tokens for timing in timings],
        "output_lens": [timing.output_tokens for timing in timings],
        "start_times": [timing.sent for timing in timings],
        "ttfts": [sum(each["ttft"]) for each in latencies],
        "itls": [each["itl"] for each in latencies],
        "latencies": [sum(each["e2el"]) for each in latencies],
        "generated_texts": [timing.text for timing in timings],
        "errors": [timing.error or "" for timing in timings],
    }
