"""A rank that fails is named, and no process outlives its use."""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import openai
import psutil
import pytest
from ranks.rig import logprobs, ranks_below, start
from server.harness import TINY, Server, eventually, gone
from support import greedy

import octavo
from octavo import OctavoError
from octavo.distributed import worker_group

# Runs in a rank before Octavo does. A step that begins with token 99 first runs the action.
_HOOK = """
import sys, threading, time
if sys.orig_argv[-2] == "1":
    from octavo.backends.cpu.backend import CpuBackend
    submit = CpuBackend.submit
    def hooked(self, batch):
        if batch.tokens[0] == 99:
            {}
        return submit(self, batch)
    CpuBackend.submit = hooked
"""


@pytest.fixture
def model(tmp_path):
    config = {"model_type": "gpt2", "vocab_size": 211, "n_embd": 32, "n_head": 2, "n_layer": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


@pytest.fixture
def two(model, monkeypatch):
    """Starts two ranks, of which the second may do something in a step."""
    monkeypatch.setattr(worker_group, "HUNG_SECONDS", 2.0)
    others = ranks_below()

    def make(action=None, tp=2, pp=1):
        if action:
            (model / "sitecustomize.py").write_text(_HOOK.format(action))
            monkeypatch.syspath_prepend(model)
        llm = start(model, tp, pp, load_format="dummy")
        return llm, [each for each in ranks_below() if each not in others]

    yield make
    assert ranks_below() == others


@pytest.mark.parametrize(
    ("action", "sizes", "words"),
    [
        ("import os; os.kill(os.getpid(), 9)", (2, 1), "was killed"),
        ("import os; os._exit(3)", (1, 2), "exited with status 3"),
        ("import os; os.kill(os.getpid(), 19)", (2, 1), "hangs: it has not answered"),
        ("threading.Event().wait()", (2, 1), "hangs: its step has made no progress"),
        ("raise MemoryError('no room')", (1, 2), "failed: MemoryError: no room"),
    ],
)
def test_a_rank_that_fails_in_a_step_is_named_and_all_end(two, action, sizes, words):
    llm, ranks = two(action, *sizes)
    for _ in range(2):
        with pytest.raises(OctavoError, match=rf"^rank 1 \(pid {ranks[1].pid} on .*\) {words}"):
            llm.generate([99, 1], greedy())
        assert not any(each.is_running() for each in ranks)


def test_a_long_step_is_no_hang(two):
    llm, _ = two("end = time.time() + 3.5; any(time.time() > end for _ in iter(int, 1))")
    assert llm.generate([99, 1], greedy(1))[0].finished
    llm.close()


def test_ranks_outlive_their_thread_and_a_fork_and_end_with_their_llm(two):
    made = []
    (thread := threading.Thread(target=lambda: made.extend(two()))).start()
    thread.join()
    ranks, expected = made.pop(), logprobs(made[0])
    if not (child := os.fork()):
        try:
            with pytest.raises(OctavoError, match="in a fork"):
                logprobs(made[0])
            made[0].close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert logprobs(made.pop()) == expected
    gc.collect()
    assert not any(each.is_running() for each in ranks)


def test_a_rank_of_another_version_is_named(two, monkeypatch):
    monkeypatch.setattr(octavo, "__version__", "99.0")
    with pytest.raises(OctavoError, match=r"rank \d .* has Octavo '.*', and the engine has '99.0'"):
        two()


@pytest.mark.parametrize("number", [None, signal.SIGINT, signal.SIGKILL])
def test_no_rank_outlives_its_script_even_if_it_is_stopped(model, number):
    code = f"import octavo; llm = octavo.LLM({str(model)!r}, load_format='dummy', "
    code += "skip_tokenizer_init=True, tensor_parallel_size=2); print(flush=True); input()"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code], start_new_session=True, **pipes) as script:
        script.stdout.readline()
        running, stopped = ranks_below(script.pid)
        stopped.suspend()
        eventually(lambda: stopped.status() == psutil.STATUS_STOPPED)
        if number:
            os.killpg(script.pid, number)
        log = script.communicate(None if number else b"\n", timeout=60)[1]
    eventually(lambda: gone(running) and gone(stopped), 10)
    assert log.count(b"Traceback") == (number == signal.SIGINT)  # the script's own


def check_server_fails(server, rank, stop, processes):
    """A stream and a whole answer are open when the rank is stopped or killed."""
    body = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True}
    whole = server.open("POST", "/v1/completions", body)
    stream = server.complete("a", 8000, stream=True, ignore_eos=True)
    eventually(lambda: server.metric("num_requests_running") == 2)
    assert server.ask("/health")[0] == 200
    rank.suspend() if stop else rank.kill()
    with pytest.raises(openai.APIError, match=rf"rank 1 \(pid {rank.pid} on") as raised:
        list(stream)
    assert ("hangs" in str(raised.value)) == stop
    assert whole.getresponse().status == 503
    with suppress(ConnectionError):  # it may have stopped listening already
        assert server.ask("/health")[0] == 503
    assert server.process.wait(60) == 1
    eventually(lambda: all(map(gone, processes)), 30)
    assert "Traceback" not in server.log


@pytest.mark.parametrize("stop", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_server_s_requests_fail_with_the_rank_s_name(stop):
    with Server(*TINY, "-tp", 3) as server:
        ranks = ranks_below(server.process.pid)
        check_server_fails(server, ranks[1], stop, [server.engine, *ranks])


@pytest.mark.exhaustive
def test_an_idle_server_notices_too():
    with Server(*TINY, "-tp", 3) as server:
        ranks = ranks_below(server.process.pid)
        ranks[2].kill()
        assert server.process.wait(60) == 1
        assert "Stopping: rank 2" in server.log
        assert all(map(gone, ranks))
