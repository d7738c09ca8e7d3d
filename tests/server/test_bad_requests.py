import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import hypothesis
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error
from server.harness import HELLO, eventually

from octavo.server.endpoints import ENDPOINTS

CROWD = dict.fromkeys(range(257), 1)
ALIKE = ("/invocations", "/v1/messages/count_tokens")  # in their bodies, to other routes
SERVED = [path for path, each in ENDPOINTS.items() if each.needs in (None, "generate")]
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("n", 5000, "1024"),
        ("n", "two", "integer"),
        ("max_completion_tokens", 0, "whole number"),
        ("structured_outputs", {"structural_tag": "a"}, "outputs.structural_tag. Leave it out."),
        ("request_id", "a\nb", "printable ASCII"),
        ("request_id", "a" * 257, "256"),
        ("thinking_token_budget", 5, "--reasoning-parser"),
        ("logprob_token_ids", [1], "needs logprobs"),
        ("logprob_token_ids", [1] * 129, "128"),
        ("stream_options", CROWD, "more than 256 fields"),
        ("messages", [HELLO[0] | CROWD], "more than 256 fields"),
        ("best_of", 2, "does not support"),
        ("guided_json", {}, "structured_outputs"),
        ("chat_template", "{{ 1 }}", "does not support"),
        ("chat_template_kwargs", {"chat_template": "{{ 1 }}"}, "--chat-template"),
        ("messages", IMAGE, "text alone. Leave out the image in messages[0].content[0]"),
        ("messages", [{"content": "a"}], "messages[0] needs the field role"),
        ("messages", [{"role": "user", "content": "\udc00"}], "surrogate"),
        ("stop", ["a"] * 257, "256"),
        ("stop", "a" * 1025, "1024"),
        ("logit_bias", {"99999": 1}, "49151"),
        ("top_logprobs", 2, "logprobs"),
        ("metadata", json.loads('{"a":' * 70 + "1" + "}" * 70), "64 levels"),
        ("response_format", {"type": "json_schema"}, "json_schema"),
        (
            "response_format",
            {"type": "json_schema", "json_schema": {"schema": {"const": "a" * 300_000}}},
            "262144",
        ),
    ],
    ids=lambda value: str(value)[:20].encode(errors="replace").decode(),
)
def test_a_bad_field_is_named_before_the_stream_starts(tiny_server, field, value, words):
    body = {"messages": HELLO, "stream": True, field: value}
    status, answer = tiny_server.ask("/v1/chat/completions", body)
    assert (status, answer["error"]["param"]) == (400, field)
    assert answer["error"].keys() == {"message", "type", "param", "code"}
    assert words in answer["error"]["message"]


def test_nulls_and_harmless_values_are_taken(tiny_server):
    fields = {"best_of": 1, "suffix": None, "stop": None, "n": None, "user": "ann", "store": False}
    assert tiny_server.ask("/v1/completions", {"prompt": "a", **fields})[0] == 200


@pytest.mark.parametrize(
    "data", [b"", b"[]", b"{", b"\xff{}", b"[" * 10**5, b'{"n": %s}' % (b"9" * 5000)], ids=len
)
def test_a_body_that_is_no_json_object_is_a_400(tiny_server, data):
    status, answer = tiny_server.ask("/v1/completions", data)
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")


def test_unknown_routes_and_models_get_errors_in_the_same_form(tiny_server):
    assert tiny_server.ask("/v1/embeddings", {})[1]["error"]["code"] == 404
    assert tiny_server.ask("/v1/completions")[1]["error"]["code"] == 405
    status, answer = tiny_server.ask("/v1/completions", {"prompt": "a", "model": "gpt-4"})
    assert (status, answer["error"]["param"]) == (404, "model")


def test_a_large_body_is_a_413_whether_announced_or_not(tiny_server):
    assert tiny_server.ask("/tokenize", b"", {"Content-Length": str(2**40)})[0] == 413
    assert tiny_server.ask("/tokenize", iter([b" " * 2**20] * 16 + [b"{}"]))[0] == 413


def test_headers_are_limited_in_number_and_in_size(tiny_server):
    def ask(headers):
        return tiny_server.ask("/v1/models", headers=headers)

    assert ask({"Cookie": "a" * 65_000})[0] == ask({f"x-{i}": "a" for i in range(250)})[0] == 200
    for headers in ({"Cookie": "a" * 66_000}, {f"x-{i}": "a" for i in range(257)}):
        status, answer = ask(headers)
        assert status == answer["error"]["code"] == 431


@pytest.mark.parametrize(
    ("method", "headers"), [("POST", {"Content-Length": 2}), ("GET", {"Cookie": "a" * 40_000})]
)
def test_a_request_holds_a_claim_before_its_body_comes(tiny_server, method, headers):
    eventually(tiny_server.idle)
    with closing(tiny_server.open(method, "/tokenize", headers=headers)):
        eventually(lambda: tiny_server.metric("request_memory_usage_perc"), 10)
    eventually(tiny_server.idle)


def test_too_many_choices_are_refused(tiny_server):
    status, answer = tiny_server.ask("/v1/completions", {"prompt": ["a"] * 3, "n": 1024})
    assert (status, answer["error"]["param"]) == (400, "prompt")


def test_others_are_answered_while_a_huge_text_is_tokenized(tiny_server):
    body = {"prompt": "many small words " * 200_000}
    with (
        closing(tiny_server.open("POST", "/tokenize", body)) as huge,
        ThreadPoolExecutor() as threads,
    ):
        response, answered = threads.submit(huge.getresponse), 0
        while not response.done():
            answered += len(tiny_server.complete("a", 1).choices)
        assert response.result().status == 200
    assert answered > 5


def test_a_large_text_passes_one_that_must_be_tokenized_whole(tiny_server):
    cut = {"truncate_prompt_tokens": 8, "max_tokens": 1}
    with closing(tiny_server.open("POST", "/v1/completions", cut | {"prompt": "a" * 16_000_000})):
        eventually(lambda: tiny_server.metric("request_memory_usage_perc") > 0.05)
        before = tiny_server.metric("prompt_tokens_total")
        assert tiny_server.complete("word " * 300_000, **cut).choices
        assert tiny_server.metric("prompt_tokens_total") == before + 8
        assert not tiny_server.idle()
    eventually(tiny_server.idle)


def fuzz(server, operation, examples):
    statuses = set()
    modes = list(schemathesis.GenerationMode)[: 2 if operation.body else 1]

    @hypothesis.settings(max_examples=examples, suppress_health_check=list(hypothesis.HealthCheck))
    @hypothesis.given(hypothesis.strategies.one_of([operation.as_strategy(m) for m in modes]))
    def check(case):
        key = {"Authorization": f"Bearer {server.key}"}
        statuses.add(case.call_and_validate(headers=key, checks=[not_a_server_error]).status_code)

    check()
    return statuses


def document(server):
    key = {"Authorization": f"Bearer {server.key}"}
    return schemathesis.openapi.from_url(f"{server.url}/openapi.json", headers=key)


@pytest.mark.parametrize("path", [path for path in SERVED if path not in ALIKE])
def test_schemathesis_finds_no_server_error(tiny_server, path):
    examples = 30 if path in ("/v1/responses", "/v1/messages") else 100
    with tiny_server.unharmed():
        assert {200, 400} <= fuzz(tiny_server, document(tiny_server)[path]["POST"], examples)


def test_schemathesis_finds_no_server_error_on_routes_without_a_body(tiny_server):
    operations = [each.ok() for each in document(tiny_server).get_all_operations()]
    statuses = [fuzz(tiny_server, each, 10) for each in operations if not each.body]
    assert set().union(*statuses) == {200, 404}


@pytest.mark.exhaustive
@pytest.mark.parametrize("path", SERVED)
def test_schemathesis_finds_no_server_error_with_parsers(agent_server, path):
    assert {200, 400} <= fuzz(agent_server, document(agent_server)[path]["POST"], 300)
