import json
import re

import jsonschema
import openai
import pytest
from server.harness import HELLO, TINY, Server, chat_both_ways, retagged

CITY = {"type": "object", "properties": {"city": {"$ref": "#/$defs/city"}}, "required": ["city"]}
CITY["$defs"] = {"city": {"enum": ["Köln", "Oslo"]}}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
CLOCK = {"type": "function", "function": {"name": "clock"}}


def saying(text):
    """Fields that make any model write this text."""
    return {"structured_outputs": {"choice": [text]}, "tools": [WEATHER, CLOCK]}


def test_a_required_call_fits_its_schema(smol_server):
    fields = {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False}
    content, _, [(name, arguments)], reason = chat_both_ways(smol_server, **fields)
    assert (content, name, reason) == ("", "weather", "tool_calls")
    jsonschema.validate(json.loads(arguments), CITY)


def test_a_named_tool_is_called(smol_server):
    named = {"type": "function", "function": {"name": "weather"}}
    _, _, [(name, arguments)], _ = chat_both_ways(
        smol_server, tools=[CLOCK, WEATHER], tool_choice=named
    )
    assert name == "weather"
    jsonschema.validate(json.loads(arguments), CITY)


def test_a_required_call_that_is_cut_off_ends_with_length(smol_server):
    answer = chat_both_ways(smol_server, tools=[WEATHER], tool_choice="required", max_tokens=5)
    assert answer == ("", "", [], "length")


@pytest.mark.parametrize("choice", ["required", CLOCK])
def test_a_tool_without_parameters_gets_an_empty_object(smol_server, choice):
    calls = chat_both_ways(smol_server, tools=[CLOCK], tool_choice=choice, max_tokens=100)[2]
    assert (calls[0][0], json.loads(calls[0][1])) == ("clock", {})


def test_thinking_text_and_calls_are_told_apart(smol_server):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>'
    text = f'Look.\n{call}\n<tool_call>{{"name": "clock"}}</tool_call>'
    fields = saying(f"<think>\nHm.\n</think>\n\n{text}")
    calls = [["weather", '{"city": "Köln"}'], ["clock", "{}"]]
    assert chat_both_ways(smol_server, **fields) == ("Look.", "Hm.", calls, "tool_calls")
    assert smol_server.chat(tool_choice="none", **fields).choices[0].message.content == text
    single = smol_server.chat(parallel_tool_calls=False, **fields).choices[0].message
    assert len(single.tool_calls) == 1


def test_a_call_ends_a_thought_that_was_never_closed(smol_server):
    fields = saying('<think>I will look<tool_call>{"name": "clock"}</tool_call>')
    expected = ("", "I will look", [["clock", "{}"]], "tool_calls")
    assert chat_both_ways(smol_server, **fields) == expected


def test_stop_strings_end_the_answer_and_not_the_thought(smol_server):
    fields = saying("<think>Question: why?</think>Because.Question: how?") | {"stop": ["Question:"]}
    assert chat_both_ways(smol_server, **fields) == ("Because.", "Question: why?", [], "stop")


def test_a_call_that_was_cut_off_can_be_sent_back(tagged_server):
    fields = {"tools": [WEATHER], "tool_choice": WEATHER, "max_tokens": 3}
    fields["logit_bias"] = {token(tagged_server, "<think>"): -100}
    (choice,) = tagged_server.chat(**fields).choices
    assert (choice.finish_reason, len(choice.message.tool_calls)) == ("length", 1)
    assert tagged_server.chat([*HELLO, choice.message.model_dump()], **fields).choices


def test_the_clients_stream_helper_collects_calls(smol_server):
    fields = {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False}
    chats = smol_server.client.chat.completions
    with chats.stream(model="Smol LM 2", messages=HELLO, temperature=0, **fields) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert json.loads(call.function.arguments)["city"] in ("Köln", "Oslo")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [CLOCK]}, "tool_choice"),  # auto, which this server has not enabled
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [CLOCK], "tool_choice": WEATHER}, "tool_choice"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        (
            {
                "tools": [{"function": {"name": "f", "parameters": {"properties": 3}}}],
                "tool_choice": "required",
            },
            "tools",
        ),
    ],
)
def test_bad_tool_requests_name_the_field(tiny_server, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        tiny_server.chat(**fields)
    assert refusal.value.param == param


@pytest.fixture(scope="module")
def tagged_server(tmp_path_factory):
    """Its tokenizer has special tokens for the tags, as Mistral's and Qwen's do."""
    tags = {"<gh_stars>": "[TOOL_CALLS]", "<filename>": "<think>", "<reponame>": "</think>"}
    folder = retagged(tmp_path_factory.mktemp("tagged"), tags)
    template = "{{ (messages[-1].tool_calls or [{}])[0].get('function', {}).get('arguments') }}"
    template += "{{ tools | map(attribute='function.name') | join if tools }}{{ ending }}"
    flags = ["--tokenizer", folder, "--chat-template", template, "--reasoning-parser", "qwen3"]
    flags += ["--default-chat-template-kwargs", '{"ending": "."}']
    with Server(
        *TINY, *flags, "--enable-auto-tool-choice", "--tool-call-parser", "mistral"
    ) as server:
        yield server


def token(server, text):
    (only,) = server.ask("/tokenize", {"prompt": text})[1]["tokens"]
    return only


def test_a_marker_that_is_a_special_token_reaches_the_parser(tagged_server):
    rest = json.dumps('[{"name": "clock", "arguments": {}}]')
    grammar = f"start: <[{token(tagged_server, '[TOOL_CALLS]')}]> {rest}"
    fields = {"tools": [CLOCK], "structured_outputs": {"grammar": grammar}}
    fields["logit_bias"] = {token(tagged_server, "<think>"): -100}
    assert chat_both_ways(tagged_server, **fields) == ("", "", [["clock", "{}"]], "tool_calls")
    (call,) = tagged_server.chat(**fields).choices[0].message.tool_calls
    assert re.fullmatch("[A-Za-z0-9]{9}", call.id)


def test_a_model_may_think_before_its_structured_answer(tagged_server):
    bias = {token(tagged_server, "Hm"[0]): 100, token(tagged_server, "</think>"): 95}
    fields = {"structured_outputs": {"choice": ["yes"]}, "logit_bias": bias, "max_tokens": 40}
    fields |= {"frequency_penalty": 2, "chat_template_kwargs": {"ending": "<think>\n"}}
    content, thought, _, _ = chat_both_ways(tagged_server, **fields)
    assert (content, set(thought)) == ("yes", {"H"})


@pytest.mark.parametrize("choice", ["required", CLOCK])
def test_a_forced_call_is_not_lost_to_an_end_token_within_the_thought(tagged_server, choice):
    bias = {token(tagged_server, "<|im_end|>"): 100, token(tagged_server, "</think>"): 50}
    fields = {"tools": [CLOCK], "tool_choice": choice, "parallel_tool_calls": False}
    fields |= {"logit_bias": bias, "max_tokens": 200, "chat_template_kwargs": {"ending": "<think>"}}
    [(name, arguments)] = chat_both_ways(tagged_server, **fields)[2]
    assert (name, json.loads(arguments)) == ("clock", {})


def test_templates_get_tools_and_earlier_arguments_as_objects(tagged_server):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a":1}'}}
    body = {"messages": [{"role": "assistant", "tool_calls": [call]}], "tools": [CLOCK]}
    tokens = tagged_server.ask("/tokenize", body)[1]["tokens"]
    assert tagged_server.ask("/detokenize", {"tokens": tokens})[1]["prompt"] == "{'a': 1}clock."
