"""Ranks in child processes answer as one process does."""

import os
import sys

import numpy as np
import pytest
from ranks.rig import ODD, gap, logprobs, ranks_below, start
from server.harness import HELLO, Server
from support import SMOL, greedy, random_tokens

from octavo import SamplingParams
from octavo.spec.batch import Batch, LogitsRequest, Segment
from octavo.spec.formats import CACHE_DTYPES


@pytest.fixture(scope="module")
def odd(random_model):
    return random_model("qwen2", **ODD)


@pytest.fixture(scope="module")
def alone(odd):
    with start(odd) as llm:
        yield llm


@pytest.fixture(scope="module")
def grid(odd):
    with start(odd, tp=2, pp=2, num_gpu_blocks_override=16) as llm:
        yield llm


def test_two_stages_of_two_ranks_give_one_process_s_logprobs(alone, grid):
    assert gap(logprobs(grid), logprobs(alone)) < 1e-4


def test_load_prefix_hits_and_preemption_change_no_bit(grid):
    prompts = [random_tokens(20) + random_tokens(n, seed=n) for n in range(5, 45, 5)]
    params = SamplingParams(n=2, seed=1, max_tokens=30, logprobs=2, presence_penalty=0.5)
    apart = []
    for prompt in prompts:
        grid.reset_prefix_cache()
        apart += grid.generate(prompt, params)
    together = grid.generate(prompts, params)
    assert [each.outputs for each in together] == [each.outputs for each in apart]
    assert any(each.num_cached_tokens for each in together)
    assert grid._offline.engine.scheduler.preemptions


def test_the_ranks_insides_join_to_the_model_s(alone, grid):
    batch = Batch(
        random_tokens(9), [Segment(0, 9, [[1]])], [LogitsRequest(3, 0), LogitsRequest(8, 0)]
    )
    insides = []
    for llm in (grid, alone):
        llm.reset_prefix_cache()
        insides.append(llm._offline.engine.backend.inspect(batch, heads=True))
    for ours, theirs in zip(*insides, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    ours, theirs = (llm._offline.engine.backend.cache_report() for llm in (grid, alone))
    assert ours.format == theirs.format
    assert ours.bytes / ours.blocks == theirs.bytes / theirs.blocks * 2 / 3  # of the layers


def test_an_interrupt_with_steps_in_flight_harms_no_later_call(grid, monkeypatch):
    expected, backend, calls = logprobs(grid), grid._offline.engine.backend, []
    submit = backend.submit

    def interrupted(batch):
        calls.append(submit(batch))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return calls[-1]

    monkeypatch.setattr(backend, "submit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        logprobs(grid, (60, 61, 62))
    assert logprobs(grid) == expected


@pytest.fixture(scope="module")
def smol_alone():
    with start(SMOL) as llm:
        return logprobs(llm)


@pytest.mark.parametrize(("tp", "pp"), [(3, 1), (1, 2)])
def test_smollm2_gives_one_process_s_logprobs(smol_alone, tp, pp):
    with start(SMOL, tp, pp) as llm:
        assert gap(logprobs(llm), smol_alone) < 1e-4


def test_gpt2_s_biases_and_positions_count_once(random_model):
    model = random_model("gpt2")
    with start(model) as one, start(model, tp=3) as three:
        assert gap(logprobs(three), logprobs(one)) < 1e-4


@pytest.mark.parametrize(
    "format",
    [
        pytest.param(each, marks=() if each == "int8" else pytest.mark.exhaustive)
        for each in CACHE_DTYPES
    ],
)
def test_every_cache_format_is_shared_out(random_model, format):
    """A sum's last bit can change a code, so the gap is held against what the format costs."""
    model = random_model()
    with start(model) as exact, start(model, kv_cache_dtype=format) as one:
        expected, cost = logprobs(one), gap(logprobs(one), logprobs(exact))
        whole = one._offline.engine.backend.cache_report()
    with start(model, tp=2, kv_cache_dtype=format) as two:
        assert gap(logprobs(two), expected) < max(cost / 10, 1e-4)
        assert two.generate(random_tokens(70, seed=70), greedy(1))[0].num_cached_tokens == 64
        half = two._offline.engine.backend.cache_report()
    assert (half.format, half.bytes / half.blocks) == (whole.format, whole.bytes / whole.blocks / 2)


def test_quantized_weights_are_shared_out(random_model):
    model = random_model(hidden_size=96, head_dim=32, intermediate_size=96)
    with start(model, quantization="int4") as one, start(model, 2, quantization="int4") as two:
        assert gap(logprobs(two), logprobs(one)) < 1e-4


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_ranks_have_cores_of_their_own(odd):
    others = ranks_below()
    with start(odd, tp=2, cpu_threads=2):
        first, second = (set(each.cpu_affinity()) for each in ranks_below() if each not in others)
    assert not first & second
    assert first | second == os.sched_getaffinity(0)


@pytest.mark.parametrize(
    ("tp", "pp", "format"),
    [(2, 1, "fp8"), pytest.param(2, 2, "int8", marks=pytest.mark.exhaustive)],
)
def test_the_gpu_s_kernels_run_on_ranks_over_gloo(odd, tp, pp, format):
    flags = {"device": "w7900", "interpret": True, "kv_cache_dtype": format}
    with start(odd, kv_cache_dtype=format) as cpu, start(odd, tp, pp, **flags) as gpu:
        assert gap(logprobs(gpu, (19, 3), 4), logprobs(cpu, (19, 3), 4)) < 1e-3
        assert gpu._offline.engine.backend.overlaps == (pp == 1)


def test_a_repeated_chat_to_a_qwen2_on_two_ranks_with_fp8_hits_and_answers_alike(odd, random_model):
    flags = ["-tp", 2, "--enable-prefix-caching", "--kv-cache-dtype", "fp8", "--max-model-len", 96]
    flags += ["--served-model-name", "Qwen 2.5 72B", "--enable-prompt-tokens-details"]
    flags += ["--tokenizer", random_model()]  # Qwen2's class of tokenizer cannot hold whole words
    flags += ["--chat-template", "{% for m in messages %}{{ m.content }}{% endfor %}"]
    old_name = [sys.executable, "-O", "-m", "octavo.entrypoints.openai.api_server"]
    chat = [HELLO[0] | {"content": " ".join(f"token_{each}" for each in random_tokens(40))}]
    with Server("--model", odd, *flags, start=old_name) as server:  # which cannot import torch
        first, second = (server.chat(chat, logprobs=True) for _ in range(2))
        assert first.choices == second.choices
        assert first.usage.completion_tokens == 96 - 40
        assert second.usage.prompt_tokens_details.cached_tokens == 32
        processes = [server.engine, *ranks_below(server.process.pid)]
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert len(processes) == 3
    assert not any(each.is_running() for each in processes)
