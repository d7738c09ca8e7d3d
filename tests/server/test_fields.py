"""vLLM's extra fields, routes and metrics."""

from contextlib import closing

import pytest
from server.harness import HELLO, TINY, Server, eventually

from octavo.server.common import schemas
from octavo.server.core import limits

# What the dashboards of vLLM and of its production stack read from an engine.
SERIES = """
    num_requests_running num_requests_waiting num_requests_swapped kv_cache_usage_perc
    gpu_cache_usage_perc cpu_cache_usage_perc prompt_tokens_total generation_tokens_total
    request_success_total gpu_prefix_cache_hits_total gpu_prefix_cache_queries_total
"""
HISTOGRAMS = """
    e2e_request_latency_seconds time_to_first_token_seconds inter_token_latency_seconds
    time_per_output_token_seconds request_time_per_output_token_seconds request_prompt_tokens
    request_generation_tokens request_max_num_generation_tokens request_queue_time_seconds
    request_prefill_time_seconds request_decode_time_seconds iteration_tokens_total
"""


def test_an_unknown_field_is_ignored_and_logged_once_and_a_prompt_is_not(smol_server):
    expected = smol_server.complete("A secret", 2).choices
    for _ in range(2):
        fields = {"temprature": 1, "a\nb": 1, "verbosity": "low", "store": True, "vllm_xargs": {}}
        assert smol_server.complete("A secret", 2, **fields).choices == expected
    assert smol_server.log.count("'temprature' in requests. Did you mean temperature?") == 1
    assert r"'a\nb'" in smol_server.log
    assert "secret" not in smol_server.log
    assert "verbosity" not in smol_server.log


def test_only_so_many_unknown_fields_are_logged(monkeypatch, caplog):
    monkeypatch.setattr(schemas, "_logged", set())
    for index in range(2 * limits.UNKNOWN_FIELDS):
        schemas.Body.model_validate({f"{index}" + "a" * 999: 1})
    assert len(caplog.messages) == limits.UNKNOWN_FIELDS
    assert max(map(len, caplog.messages)) < 200


def test_truncation_can_keep_the_start(tiny_server):
    text = "The tide came in. " * 9000
    tokens = tiny_server.ask("/tokenize", {"prompt": text[:99]})[1]["tokens"]
    fields = {"truncate_prompt_tokens": 7, "truncation_side": "right", "return_token_ids": True}
    for prompt in (text, tokens):
        assert tiny_server.complete(prompt, 1, **fields).choices[0].prompt_token_ids == tokens[:7]


def test_listed_tokens_get_the_logprobs_that_they_get_in_a_prompt(tiny_server):
    listed, fields = [7, 30_000, 123], {"logprobs": 0, "return_tokens_as_token_ids": True}
    (choice,) = tiny_server.complete([9, 8], 1, logprob_token_ids=listed, **fields).choices
    (top,) = choice.logprobs.top_logprobs
    assert top.keys() == {choice.logprobs.tokens[0], *(f"token_id:{each}" for each in listed)}
    scored = tiny_server.complete([[9, 8, each] for each in listed], 0, echo=True, **fields)
    expected = [each.logprobs.token_logprobs[-1] for each in scored.choices]
    assert [top[f"token_id:{each}"] for each in listed] == expected
    chat = tiny_server.chat(max_tokens=1, logprob_token_ids=listed, **fields | {"logprobs": True})
    tops = chat.choices[0].logprobs.content[0].top_logprobs
    assert {each.token for each in tops} == {f"token_id:{each}" for each in listed}


def test_what_was_not_asked_for_is_null(tiny_server):
    chat, (choice,) = tiny_server.chat(max_tokens=1), tiny_server.complete("a").choices
    assert {each.prompt_logprobs for each in (chat, choice)} == {None}
    assert {each.prompt_token_ids for each in (chat, choice)} == {None}


def test_invocations_take_chats_and_completions(tiny_server):
    for path, body in [("chat/completions", {"messages": HELLO}), ("completions", {"prompt": "a"})]:
        body |= {"temperature": 0, "max_tokens": 4}
        answers = [tiny_server.ask(each, body)[1] for each in ("/invocations", f"/v1/{path}")]
        assert answers[0]["choices"] == answers[1]["choices"]


def test_tokenizer_info_has_the_template_and_the_special_tokens(tiny_server):
    info = tiny_server.ask("/tokenizer_info")[1]
    assert (info["eos_token"], "<|im_start|>" in info["chat_template"]) == ("<|im_end|>", True)


def test_load_counts_requests_and_a_reset_changes_no_answer(smol_server):
    def cached():
        return smol_server.chat(max_tokens=1).usage.prompt_tokens_details.cached_tokens

    body = {"prompt": "a", "n": 2, "max_tokens": 4000, "ignore_eos": True}
    with smol_server.unharmed(), closing(smol_server.open("POST", "/v1/completions", body)):
        cached()
        assert cached() > 0
        assert smol_server.ask("/reset_prefix_cache", method="POST") == (200, {"success": True})
        assert cached() == 0
        eventually(lambda: smol_server.ask("/load")[1] == {"server_load": 1})
    assert smol_server.ask("/load")[1] == {"server_load": 0}


def test_the_dashboards_find_their_series(tiny_server):
    def read():
        return {each.name.removeprefix("vllm:"): each.value for each in tiny_server.samples()}

    eventually(tiny_server.idle)
    before = read()
    tiny_server.complete([5] * 10, 4, n=2, ignore_eos=True)
    after = read()
    kinds = [f"{name}_{end}" for name in HISTOGRAMS.split() for end in ("bucket", "sum", "count")]
    assert {*SERIES.split(), *kinds} <= after.keys()
    expected = {
        "iteration_tokens_total_sum": 10 + 2 * 4,
        "request_max_num_generation_tokens_sum": 4,
        "request_time_per_output_token_seconds_count": 2,
        "time_per_output_token_seconds_count": 2 * 3,
        "gpu_prefix_cache_queries_total": 10,
        "request_params_n_sum": 2,
    }
    assert {name: after[name] - before[name] for name in expected} == expected


@pytest.mark.exhaustive
def test_the_flags_that_shape_answers():
    template = "{{ tools | length if tools }}{{ messages[0].content }}"
    flags = ["--chat-template", template, "--chat-template-content-format", "openai"]
    flags += ["--exclude-tools-when-tool-choice-none", "--enable-force-include-usage"]
    flags += ["--return-tokens-as-token-ids", "--response-store-seconds", 0]
    flags += ["--override-generation-config", '{"frequency_penalty": 2}', "--shutdown-timeout", 1]
    with Server(*TINY, *flags) as server:
        tools = {"tools": [{"function": {"name": "a"}}], "tool_choice": "none"}
        tokens = server.chat(max_tokens=1, return_token_ids=True, **tools).prompt_token_ids
        text = server.ask("/detokenize", {"tokens": tokens})[1]["prompt"]
        assert text == "[{'type': 'text', 'text': 'Say hello.'}]"
        biased = {"logit_bias": {7: 100, 8: 80}}  # which only a penalty can outweigh
        *chunks, last = server.complete("a", 20, True, logprobs=0, **biased)
        labels = {label for each in chunks for label in each.choices[0].logprobs.tokens}
        assert (labels, last.usage.completion_tokens) == ({"token_id:7", "token_id:8"}, 20)
        response = server.ask("/v1/responses", {"input": "a", "max_output_tokens": 1})[1]
        assert response["store"] is False
        assert "stores none" in server.ask(f"/v1/responses/{response['id']}")[1]["error"]["message"]
        body = {"prompt": "a", "n": 256, "max_tokens": 8000, "ignore_eos": True}
        with closing(server.open("POST", "/v1/completions", body)) as link:
            eventually(lambda: server.metric("num_requests_running"))
            server.process.terminate()
            assert link.getresponse().status == 503
            assert server.process.wait(60) == 0
        assert "Traceback" not in server.log
