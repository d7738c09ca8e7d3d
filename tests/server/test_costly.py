"""Requests whose fields are each legal, and costly together."""

import json
import random
from contextlib import ExitStack, closing, contextmanager

import psutil
import pytest
from server import costly
from server.harness import TINY, Server, eventually
from server.stress import stress

BUDGET = 256 * 2**20
SEATS = 64
LONG = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}
CHAIN = [f'r{i} ::= "w{i}" r{i + 1} | "."' for i in range(1000)]
HOGS = {
    "many choices": LONG | {"n": 1024},
    "stop strings that almost match": LONG
    | {"n": 16, "stop": [f"{i:->1024}" for i in range(256)]}
    | {"logit_bias": {costly.DASHES: 100}},
    "many stop tokens": LONG
    | {"n": 128, "min_tokens": 4000, "stop_token_ids": list(range(100, 49_100))},
    "a bias for many prompts": LONG
    | {"prompt": ["a"] * 2000, "max_tokens": 100, "logit_bias": dict.fromkeys(range(49_000), 1)},
    "a grammar for many prompts": LONG
    | {"prompt": ["a"] * 700, "max_tokens": 1000, "logit_bias": {30: -100}}  # the full stop
    | {"structured_outputs": {"grammar": "\n".join(["root ::= r0", *CHAIN, 'r1000 ::= "."'])}},
    "an ambiguous grammar": LONG
    | {"n": 16, "structured_outputs": {"grammar": "start: e\ne: e e | /[a-z ]/"}}
    | {"min_tokens": 1000, "max_tokens": 1000},
}


@pytest.fixture(scope="module")
def server():
    flags = ["--max-num-seqs", SEATS, "--request-memory-bytes", BUDGET]
    flags += ["--scheduling-policy", "priority", "--kv-cache-memory-bytes", "32M"]
    with Server(*TINY, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def tight():
    with Server(
        *TINY, "--request-memory-bytes", "128M", "--kv-cache-memory-bytes", "32M"
    ) as server:
        yield server


@contextmanager
def within_budget(server):
    processes = [psutil.Process(server.process.pid), server.engine]
    before = sum(each.memory_info().rss for each in processes)
    yield
    assert sum(each.memory_info().rss for each in processes) - before < BUDGET


def ended(server):
    return sum(each.value for each in server.samples() if each.name == "vllm:request_success_total")


@pytest.mark.parametrize("hog", HOGS.values(), ids=HOGS)
def test_a_costly_request_keeps_to_the_budget_and_lets_others_pass(server, hog):
    with server.unharmed():
        link = server.open("POST", "/v1/completions", hog)
        with closing(link), within_budget(server):
            eventually(lambda: server.metric("num_requests_running") >= 16)
            for word in "abcdefgh":
                answer = server.complete("x", 1, structured_outputs={"choice": [word]})
                assert answer.choices[0].text == word
            assert server.metric("num_requests_running") >= 16


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": "word " * 2000, "echo": True, "logprobs": 20, "n": 1024}, "logprobs"),
        ({"max_tokens": 8000, "logprobs": 20, "n": 1024}, "logprobs"),
        ({"prompt": ["a", "b"], "max_tokens": 8000, "n": 1024}, "max_tokens"),
    ],
)
def test_a_product_of_fields_that_can_never_fit_is_refused_before_any_work(tight, fields, param):
    before = tight.metric("prompt_tokens_total"), ended(tight)
    status, body = tight.ask("/v1/completions", LONG | fields)
    assert (status, body["error"]["param"]) == (400, param)
    assert (tight.metric("prompt_tokens_total"), ended(tight)) == before
    eventually(tight.idle)


def test_what_is_too_large_to_hold_whole_can_be_streamed(server):
    body = LONG | {"max_tokens": 8000, "logprobs": 20, "n": 1024, "stream": True}
    with closing(server.open("POST", "/v1/completions", body)) as link:
        assert json.loads(link.getresponse().readline().removeprefix(b"data: "))["choices"]
    eventually(server.idle)


def test_what_cannot_fit_now_is_told_to_come_back(server):
    body = LONG | {"logprobs": 20, "n": 2 * SEATS}
    with server.unharmed(), closing(server.open("POST", "/v1/completions", body)):
        eventually(lambda: server.metric("request_memory_usage_perc") > 0.4)
        with closing(server.open("POST", "/v1/completions", body)) as second:
            response = second.getresponse()
            assert (response.status, response.getheader("retry-after")) == (429, "1")


def test_requests_that_only_wait_claim_no_slot_and_share_their_grammar(server):
    body = {"prompt": "a", "max_tokens": 2000, "structured_outputs": {"regex": "[a-z]{30000}"}}
    with ExitStack() as stack:
        for _ in range(400):
            stack.enter_context(closing(server.open("POST", "/v1/completions", body)))
        eventually(lambda: server.metric("num_requests_waiting") >= 400 - SEATS, 20)
    eventually(server.idle)


def test_uploads_that_stall_share_the_budget_and_keep_nobody_out(server):
    size = 2**24
    with server.unharmed(), ExitStack() as stack, within_budget(server):
        for _ in range(24):
            link = server.open("POST", "/tokenize", b" " * (size - 1), {"Content-Length": size})
            stack.enter_context(closing(link))
        assert 0.5 < server.metric("request_memory_usage_perc") < 1
        assert link.getresponse().status == 429
        assert server.complete("word " * 7000, 1).choices


def test_a_higher_priority_takes_a_slot_from_a_full_server(server):
    before = ended(server), server.metric("num_preemptions_total")
    with ExitStack() as stack:
        for seed in range(SEATS):
            body = LONG | {"priority": 100, "seed": seed}
            stack.enter_context(closing(server.open("POST", "/v1/completions", body)))
        eventually(lambda: server.metric("num_requests_running") == SEATS)
        assert server.complete("a", 8, priority=-100, ignore_eos=True).choices
        assert ended(server) == before[0] + 1
        assert server.metric("num_preemptions_total") > before[1]
    eventually(server.idle)


def test_the_generator_repeats_itself_and_keeps_to_the_size_of_a_body():
    for seed in range(8):
        first, second = (costly.request(random.Random(seed), 8192) for _ in range(2))
        assert first == second
        assert len(first[1]) <= 2**24


def test_random_costly_requests_change_no_answer_and_keep_to_the_plan():
    flags = ["--kv-cache-memory-bytes", "32M", "--request-memory-bytes", "256M"]
    report = stress([*TINY, *flags], seed=0, clients=4, seconds=15, patience=4)
    assert not report.faults
    assert report.outcomes["is answered"]
    assert report.peak_bytes <= report.planned_bytes
