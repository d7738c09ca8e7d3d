import http.client
import json
import socket
import ssl
import subprocess
from contextlib import closing

import psutil
import pytest
from server.harness import HELLO, TINY, Server, eventually, run
from support import SMOL

import octavo


def test_it_listens_on_loopback_alone_and_says_how_to_change_that(tiny_server):
    sockets = psutil.Process(tiny_server.process.pid).net_connections()
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    assert "--host 0.0.0.0" in tiny_server.log


def test_the_key_guards_all_but_health_and_metrics(gpt2_server):
    paths = [*gpt2_server.ask("/openapi.json")[1]["paths"], "/docs", "/openapi.json", "/health/x"]
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "first"}):
        answered = {path for path in paths if gpt2_server.ask(path, None, headers)[0] != 401}
        assert answered == {"/health", "/ping", "/metrics"}
    headers = {"Authorization": "bearer sécond".encode()}
    assert gpt2_server.ask("/version", None, headers) == (200, {"version": octavo.__version__})
    assert "swagger" in gpt2_server.ask("/docs")[1]
    preflight = {"Origin": "https://a.example", "Access-Control-Request-Method": "POST"}
    assert gpt2_server.ask("/v1/completions", None, preflight, "OPTIONS")[0] == 200


def test_every_served_name_is_listed_and_answers(smol_server):
    cards = smol_server.client.models.list().data
    assert [(card.id, card.root) for card in cards] == [("Smol LM 2", SMOL), ('a"b\\c', SMOL)]
    assert smol_server.complete("a", 1, model='a"b\\c').model == 'a"b\\c'


def test_metrics_have_vllms_names_and_count_truly(smol_server):
    def read():
        eventually(smol_server.idle)
        samples = [each for each in smol_server.samples() if each.name.startswith("vllm:")]
        assert {(s.labels["model_name"], s.labels["engine"]) for s in samples} == {
            ("Smol LM 2", "0")
        }
        return {s.name[5:] + s.labels.get("finished_reason", ""): s.value for s in samples}

    before = read()
    for _ in range(2):
        usage = smol_server.complete([7] * 70, 3, ignore_eos=True).usage
    after = read()
    expected = {
        "prompt_tokens_total": 140,
        "generation_tokens_total": 6,
        "prefix_cache_queries_total": 140,
        "prefix_cache_hits_total": usage.prompt_tokens_details.cached_tokens,
        "num_preemptions_total": 0,
        "request_success_totallength": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 4,
        "request_prompt_tokens_sum": 140,
        "request_generation_tokens_sum": 6,
    }
    gained = {name: after[name] - before[name] for name in after}
    assert {name: gained[name] for name in expected} == expected
    phases = [gained[f"request_{name}_time_seconds_sum"] for name in ("queue", "prefill", "decode")]
    assert min(phases) > 0
    assert sum(phases) == pytest.approx(gained["e2e_request_latency_seconds_sum"])
    assert smol_server.metric("cache_config_info", cache_dtype="fp8_e4m3") == 1
    eventually(lambda: "tokens/s, running" in smol_server.log)


def test_https_behind_a_proxy_from_a_config_file(tmp_path):
    key, certificate, template = tmp_path / "key", tmp_path / "cert", tmp_path / "chat.jinja"
    making = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    subprocess.run([*making, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    template.write_bytes(
        b"\xef\xbb\xbf{% if spy %}{{ messages.__class__.__mro__ }}{% endif %}\r\n"
        b"{{ messages[0].content }}\r\n"
    )
    settings = {"ssl-keyfile": key, "ssl_certfile": certificate, "chat-template": template}
    settings |= {"root-path": "/llm/", "api-key": 123, "served-model-name": "One name"}
    settings |= {"allowed-origins": '["https://a.example"]', "uvicorn-log-level": "warning"}
    settings |= {"disable-log-stats": True}
    (tmp_path / "flags.yaml").write_text("".join(f"{k}: {v}\n" for k, v in settings.items()))

    def ask(path, body=None, **headers):
        context = ssl.create_default_context(cafile=certificate)
        context.check_hostname = False
        with closing(http.client.HTTPSConnection("127.0.0.1", server.port, context=context)) as to:
            to.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            response = to.getresponse()
            return (
                response.status,
                response.read(),
                response.getheader("access-control-allow-origin"),
            )

    with Server(*TINY, "--config", tmp_path / "flags.yaml") as server:
        keyed = {"Authorization": "Bearer 123"}
        assert [ask(path)[0] for path in ("/llm/health", "/health", "/llm/version")] == [
            200,
            200,
            401,
        ]
        assert b"One name" in ask("/llm/v1/models", **keyed)[1]
        assert b"/llm/openapi.json" in ask("/docs", **keyed)[1]
        assert ask("/health", Origin="https://a.example")[2] == "https://a.example"
        assert ask("/health", Origin="https://b.example")[2] is None
        text = "{{ 7 * 7 }}"
        chat = ask("/tokenize", {"messages": [{"role": "user", "content": text}]}, **keyed)
        assert chat == ask("/tokenize", {"prompt": text}, **keyed)
        spying = {"messages": HELLO, "chat_template_kwargs": {"spy": True}}
        status, refusal, _ = ask("/tokenize", spying, **keyed)
        assert (status, b"unsafe" in refusal) == (400, True)
        assert "GET /" not in server.log
        assert "--disable-log-stats" not in server.log


def test_a_unix_socket_serves_token_ids_without_a_tokenizer(tmp_path_factory):
    path = tmp_path_factory.mktemp("uds") / "s"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    with Server(*TINY, "--uds", path, "--skip-tokenizer-init") as server:
        connection = http.client.HTTPConnection("localhost")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(str(path))
        body = {"prompt": [5], "max_tokens": 2, "return_token_ids": True, "logprobs": 1}
        connection.request("POST", "/v1/completions", json.dumps(body))
        assert len(json.load(connection.getresponse())["choices"][0]["token_ids"]) == 2
        assert "is in use" in run("serve", *TINY, "--uds", path).stderr
        server.process.terminate()
        assert server.process.wait(30) == 0
    assert not path.exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--enable-auto-tool-choice"], "needs --tool-call-parser"),
        (["--tool-call-parser", "hermez"], "did you mean hermes"),
        (["--chat-template", "missing.jinja"], "cannot read missing.jinja"),
        (["--chat-template", "{% if %}"], "line 1 of the chat template"),
        (["--ssl-certfile", "missing.pem"], "--ssl-certfile"),
        (["--api-key", ""], "--api-key"),
    ],
)
def test_bad_flags_are_refused_before_the_weights_load(flags, words):
    result = run("serve", *TINY, "--port", 0, *flags)
    assert (result.returncode, words in result.stderr, "Loaded" in result.stderr) == (
        2,
        True,
        False,
    )
