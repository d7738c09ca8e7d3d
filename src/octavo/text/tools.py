"""Finds tool calls in text that arrives in pieces. Where the pieces are cut changes nothing."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from octavo.text.stops import possible_start


class ToolFormat(NamedTuple):
    opener: str
    closer: str = ""
    bare: bool = False  # a reply may also start with a call and no opener
    name_first: bool = False  # a call may also be written name{…} or name[ARGS]{…}

    @property
    def markers(self) -> tuple[str, ...]:
        """Text that must reach the parser even if it is a special token."""
        return tuple(filter(None, (self.opener, self.closer)))


FORMATS = {
    "hermes": ToolFormat("<tool_call>", "</tool_call>"),
    "llama3_json": ToolFormat("<|python_tag|>", bare=True),
    "mistral": ToolFormat("[TOOL_CALLS]", name_first=True),
}
JSON_LIST = FORMATS["llama3_json"]  # also reads the calls that a grammar forces

_LEAD = re.compile(r"\s*(?:\[\s*)?")
_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_NAME_FIRST = re.compile(r"([\w.-]+)(?:\[ARGS\])?\s*(?=\{)")
_NAME_SO_FAR = re.compile(r"[\w.-]+(?:\[[A-Z]{0,4}\]?)?\s*")
_KEYS = {"name", "arguments", "parameters", "type", "id"}


@dataclass
class CallPart:
    index: int
    name: str | None  # in a call's first part only
    arguments: str = ""


class _Brackets:
    """Finds where a JSON object ends, without parsing it."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._quoted = self._escaped = False

    def end(self, text: str, start: int = 0) -> int | None:
        for at in range(start, len(text)):
            character = text[at]
            if self._escaped:
                self._escaped = False
            elif self._quoted:
                self._escaped, self._quoted = character == "\\", character != '"'
            elif character == "<":  # the closing tag, after a brace was forgotten
                return at
            else:
                self._quoted = character == '"'
                self._depth += (character == "{") - (character == "}")
                if not self._depth:
                    return at + 1
        return None


class ToolParser:
    """Arguments are passed on as they come. Text that turns out to be no call is content."""

    def __init__(self, format: ToolFormat, names: Collection[str]) -> None:
        self.calls = 0
        self._format = format
        self._names = names
        self._between = re.compile(rf"(?:[\s,;\]]|{re.escape(format.closer or ',')})*")
        self._text = self._content = ""
        self._parts: list[CallPart] = []
        # A state takes what it can of `_text`, and says whether the next state should go on.
        self._state: Callable[[], bool] = self._outside
        if format.bare:
            self._expect_call(0)

    def push(self, piece: str, final: bool = False) -> tuple[str, list[CallPart]]:
        """The content and the parts of calls that are now certain, one part for each call."""
        self._text += piece
        while self._state():
            pass
        if final and self._state in (self._outside, self._head):
            self._give(len(self._text))
        result, self._content, self._parts = (self._content, self._parts), "", []
        return result

    def _outside(self) -> bool:
        text, opener = self._text, self._format.opener
        found = text.find(opener)
        cut = len(text[: found if found >= 0 else possible_start(text, opener)].rstrip())
        self._give(cut)
        return found >= 0 and self._expect_call(found - cut + len(opener))

    def _expect_call(self, start: int) -> bool:
        self._state, self._start, self._scanned = self._head, start, start
        self._brackets = _Brackets()
        return True

    def _head(self) -> bool:
        text, lead = self._text, _LEAD.match(self._text, self._start)
        at = lead.end() if lead else self._start
        if at == len(text):
            return False
        if text[at] == "{":
            if (head := _HEAD.match(text, at)) and self._may_call(head[1]):
                return self._begin(head, wrapped=True)
            end = self._brackets.end(text, max(at, self._scanned))
            self._scanned = len(text)
            if end is None:
                return False
            if self._whole_call(text[at:end]):
                self._text, self._state = text[end:], self._after
                return True
        elif self._format.name_first and self._start:
            if head := _NAME_FIRST.match(text, at):
                return self._begin(head, wrapped=False)
            if _NAME_SO_FAR.fullmatch(text, at):
                return False
        self._give(self._start)
        self._state = self._outside
        return True

    def _may_call(self, name: str) -> bool:
        """Without an opener, only a known name tells a call from an answer in JSON."""
        return bool(self._start) or name in self._names

    def _begin(self, head: re.Match[str], wrapped: bool) -> bool:
        self._add_call(head[1])
        self._text, self._state = self._text[head.end() :], self._arguments
        self._brackets, self._wrapped = _Brackets(), wrapped
        return True

    def _whole_call(self, text: str) -> bool:
        """Takes a call that has no arguments, or has them first or as a string."""
        try:
            call = json.loads(text)
            name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
        except (ValueError, RecursionError):
            return False
        if not isinstance(name, str) or not call.keys() <= _KEYS or not self._may_call(name):
            return False
        self._add_call(name, arguments)
        return True

    def _arguments(self) -> bool:
        end = self._brackets.end(self._text)
        if part := self._text[:end]:
            if not self._parts:
                self._parts.append(CallPart(self.calls - 1, None))
            self._parts[-1].arguments += part
            self._text = self._text[len(part) :]
        if end is not None:
            self._state = self._rest if self._wrapped else self._after
            self._brackets = _Brackets(depth=1)
        return end is not None

    def _rest(self) -> bool:
        """Skips what a call's object holds after its arguments."""
        end = self._brackets.end(self._text)
        self._text = "" if end is None else self._text[end:]
        if end is not None:
            self._state = self._after
        return end is not None

    def _after(self) -> bool:
        skipped = self._between.match(self._text)
        self._text = self._text[skipped.end() if skipped else 0 :]
        if self._format.closer.startswith(self._text):
            return False
        if self._text[0] == "{":
            return self._expect_call(0)
        self._state = self._outside
        return True

    def _add_call(self, name: str, arguments: str = "") -> None:
        self._parts.append(CallPart(self.calls, name, arguments))
        self.calls += 1

    def _give(self, count: int) -> None:
        self._content += self._text[:count]
        self._text = self._text[count:]
