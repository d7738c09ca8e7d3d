import signal
import socket
import subprocess
import time
from contextlib import ExitStack, closing

import openai
import psutil
import pytest
from server.harness import ENVIRONMENT, TINY, Server, command, eventually, gone, run

LONG = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True}


@pytest.fixture(scope="module")
def roomy_server():
    with Server(*TINY, "--max-num-seqs", 64) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_blocks(smol_server, stream):
    before = smol_server.metric("generation_tokens_total")
    body = LONG | {"max_tokens": 2000, "stream": stream}
    with closing(smol_server.open("POST", "/v1/completions", body)):
        eventually(lambda: smol_server.metric("kv_cache_usage_perc"))
    eventually(smol_server.idle)
    assert smol_server.metric("generation_tokens_total") - before < 100


def test_hanging_up_is_noticed_behind_an_api_key_and_in_the_queue(gpt2_server):
    with closing(gpt2_server.open("POST", "/v1/completions", LONG | {"n": 8})):
        eventually(lambda: gpt2_server.metric("num_requests_running") == 8)
        with closing(gpt2_server.open("POST", "/v1/completions", LONG)):
            eventually(lambda: gpt2_server.metric("num_requests_waiting") == 1)
            time.sleep(0.5)
        eventually(lambda: gpt2_server.metric("num_requests_waiting") == 0)
        assert gpt2_server.metric("num_requests_running") == 8
        written = gpt2_server.metric("generation_tokens_total")
    eventually(gpt2_server.idle)
    assert gpt2_server.metric("generation_tokens_total") - written <= 8 * 10


def test_a_client_that_stops_reading_is_dropped(roomy_server):
    body = LONG | {"stream": True, "n": 64, "logprobs": 20, "max_tokens": 8000}
    with closing(roomy_server.open("POST", "/v1/completions", body)) as connection:
        eventually(lambda: roomy_server.metric("request_success_total", finished_reason="abort"))
        eventually(lambda: not roomy_server.metric("kv_cache_usage_perc"))
        data = connection.getresponse().read()
    eventually(roomy_server.idle)  # the claim covered what waited to be read
    assert b"stopped reading" in data[-200:]
    assert len(data) < 2**25


def test_a_full_queue_is_a_429_until_it_clears(roomy_server):
    body = LONG | {"prompt": ["a", "b"], "n": 1024, "max_tokens": 8000}
    with ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(closing(roomy_server.open("POST", "/v1/completions", body)))
        eventually(lambda: roomy_server.metric("num_requests_waiting") == 8192 - 64)
        with pytest.raises(openai.RateLimitError):
            roomy_server.complete("a", stream=True)
    eventually(roomy_server.idle)
    assert roomy_server.complete("a").choices


def test_health_follows_the_engine(roomy_server):
    engine = roomy_server.engine
    engine.suspend()
    try:
        # Until one thread has taken the signal, another can still answer.
        eventually(lambda: engine.status() == psutil.STATUS_STOPPED)
        assert roomy_server.ask("/health")[0] == 503
    finally:
        engine.resume()
    assert roomy_server.ask("/health")[0] == roomy_server.ask("/ping")[0] == 200


def test_when_the_engine_dies_requests_fail_and_the_server_exits():
    with Server(*TINY) as server:
        whole = server.open("POST", "/v1/completions", LONG | {"max_tokens": 8000})
        stream = server.complete("a", 8000, stream=True, ignore_eos=True)
        eventually(lambda: server.metric("num_requests_running") == 2)
        server.engine.kill()
        with pytest.raises(openai.APIError, match="was killed"):
            list(stream)
        assert whole.getresponse().status == 503
        assert server.process.wait(30) == 1
        assert "Traceback" not in server.log


def test_sigterm_to_both_processes_drains_and_frees_the_port():
    with Server(*TINY) as server:
        engine = server.engine
        options = {"include_usage": True}
        stream = server.complete("a", 1500, stream=True, ignore_eos=True, stream_options=options)
        server.process.terminate()
        engine.terminate()
        assert list(stream)[-1].usage.completion_tokens == 1500
        assert server.process.wait(30) == 0
        assert gone(engine)
    with Server(*TINY, "--port", server.port) as successor:
        engine = successor.engine
        successor.complete("a", 8000, stream=True, ignore_eos=True)
        successor.process.kill()
        eventually(lambda: gone(engine), 10)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_signal_while_loading_orphans_nothing(number):
    arguments = command("serve", *TINY, "--port", 0)
    with subprocess.Popen(arguments, env=ENVIRONMENT, stderr=subprocess.PIPE) as process:
        try:
            (engine,) = eventually(psutil.Process(process.pid).children)
        finally:
            process.send_signal(number)
        assert b"Traceback" not in process.stderr.read()
    eventually(lambda: gone(engine), 10)


def test_a_port_in_use_is_reported_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run("serve", "./no-such-model", "--port", port)
    assert result.returncode == 2
    assert f"127.0.0.1:{port} is in use" in result.stderr


def test_a_refusal_in_the_engines_process_is_one_line(tmp_path):
    config = '{"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "vocab_size": 9,'
    config += '"n_embd": 8, "n_head": 1, "n_layer": 1, "n_positions": 32}'
    (tmp_path / "config.json").write_text(config)
    (tmp_path / "model.safetensors").write_bytes(b"cut off")
    result = run("serve", tmp_path, "--port", 0, "--skip-tokenizer-init")
    assert result.returncode == 2
    assert "model.safetensors" in result.stderr
    assert "Traceback" not in result.stderr
