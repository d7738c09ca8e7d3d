"""Puts earlier calls and thoughts where a family's template looks for them.

These templates would drop them without a complaint, so `repairs.py` never comes into play.
"""

import itertools
import json
import re
from collections.abc import Callable
from typing import Any

from octavo.frontend.formats import FORMATS, THOUGHTS, recognize
from octavo.frontend.messages import SYSTEM_ROLES, Message, append_calls, functions
from octavo.frontend.repairs import one_call_a_turn
from octavo.spec.errors import RequestError

_KIMI_ID = re.compile(r"functions\..+:\d+")
_MOST_TURNS = 2048  # for a template whose time is quadratic in them

Change = Callable[[list[Message]], list[Message]]


def changes_for(template: str) -> list[Change]:
    calls, thoughts = recognize(FORMATS, template), recognize(THOUGHTS, template)
    needed = {
        _few_turns_if_calls: calls == "openai",
        _harmony_instructions: calls == "openai",
        _harmony_turns: calls == "openai",
        _few_turns: calls == "gemma4",
        _gemma_asides: calls == "gemma4",
        _granite_calls: calls == "granite" and "tool_calls" not in template,
        _granite_results: calls == "granite" and "assistant_tool_call" in template,
        _mistral_thoughts: thoughts == "mistral" and "reasoning_content" not in template,
        _kimi_ids: calls == "kimi_k2",
    }
    return [change for change in needed if needed[change]]


def _thought(message: Message) -> str:
    thought = message["role"] == "assistant" and message.get("reasoning_content")
    return thought if isinstance(thought, str) else ""


def _few_turns(messages: list[Message]) -> list[Message]:
    """Gemma 4's template goes through the other messages for each one."""
    turns = sum(len(each.get("tool_calls", ())) or 1 for each in messages)
    if turns > _MOST_TURNS:
        raise RequestError(
            f"the conversation has {turns} messages and calls, but this model's chat template "
            f"takes at most {_MOST_TURNS}. Leave out the oldest.",
            "messages",
        )
    return messages


def _few_turns_if_calls(messages: list[Message]) -> list[Message]:
    """gpt-oss's template goes through the later messages for each call."""
    return _few_turns(messages) if any("tool_calls" in each for each in messages) else messages


def _harmony_instructions(messages: list[Message]) -> list[Message]:
    """The template shows instructions only if they are the first message."""
    instructions = [each for each in messages if each["role"] in SYSTEM_ROLES]
    if not instructions:
        return messages
    content = "\n\n".join(each["content"] for each in instructions if each["content"])
    others = (each for each in messages if each["role"] not in SYSTEM_ROLES)
    return [instructions[0] | {"content": content}, *others]


def _harmony_turns(messages: list[Message]) -> list[Message]:
    """The template shows a turn's first call alone, and before it either thinking or content."""

    def changed(message: Message) -> Message:
        if not (thought := _thought(message)):
            return message
        if "tool_calls" in message and message["content"]:
            return message | {"thinking": f"{thought}\n{message['content']}", "content": ""}
        return message | {"thinking": thought}

    return one_call_a_turn(list(map(changed, messages)))


def _gemma_asides(messages: list[Message]) -> list[Message]:
    """Text beside calls would follow their results and end the turn, so it joins the thought."""
    changed, answered, goes_on = [], False, True
    for message in reversed(messages):
        if answered and goes_on and "tool_calls" in message and message["content"]:
            thought = "\n".join(filter(None, (_thought(message), message["content"])))
            message = message | {"content": "", "reasoning": thought, "reasoning_content": thought}
        changed.append(message)
        answered = message["role"] == "tool"
        goes_on = goes_on if answered else message["role"] == "assistant"
    return changed[::-1]


def _granite_calls(messages: list[Message]) -> list[Message]:
    """Granite 3's templates show only a message's content."""

    def changed(message: Message) -> Message:
        calls = [{key: f.get(key) for key in ("name", "arguments")} for f in functions([message])]
        if not calls:
            return message
        opened = message["content"] + FORMATS["granite"].opener
        written = json.dumps(calls, ensure_ascii=False, default=str)
        return message | {"content": append_calls(opened, written)}

    return list(map(changed, messages))


def _granite_results(messages: list[Message]) -> list[Message]:
    """Granite 3.0's template skips the role `tool`."""
    return [m | {"role": "tool_response"} if m["role"] == "tool" else m for m in messages]


def _mistral_thoughts(messages: list[Message]) -> list[Message]:
    return [
        each | {"content": f"[THINK]{thought}[/THINK]{each['content']}"}
        if (thought := _thought(each))
        else each
        for each in messages
    ]


def _kimi_ids(messages: list[Message]) -> list[Message]:
    """Kimi knows an earlier call's function only by its id, and copies that form."""
    numbers, ids = itertools.count(), dict[str, str]()

    def numbered(call: dict[str, Any]) -> dict[str, Any]:
        old, number = str(call.get("id")), next(numbers)
        if _KIMI_ID.fullmatch(old) or not isinstance(call.get("function"), dict):
            return call
        ids[old] = f"functions.{str(call['function'].get('name'))[:256]}:{number}"
        return call | {"id": ids[old]}

    def changed(message: Message) -> Message:
        if "tool_calls" in message:
            return message | {"tool_calls": list(map(numbered, message["tool_calls"]))}
        new = ids.get(str(message.get("tool_call_id"))) if message["role"] == "tool" else None
        return message | {"tool_call_id": new} if new else message

    return list(map(changed, messages))
