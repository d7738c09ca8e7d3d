"""Each way of running an engine, and of ending it, leaves its blocks to the next."""

import asyncio
import gc
import json
import os
import signal
import subprocess
import sys

import pytest
from server.harness import ENVIRONMENT, Server, eventually, gone, run
from support import greedy, random_tokens
from tiers.rig import PROMPT, SMALL, once, start

from octavo import AsyncEngineArgs, AsyncLLM

slow = pytest.mark.exhaustive
# The thread writes only when it is told to, and the queue takes a block at a time.
PROGRAM = """
import json, os, sys
from octavo import LLM, SamplingParams
from octavo.kv_cache import disk
disk._TICK_SECONDS, disk.QUEUE_BYTES = 600, 1
model, folder, flags, prompt = json.loads(sys.argv[1])
llm = LLM(model, kv_cache_dir=folder, device="cpu", **flags)
llm.generate(prompt, SamplingParams(max_tokens=1), use_tqdm=False)
"""


@pytest.fixture(scope="module")
def model(random_model):
    return random_model()


@pytest.fixture(scope="module")
def answer(model):
    return once(model, None)[1]


def flags(model, folder):
    return [model, "--kv-cache-dir", folder, "--device", "cpu", "--cpu-threads", 1]


def cached(server, prompt=PROMPT):
    return server.complete(prompt, 2).usage.prompt_tokens_details.cached_tokens


def stored(model, folder):
    with start(model, folder) as llm:
        return llm._offline.engine.tiers.disk.entries


@pytest.mark.parametrize(
    ("ending", "status", "ranks"),
    [
        ("pass", 0, 1),
        ("os.kill(os.getpid(), 15); input()", -15, 1),
        pytest.param("1 / 0", 1, 1, marks=slow),
        pytest.param("del llm; os._exit(0)", 0, 1, marks=slow),
        pytest.param("pass", 0, 2, marks=slow),
    ],
)
def test_a_program_that_never_closes_its_llm(model, tmp_path, ending, status, ranks):
    own = {"pipeline_parallel_size": ranks}
    arguments = json.dumps([str(model), str(tmp_path), SMALL | own, PROMPT])
    result = subprocess.run([sys.executable, "-c", PROGRAM + ending, arguments], env=ENVIRONMENT)
    assert result.returncode == status
    assert once(model, tmp_path, **own) == (192, once(model, None, **own)[1])


def test_a_program_s_own_handler_of_sigterm_stays(model, tmp_path):
    before = signal.signal(signal.SIGTERM, own := lambda *_: None)
    try:
        once(model, tmp_path)
        assert signal.getsignal(signal.SIGTERM) is own
    finally:
        signal.signal(signal.SIGTERM, before)


def test_sigterm_is_handled_only_while_an_llm_is_open_and_not_in_a_fork(model, tmp_path, request):
    """A pool ends its workers with it, which a handler would put off while they compute."""

    def handled():
        return signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL

    before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, before))
    gc.collect()  # the LLMs that other tests have left open
    with start(model, tmp_path):
        once(model, tmp_path)
        if not (child := os.fork()):
            os._exit(handled())
        assert (handled(), os.waitpid(child, 0)[1]) == (True, 0)
    assert not handled()


def test_a_server_counts_hits_writes_while_idle_and_on_sigterm(model, answer, tmp_path):
    second, third = random_tokens(200, 2), random_tokens(200, 3)
    once(model, tmp_path)
    with Server(*flags(model, tmp_path), "--enable-prompt-tokens-details") as server:
        assert "The folder has 12 blocks" in server.log
        assert [cached(server), cached(server), cached(server, second)] == [192, 192, 0]
        tiers = ["external_" * far + "prefix_cache" for far in (0, 1)]
        names = [f"{tier}_{kind}_total" for tier in tiers for kind in ("queries", "hits")]
        assert list(map(server.metric, names)) == [600, 192, 408, 192]
        assert server.metric("prompt_tokens_cached_total") == 384
        eventually(lambda: stored(model, tmp_path) == 24)
        server.ask("/reset_prefix_cache", method="POST")
        assert [cached(server, second), cached(server, third)] == [0, 0]
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert once(model, tmp_path, third) == (192, once(model, None, third)[1])


@slow
def test_two_servers_share_a_folder_and_either_may_be_killed(model, answer, tmp_path):
    """The second's engine outlives it for a moment, and is at work as its socket closes."""
    arguments = [*flags(model, tmp_path), "--enable-prompt-tokens-details"]
    with Server(*arguments) as one, Server(*arguments) as two:
        seeds = iter(range(1, 1000))

        def shared():
            """Blocks that it has written by now, while the other has not seen their prompt."""
            prompts.append(random_tokens(200, next(seeds)))
            cached(one, prompts[-1])
            return len(prompts) > 1 and cached(two, prompts[len(prompts) // 2 - 1]) and hits()

        def hits():
            return two.metric("external_prefix_cache_hits_total")

        prompts = []
        eventually(shared)
        one.engine.kill()
        next(two.complete(PROMPT, 800, stream=True, n=64, ignore_eos=True))
        engine = two.engine
        two.process.kill()
        eventually(lambda: gone(engine))
    assert once(model, tmp_path) == (192, answer)


@slow
def test_async_llm(model, answer, tmp_path):
    async def generate(engine):
        return [each async for each in engine.generate(PROMPT, greedy(4), "id")][-1]

    for wanted in 0, 192:
        engine = AsyncLLM(AsyncEngineArgs(model, device="cpu", kv_cache_dir=tmp_path, **SMALL))
        output = asyncio.run(generate(engine))
        engine.shutdown()
        assert (output.num_cached_tokens, list(output.outputs[0].token_ids)) == (wanted, answer[0])


@slow
def test_generate_and_run_batch(model, answer, tmp_path):
    text = " ".join(f"token_{each}" for each in PROMPT)
    result = run("generate", model, text, *flags(model, tmp_path / "a")[1:], "--max-tokens", 1)
    assert result.returncode == 0, result.stderr
    line = {"custom_id": "0", "method": "POST", "url": "/v1/completions"}
    (tmp_path / "in").write_text(json.dumps(line | {"body": {"prompt": PROMPT, "max_tokens": 1}}))
    files = ["-i", tmp_path / "in", "-o", tmp_path / "out"]
    result = run("run-batch", *files, "--model", *flags(model, tmp_path / "b"))
    assert result.returncode == 0, result.stderr
    assert [once(model, tmp_path / each) for each in "ab"] == [(192, answer)] * 2
