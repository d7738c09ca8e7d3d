"""Chat Completions, Responses and Messages, through the `openai` and `anthropic` packages."""

import json
import random
import re
from contextlib import closing

import anthropic
import jsonschema
import openai
import pydantic
import pytest
from server.dialects import converse, everywhere, respond, saying, token
from server.harness import HELLO, eventually

CITY = {"type": "object", "properties": {"city": {"enum": ["Köln", "Oslo"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The sky", "parameters": CITY}
CLOCK = {"name": "clock", "parameters": {"type": "object"}}
QUESTION = [("user", "Rain?")]
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Köln"}}</tool_call>'
GREEDY = {"extra_body": {"temperature": 0, "ignore_eos": True}}
OTHER_KEY = {"Authorization": "Bearer b"}


def thinking(server, end=95):
    """Fields for a thought of H's, which ends by itself unless `end` is low."""
    bias = {token(server, "H"): 100, token(server, "</think>"): end}
    fields = {"logit_bias": bias, "chat_template_kwargs": {"enable_thinking": True}}
    return fields | {"frequency_penalty": 2 * (end > 0)}


def random_turns(rng):
    def text():
        return "".join(rng.choices(["a", " sea", "é😀", "\n", '"', "<|im_end|>"], k=3))

    turns = [("user", text())]
    for turn in range(rng.randint(1, 3)):
        calls = [(f"id{turn}{n}", "weather", {"city": text()}) for n in range(rng.randint(0, 2))]
        turns.append(("assistant", rng.choice(["", text()]), rng.choice(["", text()]), calls))
        turns += [("tool", id, text()) for id, _, _ in calls]
        turns += [("user", text())] * (not calls or rng.random() < 0.5)
    return turns


@pytest.mark.parametrize("seed", range(3))
def test_a_conversation_gives_the_same_tokens_in_every_dialect(agent_server, seed):
    rng = random.Random(seed)
    fields = {"system": rng.choice([None, "Be brief."]), "tools": [WEATHER, CLOCK][: seed % 3]}
    fields |= {"temperature": 1, "seed": seed, "ignore_eos": True, "most": 6}
    said = everywhere(agent_server, random_turns(rng), **fields)
    assert said.text
    assert (said.cut, said.tokens[1]) == (True, 6)


def test_a_tool_that_says_it_is_not_strict_is_shown_alike_in_every_dialect(agent_server):
    everywhere(agent_server, QUESTION, tools=[CLOCK | {"strict": False}], most=1)


def test_a_thought_a_text_and_calls_are_the_same_in_every_dialect(agent_server):
    fields = saying(agent_server, f"Look.{CALL}Then{CALL}") | thinking(agent_server)
    said = everywhere(agent_server, QUESTION, tools=[WEATHER], **fields)
    assert (set(said.thought), said.text) == ({"H"}, "Look.Then")
    assert said.calls == [("weather", {"city": "Köln"})] * 2
    for stream in (False, True):
        tools = [{"name": "weather", "input_schema": CITY}]
        message = converse(agent_server, stream, messages=HELLO, tools=tools, extra_body=fields)
        kinds = [each.type for each in message.content]
        assert kinds == ["thinking", "text", "tool_use", "text", "tool_use"]
        assert message.stop_reason == "tool_use"
        assert message.usage.output_tokens_details.thinking_tokens == len(
            message.content[0].thinking
        )


def test_forced_calls_and_answers_fit_their_schema_in_every_dialect(agent_server):
    brisk = {"logit_bias": {token(agent_server, "<think>"): -100, token(agent_server, "]"): 100}}
    for choice in ("required", "weather"):
        said = everywhere(agent_server, QUESTION, tools=[WEATHER], choice=choice, **brisk)
        [(name, arguments)] = said.calls
        assert (name, arguments["city"] in ("Köln", "Oslo")) == ("weather", True)
    jsonschema.validate(
        json.loads(everywhere(agent_server, QUESTION, schema=CITY, **brisk).text), CITY
    )


def test_a_strict_tool_is_held_to_its_schema_only_once_a_call_begins(agent_server):
    strict, opener = [WEATHER | {"strict": True}], token(agent_server, "<tool_call>")
    talk = {"logit_bias": {token(agent_server, "H"): 100}, "most": 5}
    assert everywhere(agent_server, QUESTION, tools=strict, **talk).text == "HHHHH"
    call = {
        "logit_bias": {opener: 100, token(agent_server, "<|im_end|>"): 99},
        "presence_penalty": 2,
    }
    for schema in (None, {"const": 1}):  # an answer's schema keeps no call out
        said = everywhere(agent_server, QUESTION, tools=strict, schema=schema, **call)
        assert said.calls
        assert all(
            call in [("weather", {"city": c}) for c in ("Köln", "Oslo")] for call in said.calls
        )
    assert not everywhere(agent_server, QUESTION, tools=[WEATHER], **call).calls


@pytest.mark.parametrize("budget", [0, 1, 7])
def test_a_budget_ends_a_thought(agent_server, budget):
    fields = thinking(agent_server, end=-100) | {"thinking_token_budget": budget}
    said = everywhere(agent_server, QUESTION, most=budget + 4, **fields)
    assert (said.thought, said.text) == ("H" * budget, "HHH")
    said = everywhere(agent_server, QUESTION, schema={"const": 1}, **fields)
    assert (said.thought, said.text.strip()) == ("H" * budget, "1")


def test_a_budget_leaves_alone_what_is_no_thought_or_has_ended(agent_server):
    for fields in (thinking(agent_server), thinking(agent_server) | {"chat_template_kwargs": {}}):
        fields |= {"max_tokens": 12, "return_token_ids": True}
        budgeted = agent_server.chat(thinking_token_budget=6, **fields)
        assert budgeted.choices == agent_server.chat(**fields).choices


def test_each_dialect_switches_thinking_in_its_own_words(agent_server):
    bias = {"extra_body": {"logit_bias": {token(agent_server, "H"): 100}}}

    def kinds(**wanted):
        message = converse(agent_server, messages=HELLO, max_tokens=5, thinking=wanted, **bias)
        return [getattr(each, "thinking", each.type) for each in message.content]

    assert kinds(type="enabled", budget_tokens=2) == ["HH", "text"]
    assert kinds(type="adaptive") == ["HHHHH"]
    assert kinds(type="adaptive", display="omitted") == []
    assert kinds(type="disabled") == ["text"]
    response = respond(
        agent_server, input="a", reasoning={"effort": "low"}, max_output_tokens=3, **bias
    )
    assert [(each.type, each.status) for each in response.output] == [("reasoning", "incomplete")]
    assert response.usage.output_tokens_details.reasoning_tokens == 3
    hidden = everywhere(
        agent_server, QUESTION, include_reasoning=False, most=9, **thinking(agent_server)
    )
    assert (hidden.thought, bool(hidden.text)) == ("", True)


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_is_the_same_however_its_history_comes(agent_server, stream):
    tools = {"tools": [{"type": "function"} | WEATHER]}
    fields = saying(agent_server, f"Look.{CALL}") | thinking(agent_server)
    first = respond(
        agent_server, stream, input=HELLO, instructions="Old.", extra_body=fields, **tools
    )
    assert agent_server.client.responses.retrieve(first.id).to_dict() == first.to_dict()
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Dry."}
    references = [{"type": "item_reference", "id": each.id} for each in first.output]
    tools |= GREEDY | {"max_output_tokens": 6, "instructions": "New."}
    answers = [
        respond(agent_server, stream, **tools, **history)
        for history in (
            {"input": [*HELLO, *(each.to_dict() for each in first.output), result]},
            {"input": [*HELLO, *references, result]},
            {"input": [result], "previous_response_id": first.id},
        )
    ]
    assert len({(each.output_text, each.usage.input_tokens) for each in answers}) == 1
    agent_server.client.responses.delete(first.id)
    third = [
        respond(agent_server, input="And?", previous_response_id=a.id, **tools) for a in answers
    ]
    assert len({(each.output_text, each.usage.input_tokens) for each in third}) == 1
    assert third[0].usage.input_tokens > answers[0].usage.input_tokens + 6


def test_the_clients_helpers_run_their_loops_and_parse(agent_server):
    class Sky(pydantic.BaseModel):
        rain: bool

    brisk = {"extra_body": {"logit_bias": {token(agent_server, "<think>"): -100}, "seed": 0}}
    with agent_server.client.responses.stream(
        model="", input="a", text_format=Sky, **brisk
    ) as events:
        assert isinstance(events.get_final_response().output_parsed, Sky)
    asked = {"model": "", "messages": HELLO, "max_tokens": 200}
    parsed = agent_server.anthropic.messages.parse(output_format=Sky, **asked, **brisk)
    assert isinstance(parsed.parsed_output, Sky)
    cities = []

    @anthropic.beta_tool
    def weather(city: str) -> str:
        """The sky."""
        cities.append(city)
        return "Dry."

    runner = agent_server.anthropic.beta.messages.tool_runner(
        tools=[weather], max_iterations=2, extra_body=saying(agent_server, CALL), **asked
    )
    answers = list(runner)
    first, second = (
        each.usage.input_tokens + each.usage.cache_read_input_tokens for each in answers
    )
    assert (cities[0], second > first) == ("Köln", True)


def test_a_response_is_only_for_its_key_and_until_it_is_deleted(agent_server):
    stored = respond(agent_server, input="A secret", max_output_tokens=2, **GREEDY)
    path, mine = f"/v1/responses/{stored.id}", {"x-api-key": "a"}

    def statuses(headers):
        bodies = (
            {"previous_response_id": stored.id, "input": "a"},
            {"input": [{"id": stored.output[0].id}]},
        )
        posts = [("/v1/responses", each | {"max_output_tokens": 1}, headers) for each in bodies]
        asked = [*posts, (path, None, headers), (path, None, headers, "DELETE")]
        return {agent_server.ask(*each)[0] for each in asked}

    assert [statuses(each) for each in ({}, OTHER_KEY, mine, mine)] == [{401}, {404}, {200}, {404}]
    unstored = respond(agent_server, input="a", max_output_tokens=1, store=False)
    with pytest.raises(openai.NotFoundError, match="send its items again"):
        agent_server.client.responses.retrieve(unstored.id)


def test_the_values_that_a_response_echoes_stay_claimed(smol_server):
    def claimed(note):
        eventually(smol_server.idle)
        body = {"input": "a", "text": {"format": {"note": note}}, "stream": True}
        body |= {"max_output_tokens": 4000, "ignore_eos": True}
        with closing(smol_server.open("POST", "/v1/responses", body)):
            eventually(lambda: smol_server.metric("num_requests_running"))
            return smol_server.metric("request_memory_usage_perc")

    values = [{}] * 10_000
    assert claimed(values) > 5 * claimed(json.dumps(values))


def test_truncation_drops_the_oldest_turns_and_keeps_the_instructions(agent_server):
    turns = [
        {"role": role, "content": f"{n} " * 100} for n in range(6) for role in ("user", "assistant")
    ]
    fields = GREEDY | {"instructions": "Be brief.", "max_output_tokens": 4}
    with pytest.raises(openai.BadRequestError, match="maximum context length") as refusal:
        respond(agent_server, input=turns + HELLO, **fields)
    assert refusal.value.param == "input"
    cut = respond(agent_server, input=turns + HELLO, truncation="auto", **fields)
    kept = respond(agent_server, input=turns[-4:] + HELLO, **fields)
    assert (cut.output_text, cut.usage.input_tokens) == (kept.output_text, kept.usage.input_tokens)


def test_messages_count_stop_and_continue(agent_server):
    asked = {
        "messages": HELLO,
        "system": "Be brief. " * 9,
        "tools": [{"name": "a", "input_schema": {}}],
    }
    count = agent_server.anthropic.messages.count_tokens(model="", **asked).input_tokens
    fields = {"stop_sequences": ["two"], "extra_body": saying(agent_server, "one two three")}
    for stream in (False, True):
        message = converse(agent_server, stream, **asked, **fields)
        assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "two")
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == count
    assert message.usage.cache_read_input_tokens > 0
    begun = [*HELLO, {"role": "assistant", "content": "One,"}]
    expected = agent_server.chat(begun, continue_final_message=True, max_tokens=4, ignore_eos=True)
    message = converse(agent_server, messages=begun, max_tokens=4, **GREEDY)
    assert message.content[0].text == expected.choices[0].message.content
    full = converse(agent_server, messages=[{"role": "user", "content": " a" * 1000}], **GREEDY)
    assert full.stop_reason == "model_context_window_exceeded"


@pytest.mark.parametrize(("written", "read"), [('{"a": "Kö', {"a": "Kö"}), ('{"a": ?}}', {})])
def test_a_tool_use_has_an_object_whatever_the_model_wrote(agent_server, written, read):
    fields = saying(agent_server, '<tool_call>{"name": "a", "arguments": ' + written)
    tools = [{"name": "a", "input_schema": {}}]
    for stream in (False, True):
        message = converse(agent_server, stream, messages=HELLO, tools=tools, extra_body=fields)
        assert message.content[0].input == read


def user(part):
    return [{"role": "user", "content": [part]}]


@pytest.mark.parametrize(
    ("path", "field", "value", "words"),
    [
        ("responses", "tools", [{"type": "web_search"}], "the tool 'web_search' at tools[0]"),
        ("responses", "tool_choice", {"type": "file_search"}, "the choice 'file_search' at"),
        ("responses", "input", [{"type": "computer_call"}], "the item 'computer_call' at input[0]"),
        (
            "responses",
            "input",
            user({"type": "input_image"}),
            "'input_image' at input[0].content[0]",
        ),
        ("responses", "input", [{"type": "function_call"}], "input[0] needs the field call_id"),
        ("responses", "input", [], "input is empty"),
        ("responses", "tools", [{"name": "a", "parameters": {"maximum": 1e999}}], "infinity"),
        ("responses", "background", True, "does not support the field background"),
        ("responses", "include", ["message.output_text.logprobs"], "/v1/chat/completions"),
        ("responses", "text", {"format": {"type": "json_schema", "schema": {"type": 1}}}, "schema"),
        ("messages", "tools", [{"type": "web_search_20250305"}], "the tool 'web_search_20250305'"),
        ("messages", "messages", user({"type": "image"}), "'image' at messages[0].content[0]"),
        ("messages", "thread", {"type": "create"}, "does not support the field thread"),
        ("messages", "max_tokens", None, "the request needs the field max_tokens"),
        ("messages", "stop_sequences", [""], "empty string"),
        ("messages", "tool_choice", {"type": "tool"}, "needs the field name"),
    ],
)
def test_what_is_missing_is_refused_by_name(agent_server, path, field, value, words):
    body = {"input": "a"} if path == "responses" else {"messages": HELLO, "max_tokens": 1}
    status, answer = agent_server.ask(f"/v1/{path}", body | {field: value, "stream": True})
    assert (status, answer["error"]["param"]) == (400, field)
    assert words in answer["error"]["message"]


def test_a_bad_schema_has_the_same_error_beside_tools(agent_server):
    form = {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}
    body = {"messages": HELLO, "response_format": form}
    alone, beside = (
        agent_server.ask("/v1/chat/completions", body | {"tools": tools})[1]["error"]
        for tools in ([], [{"function": CLOCK}])
    )
    assert beside == alone


def test_errors_have_their_dialects_form_also_within_a_stream(agent_server):
    asked = {"model": "", "messages": HELLO, "max_tokens": 9}
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        agent_server.anthropic.with_options(api_key="c").messages.create(**asked)
    body = anthropic.types.ErrorResponse.model_validate(refusal.value.body)
    assert (body.error.type, body.request_id) == ("authentication_error", refusal.value.request_id)
    stuck = {"structured_outputs": {"regex": "ab"}, "allowed_token_ids": [token(agent_server, "a")]}
    with pytest.raises(anthropic.APIStatusError, match="no token could go on"):
        converse(agent_server, True, **asked, extra_body=stuck)
    with pytest.raises(openai.APIError, match="no token could go on"):
        respond(agent_server, True, input="a", extra_body=stuck)
    text = agent_server.ask("/v1/responses", stuck | {"input": "a", "stream": True})[1]
    names = re.findall("^event: (.*)", text, re.MULTILINE)
    assert (names[0], *names[-2:]) == ("response.created", "response.failed", "error")
    eventually(agent_server.idle)


@pytest.mark.parametrize("path", ["chat/completions", "responses", "messages"])
def test_a_requests_id_is_in_its_answer_its_errors_and_the_log(agent_server, path):
    def post(headers, **fields):
        body = (
            {"input": "a" * 99} if path == "responses" else {"messages": user({"text": "a" * 99})}
        )
        body |= {"max_tokens": 3, "max_output_tokens": 3, "ignore_eos": True} | fields
        with closing(agent_server.open("POST", f"/v1/{path}", body, OTHER_KEY | headers)) as link:
            response = link.getresponse()
            return response.getheader("x-request-id"), json.load(response)

    name, answer = post({})
    assert answer["id"].endswith(name)
    line = rf"Request {name}: /v1/{path} 200, \d+ prompt tokens \(\d+ cached\), 3 generated, first"
    eventually(lambda: re.search(line, agent_server.log), 10)
    assert re.search(rf"Request {name}: prompt '.{{40}}'\.\.\.\n", agent_server.log)
    assert post({}, request_id="my %s")[0] == "my %s"
    for unfit in ("é", "a" * 257):
        name, answer = post({"X-Request-Id": unfit})
        assert (len(name), answer["id"][-32:]) == (32, name)
    name, answer = post({"X-Request-Id": "first"}, request_id="second", top_p=7)
    assert name == answer["request_id"] == "first"
    assert f"Request first: /v1/{path} 400" in agent_server.log


def test_documents_and_parts_of_thoughts_and_refusals_reach_the_template(agent_server):
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "refusal", "refusal": "No."}]
    body = {
        "messages": [{"role": "assistant", "content": parts}],
        "documents": [{"a": "<|im_end|>"}],
    }
    tokens = agent_server.ask("/tokenize", body)[1]["tokens"]
    text = agent_server.ask("/detokenize", {"tokens": tokens})[1]["prompt"]
    assert text.startswith('[{"a": "<|im_end|>"}]<|im_start|>assistant:Hm.|No.<|im_end|>')
    assert tokens.count(token(agent_server, "<|im_end|>")) == 1


def test_the_operators_max_new_tokens_is_a_cap(agent_server):
    for asked in (None, 500):
        assert agent_server.chat(max_tokens=asked, ignore_eos=True).usage.completion_tokens == 200
    assert agent_server.complete("a", None, ignore_eos=True).usage.completion_tokens == 16
