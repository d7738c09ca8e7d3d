"""Messages as chat templates expect them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from octavo.frontend.windows import Reserve
from octavo.spec.errors import RequestError

Message = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")
LONGEST = 2**26  # characters of a conversation, with its JSON indented
_DEEPEST = 128
_BYTES_PER_JSON_CHARACTER = 32  # once it is parsed
_MEDIA = re.compile("(?:input_)?(image|audio|video)")


class ContentWithCalls(str):
    """An answer with its calls written after it. They make no control tokens, though it may."""

    calls_start: int


def append_calls(content: str, calls: str) -> str:
    joined = ContentWithCalls(content + calls)
    joined.calls_start = calls_start(content)
    return joined


def calls_start(content: str) -> int:
    return content.calls_start if isinstance(content, ContentWithCalls) else len(content)


def plain_messages(messages: Any, template: str, reserve: Reserve) -> list[Message]:
    """With content as one string, and arguments as objects."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RequestError("messages must be a list of at least one message.", "messages")
    plain = [_plain_message(index, message) for index, message in enumerate(messages)]
    if "developer" not in template:
        plain = [m | {"role": "system"} if m["role"] == "developer" else m for m in plain]
    if unparsed := [each for each in functions(plain) if isinstance(each.get("arguments"), str)]:
        reserve(_BYTES_PER_JSON_CHARACTER * sum(len(each["arguments"]) for each in unparsed))
    for function in unparsed:
        function["arguments"] = _arguments(function["arguments"])
    return plain


def functions(messages: list[Message]) -> list[dict[str, Any]]:
    """The names and arguments of all calls."""
    calls = (call for message in messages for call in message.get("tool_calls", ()))
    return [call["function"] for call in calls if isinstance(call.get("function"), dict)]


def written_size(value: Any, depth: int = 0) -> int:
    """About the most characters that a template makes of a value."""
    own = 8 * (depth + 1) if depth < _DEEPEST else LONGEST
    if isinstance(value, str):
        return own + len(value)
    if depth >= _DEEPEST or not isinstance(value, list | tuple | Mapping):
        return own
    for each in (*value, *value.values()) if isinstance(value, Mapping) else value:
        if (own := own + written_size(each, depth + 1)) > LONGEST:
            break
    return own


def _plain_message(index: int, message: Any) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"messages[{index}] must have a role and a content.", "messages")
    content = message.get("content")
    if isinstance(content, list):
        thoughts = {
            at: text for at, part in enumerate(content) if (text := _thought(part)) is not None
        }
        if thoughts and message["role"] == "assistant":
            message = {"reasoning": "\n".join(thoughts.values()), **message}
        else:
            thoughts = {}
        where = f"messages[{index}].content"
        parts = [_text(f"{where}[{at}]", p) for at, p in enumerate(content) if at not in thoughts]
        if all(isinstance(part, str) for part in parts):
            content = "\n".join(map(str, parts))
    if not isinstance(content, str | None):
        raise RequestError(f"messages[{index}] may hold only text.", "messages")
    plain = {**message, "content": content or ""}
    if isinstance(calls := plain.pop("tool_calls", None), list) and calls:
        if not all(isinstance(call, Mapping) for call in calls):
            raise RequestError(f"messages[{index}] has a call that is no object.", "messages")
        plain["tool_calls"] = list(map(_copy, calls))
    if "reasoning" in plain:
        plain.setdefault("reasoning_content", plain["reasoning"])
    elif "reasoning_content" in plain:
        plain["reasoning"] = plain["reasoning_content"]
    return plain


def _text(where: str, part: Any) -> Any:
    if not isinstance(part, Mapping):
        return part
    for name in (part.get("type"), *(key for key in part if part[key] is not None)):
        if media := isinstance(name, str) and _MEDIA.match(name):
            raise text_alone(f"the {media[1]} in {where}", "messages")
    return part.get("refusal" if part.get("type") == "refusal" else "text")


def _thought(part: Any) -> str | None:
    match part:
        case {"type": "thinking", "thinking": str(text)}:
            return text
    return None


def text_alone(what: str, param: str) -> RequestError:
    return RequestError(f"Octavo runs text alone. Leave out {what}.", param)


def _copy(call: Mapping[str, Any]) -> dict[str, Any]:
    function = call.get("function")
    return {**call, "function": dict(function)} if isinstance(function, Mapping) else dict(call)


def _arguments(text: str) -> Any:
    """What there is of arguments that were cut off. What a model miswrote stays text."""
    from pydantic_core import from_json  # slow to import

    try:
        value = from_json(text or "{}", allow_partial="trailing-strings")
    except (ValueError, TypeError):  # the second is for a lone surrogate
        return text
    return value if written_size(value, depth=8) < LONGEST else text
