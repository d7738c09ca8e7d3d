"""One conversation in the words of each dialect, through its makers' own client.

A turn is ("user", text), ("assistant", thought, text, calls) or ("tool", id, text), and a call is
(id, name, arguments). Every stream is checked against the client's types and its events' order.
"""

import json
import re
from typing import NamedTuple

from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from server.harness import join_chat, plain_chat

_RESPONSES_ORDER = re.compile(
    r"created in_progress (output_item.added ("
    r"content_part.added (?:(output_text|reasoning_text).delta )+\3.done content_part.done |"
    r"(function_call_arguments.delta )*function_call_arguments.done "
    r")output_item.done )*(completed|incomplete) "
)
_MESSAGES_ORDER = re.compile(
    r"message_start (content_block_start (content_block_delta )+content_block_stop )*"
    r"message_delta message_stop "
)
_RESPONSES_EVENT, _MESSAGES_EVENT = map(TypeAdapter, (ResponseStreamEvent, RawMessageStreamEvent))


class Said(NamedTuple):
    thought: str
    text: str
    calls: list  # names and arguments
    cut: bool
    tokens: tuple  # of the prompt and the answer


def chat(
    server, turns, stream, system=None, tools=(), choice="auto", schema=None, most=200, **more
):
    messages = [{"role": "system", "content": system}] if system else []
    for role, *rest in turns:
        if role == "assistant":
            calls = [
                {
                    "id": id,
                    "type": "function",
                    "function": {"name": name, "arguments": json.dumps(given)},
                }
                for id, name, given in rest[2]
            ]
            fields = {"reasoning": rest[0], "content": rest[1], "tool_calls": calls}
        else:
            fields = {"content": rest[-1]} | ({"tool_call_id": rest[0]} if role == "tool" else {})
        messages.append({"role": role} | fields)
    more |= {"tools": [{"type": "function", "function": each} for each in tools]}
    named = {"type": "function", "function": {"name": choice}}
    more |= {"tool_choice": choice if choice in ("auto", "none", "required") else named}
    if schema:
        more["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    if stream:
        more["stream_options"] = {"include_usage": True}
    answer = server.chat(messages, stream, max_tokens=most, **more)
    answer = list(answer) if stream else answer
    text, thought, calls, reason = join_chat(answer) if stream else plain_chat(answer)
    usage = (answer[-1] if stream else answer).usage
    calls = [(name, json.loads(arguments)) for name, arguments in calls]
    tokens = usage.prompt_tokens, usage.completion_tokens
    return Said(thought, text, calls, reason == "length", tokens)


def responses(
    server, turns, stream, system=None, tools=(), choice="auto", schema=None, most=200, **more
):
    items = []
    for role, *rest in turns:
        if role == "assistant":
            thought, text = [{"type": "reasoning_text", "text": rest[0]}], rest[1]
            items += [{"type": "reasoning", "id": "r", "summary": [], "content": thought}]
            items += [{"role": role, "content": [{"type": "output_text", "text": text}]}]
            items += [
                {
                    "type": "function_call",
                    "call_id": id,
                    "name": name,
                    "arguments": json.dumps(given),
                }
                for id, name, given in rest[2]
            ]
        elif role == "tool":
            items += [{"type": "function_call_output", "call_id": rest[0], "output": rest[1]}]
        else:
            items += [{"role": role, "content": [{"type": "input_text", "text": rest[0]}]}]
    named = {"type": "function", "name": choice}
    response = respond(
        server,
        stream,
        input=items,
        instructions=system,
        tools=[{"type": "function"} | each for each in tools],
        tool_choice=choice if choice in ("auto", "none", "required") else named,
        text={"format": {"type": "json_schema", "name": "a", "schema": schema}} if schema else {},
        max_output_tokens=most,
        extra_body={"temperature": 0} | more,
    )
    thought = "".join(each.content[0].text for each in response.output if each.type == "reasoning")
    calls = [
        (c.name, json.loads(c.arguments)) for c in response.output if c.type == "function_call"
    ]
    tokens = response.usage.input_tokens, response.usage.output_tokens
    return Said(thought, response.output_text, calls, response.status == "incomplete", tokens)


def respond(server, stream=False, **fields):
    if not stream:
        return Response.model_validate(server.client.responses.create(**fields).to_dict())
    raw = server.client.responses.create(stream=True, **fields)
    events = [_RESPONSES_EVENT.validate_python(each.to_dict()) for each in raw]
    assert [each.sequence_number for each in events] == list(range(len(events)))
    names = "".join(each.type.removeprefix("response.") + " " for each in events)
    assert _RESPONSES_ORDER.fullmatch(names), names
    response = events[-1].response
    assert [e.item for e in events if e.type.endswith("item.done")] == response.output
    for index, item in enumerate(response.output):
        deltas = [e for e in events if e.type.endswith("delta") and e.output_index == index]
        whole = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(each.delta for each in deltas if each.item_id == item.id) == whole
    return response


def messages(
    server, turns, stream, system=None, tools=(), choice="auto", schema=None, most=200, **more
):
    given = []
    for role, *rest in turns:
        blocks = [{"type": "text", "text": rest[0]}]
        if role == "assistant":
            blocks = [{"type": "thinking", "thinking": rest[0], "signature": "s"}]
            blocks += [{"type": "text", "text": rest[1], "cache_control": {"type": "ephemeral"}}]
            blocks += [{"type": "tool_use", "id": i, "name": n, "input": a} for i, n, a in rest[2]]
        elif role == "tool":
            role = "user"
            blocks = [{"type": "tool_result", "tool_use_id": rest[0], "content": rest[1]}]
        if role == "user" and given and given[-1]["content"][-1]["type"] == "tool_result":
            given[-1]["content"] += blocks
        else:
            given.append({"role": role, "content": blocks})
    kinds = {"auto": {"type": "auto"}, "none": {"type": "none"}, "required": {"type": "any"}}
    message = converse(
        server,
        stream,
        messages=given,
        system=system or "",
        tools=[{"input_schema" if k == "parameters" else k: t[k] for k in t} for t in tools],
        tool_choice=kinds.get(choice, {"type": "tool", "name": choice}),
        output_config={"format": {"type": "json_schema", "schema": schema}} if schema else {},
        max_tokens=most,
        extra_body={"temperature": 0} | more,
    )
    usage, blocks = message.usage, message.content
    return Said(
        "".join(each.thinking for each in blocks if each.type == "thinking"),
        "".join(each.text for each in blocks if each.type == "text"),
        [(each.name, each.input) for each in blocks if each.type == "tool_use"],
        message.stop_reason == "max_tokens",
        (usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens),
    )


def converse(server, stream=False, **fields):
    fields = {"model": "", "max_tokens": 200} | fields
    if not stream:
        return Message.model_validate(server.anthropic.messages.create(**fields).to_dict())
    with server.anthropic.messages.stream(**fields) as events:
        names = ""
        for each in events:  # the client adds events of its own, and the snapshots so far
            if each.type.startswith(("message_", "content_block_")):
                names += _MESSAGES_EVENT.validate_python(each.to_dict()).type + " "
        assert _MESSAGES_ORDER.fullmatch(names), names
        return events.get_final_message()


def everywhere(server, turns, **fields):
    """The answer, which must be the same in every dialect, streamed or whole."""
    first, *others = (
        dialect(server, turns, stream, **fields)
        for dialect in (chat, responses, messages)
        for stream in (False, True)
    )
    assert others == [first] * 5
    return first


def saying(server, text):
    """Fields that make any model write this text, with its tags as tokens."""
    parts = filter(None, re.split("(</?think>|<tool_call>)", text))
    ids = {tag: token(server, tag) for tag in ("<think>", "</think>", "<tool_call>")}
    spelt = (f"<[{ids[part]}]>" if part in ids else json.dumps(part) for part in parts)
    fields = {"structured_outputs": {"grammar": "start: " + " ".join(spelt)}}
    return fields | {"logit_bias": {ids["<think>"]: -100}}


def token(server, text):
    (only,) = server.ask("/tokenize", {"prompt": text})[1]["tokens"]
    return only
