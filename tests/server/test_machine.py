"""A server whose log fails, whose descriptors run out, or whose clients stall."""

import json
import os
import resource
import socket
import ssl
import subprocess
import sys
import urllib.request
from contextlib import ExitStack, closing, contextmanager, suppress

import pytest
from server.harness import ENVIRONMENT, TINY, Server, command, eventually


def healthy(url):
    with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=60) as response:
        return response.status == 200


@contextmanager
def broken_log(kind):
    if kind == "none":
        yield {"preexec_fn": lambda: os.close(2)}
        return
    if kind == "a full disk":
        with open("/dev/full", "w") as file:
            yield {"stderr": file}
        return
    reader, writer = os.pipe()
    with open(reader) as reading, open(writer, "w") as file:
        if kind == "a closed pipe":
            reading.close()
        yield {"stderr": file}


@pytest.mark.parametrize(
    "kind", ["none", "a full disk", "a closed pipe", "a pipe that nobody reads"]
)
def test_a_log_that_fails_costs_only_its_lines(kind):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, arguments = f"http://127.0.0.1:{port}", command("serve", *TINY, "--port", port)
    body = json.dumps({"prompt": "a", "max_tokens": 1}).encode()
    with (
        broken_log(kind) as log,
        subprocess.Popen(arguments, env=ENVIRONMENT, **log) as process,
    ):
        try:
            eventually(lambda: process.poll() is not None or healthy(url), 300)
            for _ in range(40):  # whose lines fill a pipe twice over
                address = f"{url}/v1/completions?{'q' * 4000}"
                with urllib.request.urlopen(address, body, timeout=60) as response:
                    assert json.load(response)["choices"]
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_what_a_client_puts_in_the_log_is_escaped(tiny_server):
    headers = {"X-Forwarded-For": "\x1b[2Jspy\x9b\x08"}
    assert tiny_server.ask("/v1/models", headers=headers)[0] == 200
    eventually(lambda: "spy" in tiny_server.log)
    assert r"\x1b[2Jspy\x9b\x08" in tiny_server.log
    assert tiny_server.log.replace("\n", "").isprintable()


def few_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))


def test_more_connections_than_descriptors_cost_one_line():
    with Server(*TINY, preexec_fn=few_descriptors) as server, ExitStack() as stack:
        options = {"include_usage": True}
        stream = server.complete("a", 2000, stream=True, ignore_eos=True, stream_options=options)
        for _ in range(300):
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        assert server.ask("/health")[0] == 200
        assert list(stream)[-1].usage.completion_tokens == 2000
        assert server.log.count("No room for another connection") == 1
        assert "Traceback" not in server.log


def test_connections_that_never_begin_their_handshake_make_room(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    making = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    subprocess.run([*making, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.create_default_context(cafile=certificate)
    context.check_hostname = False
    flags = ["--ssl-keyfile", key, "--ssl-certfile", certificate]
    with Server(*TINY, *flags, preexec_fn=few_descriptors) as server, ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        body = json.dumps({"prompt": "word " * 100_000}).encode()
        with urllib.request.urlopen(f"{server.url}/tokenize", body, 30, context=context) as reply:
            assert json.load(reply)["count"] == 100_001
        assert "Traceback" not in server.log


def test_an_upload_has_a_deadline_and_does_not_hold_up_sigterm():
    code = "from octavo.server.core import limits; limits.UPLOAD_PAUSE_SECONDS = 2;"
    code += "import runpy; runpy.run_module('octavo', run_name='__main__')"
    upload = ("POST", "/v1/completions", b"{", {"Content-Length": 2})
    with Server(*TINY, start=[sys.executable, "-c", code, "serve"]) as server:
        with closing(server.open(*upload)) as link:
            assert link.getresponse().status == 408
        eventually(server.idle)
        with closing(server.open(*upload)) as link:
            eventually(lambda: server.metric("request_memory_usage_perc"))
            server.process.terminate()
            with pytest.raises(ConnectionError):
                link.getresponse()
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log
