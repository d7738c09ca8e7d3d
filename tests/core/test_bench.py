"""The load that `bench serve` makes and the figures that it reports, on made-up clocks."""

import asyncio
import itertools
import math
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo import OctavoError
from octavo.bench import report
from octavo.bench.datasets import DatasetOptions, make_samples
from octavo.bench.online import Timing, moments, time_requests
from octavo.cli.bench_serve import ServeBenchOptions
from octavo.cli.parser import Parser

SETS = (report.ReportOptions, DatasetOptions, ServeBenchOptions)
TIMINGS = [
    Timing(0.0, [0.125, 0.25, 0.375], output_tokens=3),
    Timing(1.0, [1.25, 2.25], output_tokens=5),
    Timing(2.0, [2.5], output_tokens=1),
    Timing(3.0, error="refused"),
]


def read(line):
    return Parser("bench", "", *SETS).read(line.split())


def test_a_chunk_without_text_is_timed_like_any_other():
    class Remote:
        async def stream(self, path, body):
            for delta in (None, {"content": [{"type": "thinking"}]}, {"content": "a"}):
                yield {"choices": [{"delta": delta}]}
            yield {
                "choices": [{"text": "b"}],
                "usage": {"prompt_tokens": 1, "completion_tokens": 4},
            }

    _, (timing,) = asyncio.run(time_requests(Remote(), "/", [{}], [0.0], None))
    assert (timing.error, timing.text, len(timing.arrivals)) == (None, "ab", 4)


def test_latencies_have_the_asked_percentiles():
    options = read("--percentile-metrics E2EL,tpot --metric-percentiles 50,75,99.9")[0]
    results = report.summarize(options, 4.0, TIMINGS)
    ends = [375, 1250, 500]
    assert results["mean_e2el_ms"] == pytest.approx(statistics.mean(ends))
    assert results["std_e2el_ms"] == pytest.approx(statistics.pstdev(ends))
    assert results["p75_e2el_ms"] == statistics.quantiles(ends, method="inclusive")[2]
    assert results["p50_tpot_ms"] == (125 + 250) / 2
    assert not any("ttft" in key for key in results)
    printed = dict(line.split(":") for line in report.lines(results))
    assert float(printed["P99.9 E2EL (ms)"]) == 1248.5
    assert "Request goodput (req/s)" not in printed


@pytest.mark.parametrize(
    ("goals", "good"),
    [("ttft:250", 2), ("tpot:125", 2), ("e2el:499", 1), ("ttft:250 TPOT:200", 1), ("ttft:0", 0)],
)
def test_goodput_counts_the_requests_that_meet_every_goal(goals, good):
    results = report.summarize(read(f"--goodput {goals}")[0], 4.0, TIMINGS)
    assert results["request_goodput"] == good / 4


@pytest.mark.parametrize("burstiness", [0.25, 1, 4, math.inf])
def test_gaps_keep_the_rate_and_vary_as_the_gamma_distribution(burstiness):
    gaps = [b - a for a, b in itertools.pairwise(moments(10_001, 5.0, burstiness, seed=0))]
    assert statistics.fmean(gaps) == pytest.approx(0.2)
    assert statistics.pstdev(gaps) == pytest.approx(0.2 / burstiness**0.5, rel=0.05, abs=1e-9)
    assert moments(3, math.inf, burstiness, seed=0) == [0, 0, 0]
    assert moments(1, 5.0, burstiness, seed=0) == [0]


@pytest.mark.parametrize(
    ("ratio", "inputs", "outputs"),
    [("0.5", range(5, 16), range(2, 7)), ('{"input":0,"output":0.9}', [10], range(1, 9))],
)
def test_random_lengths_fill_their_range(ratio, inputs, outputs):
    options = read(f"--input-len 10 --output-len 4 --random-range-ratio {ratio}")[1]
    longest = inputs[-1] + outputs[-1]
    samples = make_samples(options, 0, range(9), None, longest)
    assert {len(sample.prompt) for sample in samples} == set(inputs)
    assert {sample.output_len for sample in samples} == set(outputs)
    with pytest.raises(OctavoError, match="exceed the maximum length"):
        make_samples(options, 0, range(9), None, longest - 1)


@pytest.mark.parametrize(
    "line",
    [
        "--goodput itl:5",
        "--goodput ttft",
        "--goodput ttft:-1",
        "--metric-percentiles 50,101",
        "--percentile-metrics ttft,,itl",
        "--burstiness 0",
        "--random-range-ratio 1",
        '--random-range-ratio {"input":0.5}',
        "--header a:b=c",
    ],
)
def test_a_bad_value_is_named(line):
    with pytest.raises(OctavoError, match=f"^{line.split()[0]} "):
        read(line)


WORDS = st.lists(st.sampled_from(["ttft", "0.5", "nan", *':,={}" ']), max_size=4).map("".join)
NAMES = ["goodput", "metric_percentiles", "percentile_metrics", "random_range_ratio", "header"]


@given(name=st.sampled_from(NAMES), word=WORDS)
def test_any_word_is_refused_by_name_or_parses_to_a_fixed_point(name, word):
    (kind,) = [each for each in SETS if name in each.flags()]
    try:
        options, refusal = kind(**{name: word}), None
    except OctavoError as error:
        refusal = str(error)
    assert name.replace("_", "-") in refusal if refusal else kind(**vars(options)) == options
