"""Messages as chat templates expect them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from octavo.spec.errors import RequestError, shown
from octavo.text.windows import Reserve


def plain_messages(messages: Any, template: str, reserve: Reserve) -> list[dict[str, Any]]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RequestError("messages must be a list of at least one message.", "messages")
    plain = [_plain_message(index, message) for index, message in enumerate(messages)]
    if "developer" not in template:
        plain = [m | {"role": "system"} if m["role"] == "developer" else m for m in plain]
    return plain


def _plain_message(index: int, message: Any) -> dict[str, Any]:
    """The message as templates expect it: content as one string, arguments as objects."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"messages[{index}] must have a role and a content.", "messages")
    content = message.get("content")
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
        if all(isinstance(part, str) for part in parts):
            content = "\n".join(map(str, parts))
    if not isinstance(content, str | None):
        raise RequestError(f"messages[{index}] may hold only text.", "messages")
    plain = {**message, "content": content or ""}
    if isinstance(calls := plain.pop("tool_calls", None), list) and calls:
        plain["tool_calls"] = [_plain_call(index, call) for call in calls]
    if "reasoning" in plain:
        plain.setdefault("reasoning_content", plain["reasoning"])
    return plain


def _plain_call(index: int, call: Any) -> Any:
    match call:
        case {"function": {"arguments": str(text)} as function}:
            try:
                return {**call, "function": {**function, "arguments": json.loads(text or "{}")}}
            except (ValueError, RecursionError):
                raise RequestError(
                    f"messages[{index}] has tool arguments that are not JSON: {shown(text)}.",
                    "messages",
                ) from None
    return call
