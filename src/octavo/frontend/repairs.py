"""Fits a conversation to a template that refuses it, so that any answer can be sent back."""

import hashlib
import json
from collections import defaultdict, deque
from collections.abc import Callable
from itertools import chain
from typing import Any

from octavo.frontend.messages import Message, append_calls, functions
from octavo.spec.errors import RequestError

_BLANK: Message = {"role": "assistant", "content": " "}


def render_repaired(
    messages: list[Message], render: Callable[[list[Message]], str]
) -> tuple[list[Message], str]:
    """The messages that the template took, and its text. A repair stays if it ends an error."""
    try:
        return messages, render(messages)
    except RequestError as error:
        complaint = str(error)
    unused = list(_REPAIRS)
    while True:
        for repair in unused:
            if (repaired := repair(messages)) == messages:
                continue
            try:
                return repaired, render(repaired)
            except RequestError as error:
                if str(error) != complaint:
                    messages, complaint = repaired, str(error)
                    unused.remove(repair)
                    break
        else:
            raise RequestError(complaint, "messages")


def completed(tools: Any) -> Any:
    """The templates of gpt-oss and Qwen3-Coder fail on a function that lacks an optional field."""
    blank = {"description": "", "parameters": {"type": "object", "properties": {}}}

    def whole(tool: Any) -> Any:
        match tool:
            case {"function": dict(given)}:
                missing = {key: blank[key] for key in blank if not given.get(key)}
                function = given | missing
                function["parameters"] = _defaults_as_text(function["parameters"])
                return {**tool, "function": function}
        return tool

    return list(map(whole, tools)) if isinstance(tools, list) else tools


def _defaults_as_text(parameters: Any) -> Any:
    """gpt-oss's template takes the default of a choice for a string."""

    def changed(schema: Any) -> Any:
        match schema:
            case {"default": default} if schema.get("enum") or schema.get("oneOf"):
                return {**schema, "default": _text(default)}
        return schema

    match parameters:
        case {"properties": dict(given)}:
            return {**parameters, "properties": {key: changed(given[key]) for key in given}}
    return parameters


def _no_empty_answers(messages: list[Message]) -> list[Message]:
    """An answer may have been all thought, or cut off at once."""
    return [
        each | _BLANK if _is_answer(each) and not each["content"] else each for each in messages
    ]


def _answers_after_calls(messages: list[Message]) -> list[Message]:
    """Mistral's templates count no call as an answer, and want one before the user goes on."""
    repaired = messages[:1]
    for message in messages[1:]:
        if message["role"] == "user" and (repaired[-1]["role"] == "tool" or _calls(repaired[-1])):
            repaired.append(_BLANK)
        repaired.append(message)
    return repaired


def _short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates want nine letters and digits, and other servers give more."""

    def shortened(fields: dict[str, Any], key: str) -> dict[str, Any]:
        old = str(fields.get(key))
        new = hashlib.sha256(ascii(old).encode()).hexdigest()[:9]
        return fields if len(old) == 9 else fields | {key: new}

    return [
        shortened(each, "tool_call_id")
        if each["role"] == "tool"
        else _with_calls(each, [shortened(call, "id") for call in _calls(each)])
        for each in messages
    ]


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """For Llama 3's templates. Each call is followed by its result."""
    repaired: list[Message] = []
    for message, results in _turns(messages):
        calls = _calls(message)
        turns = [_with_calls(message, calls[:1]), *map(_asking, calls[1:])]
        for turn, own in zip(turns, results, strict=True):
            repaired += [turn, *own]
    return repaired


def _no_content_beside_calls(messages: list[Message]) -> list[Message]:
    return [each | {"content": ""} if _calls(each) else each for each in messages]


def _named_results(messages: list[Message]) -> list[Message]:
    names: dict[str, Any] = {}
    repaired = []
    for message in messages:
        for call in _calls(message):
            if isinstance(call.get("function"), dict):
                names[str(call.get("id"))] = call["function"].get("name")
        name = message["role"] == "tool" and names.get(str(message.get("tool_call_id")))
        repaired.append({"name": name} | message if name else message)
    return repaired


def _arguments_as_objects(messages: list[Message]) -> list[Message]:
    return _with_arguments(messages, lambda value: value if isinstance(value, dict) else {})


def _arguments_as_text(messages: list[Message]) -> list[Message]:
    return _with_arguments(messages, _text)


def _no_tools(messages: list[Message]) -> list[Message]:
    """For a template that knows only users and assistants: calls and results become their text."""
    turns: list[tuple[Message, list[str]]] = []
    previous = ""
    for message in chain(*(chain([each], *results) for each, results in _turns(messages))):
        texts = [message["content"], *map(_text, functions([message]))]
        if previous == "tool" and message["role"] in ("tool", "user"):
            turns[-1][1].extend(texts)
        else:
            turn = {key: value for key, value in message.items() if key != "tool_calls"}
            turns.append((turn | {"role": "user"} if turn["role"] == "tool" else turn, texts))
        previous = message["role"]

    def joined(texts: list[str]) -> str:
        return append_calls(texts[0], "\n".join(filter(None, texts))[len(texts[0]) :])

    return [turn | {"content": joined(texts)} for turn, texts in turns]


def _turns(messages: list[Message]) -> list[tuple[Message, list[list[Message]]]]:
    """Each message, with the results that follow it for each of its calls."""
    turns: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message["role"] == "tool" and turns:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    return [(message, _by_call(_calls(message) or [{}], results)) for message, results in turns]


def _by_call(calls: list[dict[str, Any]], results: list[Message]) -> list[list[Message]]:
    """Results come in any order. Only those that no id places are taken in that of the calls."""
    groups: list[list[Message]] = [[] for _ in calls]
    by_id: defaultdict[str, deque[list[Message]]] = defaultdict(deque)
    for call, group in zip(calls, groups, strict=True):
        by_id[str(call.get("id"))].append(group)
    unplaced: list[Message] = []
    for result in results:
        places = by_id.get(str(result.get("tool_call_id"))) or deque([unplaced])
        (places.popleft() if len(places) > 1 else places[0]).append(result)
    unanswered = (group for group in groups if not group)
    for result in unplaced:
        next(unanswered, groups[-1]).append(result)
    return groups


def _with_arguments(messages: list[Message], change: Callable[[Any], Any]) -> list[Message]:
    copies = [_with_calls(each, list(map(dict, _calls(each)))) for each in messages]
    for call in (call for each in copies for call in _calls(each)):
        if isinstance(function := call.get("function"), dict):
            call["function"] = function | {"arguments": change(function.get("arguments"))}
    return copies


def _calls(message: Message) -> list[dict[str, Any]]:
    return message.get("tool_calls", [])


def _with_calls(message: Message, calls: list[dict[str, Any]]) -> Message:
    return message | {"tool_calls": calls} if calls else message


def _asking(call: dict[str, Any]) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and not _calls(message)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


# Those that lose least come first.
_REPAIRS = (
    _no_empty_answers,
    _answers_after_calls,
    _short_ids,
    _named_results,
    one_call_a_turn,
    _arguments_as_objects,
    _arguments_as_text,
    _no_content_beside_calls,
    _no_tools,
)
