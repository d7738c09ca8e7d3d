"""Puts earlier calls and thoughts where a family's template looks for them.

These templates would drop them without a complaint, so `repairs.py` never comes into play.
"""

import itertools
import json
import re
from collections.abc import Callable
from typing import Any

from octavo.frontend.formats import FORMATS, THOUGHTS, recognize
from octavo.frontend.messages import Message, functions
from octavo.frontend.repairs import one_call_a_turn

_KIMI_ID = re.compile(r"functions\..+:\d+")

Change = Callable[[list[Message]], list[Message]]


def changes_for(template: str) -> list[Change]:
    calls, thoughts = recognize(FORMATS, template), recognize(THOUGHTS, template)
    needed = {
        _harmony_turns: calls == "openai",
        _granite_calls: calls == "granite" and "tool_calls" not in template,
        _granite_results: calls == "granite" and "assistant_tool_call" in template,
        _mistral_thoughts: thoughts == "mistral" and "reasoning_content" not in template,
        _kimi_ids: calls == "kimi_k2",
    }
    return [change for change in needed if needed[change]]


def _thought(message: Message) -> str:
    thought = message["role"] == "assistant" and message.get("reasoning_content")
    return thought if isinstance(thought, str) else ""


def _harmony_turns(messages: list[Message]) -> list[Message]:
    """The template shows a turn's first call alone, and before it either thinking or content."""

    def changed(message: Message) -> Message:
        if not (thought := _thought(message)):
            return message
        if "tool_calls" in message and message["content"]:
            return message | {"thinking": f"{thought}\n{message['content']}", "content": ""}
        return message | {"thinking": thought}

    return one_call_a_turn(list(map(changed, messages)))


def _granite_calls(messages: list[Message]) -> list[Message]:
    """Granite 3's templates show only a message's content."""

    def changed(message: Message) -> Message:
        calls = [{key: f.get(key) for key in ("name", "arguments")} for f in functions([message])]
        if not calls:
            return message
        written = FORMATS["granite"].opener + json.dumps(calls, ensure_ascii=False, default=str)
        return message | {"content": message["content"] + written}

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
