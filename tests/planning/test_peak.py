"""The plan's promise on the CPU, measured in processes of their own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import FORMATS, GPT2, SMOL

from octavo.distributed.launch import launch
from octavo.planning.prepare import prepare
from octavo.spec.options import EngineOptions

BENCHMARK = Path(__file__).parents[2] / "benchmarks/memory.py"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

LONG_SCORED_PROMPT = """
import json, random, re, sys
from octavo import LLM, SamplingParams

llm = LLM(sys.argv[1], kv_cache_memory_bytes="96M")
short, params = "Once upon a time", SamplingParams(temperature=0, max_tokens=4)
scored = SamplingParams(max_tokens=1, prompt_logprobs=1)
long = random.Random(0).choices(range(49152), k=4000)
[before] = llm.generate(short, params)
beside, scores = llm.generate([short, long], [params, scored])
[after] = llm.generate(short, params)
peak = 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
texts = [each.outputs[0].text for each in (before, beside, after)]
print(json.dumps([peak, len(scores.prompt_logprobs), texts]))
"""


def measure(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("shape", ["135m", "gpt2", "1b"])
@pytest.mark.parametrize("format", FORMATS)
def test_planned_cache_bytes_are_the_allocated_ones(model, device, shape, format):
    flags = {"device": device, "kv_cache_dtype": format, "kv_cache_memory_bytes": "32M"}
    # Small weights, with each shape's heads.
    sizes = {"vocab_size": 99, "intermediate_size": 8, "hidden_size": 32, "head_dim": 64}
    folder = model(
        shape, **{"n_layer": 1, "n_inner": 8, "vocab_size": 99} if shape == "gpt2" else sizes
    )
    options = EngineOptions(model=folder, load_format="dummy", **flags)
    source, plan = prepare(options)
    backend = launch(options, plan, source)
    backend.allocate(plan)
    assert backend.cache_report() == (plan.kv_format, plan.blocks + 1, plan.cache_bytes)
    assert 2**25 - plan.block_bytes < plan.cache_bytes <= 2**25


@linux_only
@pytest.mark.parametrize("name", [SMOL, pytest.param(GPT2, marks=pytest.mark.exhaustive)])
def test_the_worst_step_on_a_full_cache_comes_close_to_the_peak_and_stays_within(name):
    figures = measure(BENCHMARK, name, "--kv-cache-memory-bytes", "64M")
    assert figures["planned_cache_bytes"] == figures["allocated_cache_bytes"]
    assert 0.85 * figures["peak_bytes"] <= figures["worst_step_bytes"] <= figures["peak_bytes"]


@linux_only
@pytest.mark.exhaustive
def test_scoring_a_long_prompt_stays_within_the_peak():
    peak, scored, texts = measure("-c", LONG_SCORED_PROMPT, SMOL)
    assert peak <= prepare(EngineOptions(model=SMOL, kv_cache_memory_bytes="96M"))[1].peak_bytes
    assert scored == 4000
    assert len(set(texts)) == 1
