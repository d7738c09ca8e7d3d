"""Finds tool calls in text that arrives in pieces. Where the pieces are cut changes nothing."""

import itertools
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from octavo.frontend import literals
from octavo.frontend.arguments import WORD, Arguments
from octavo.frontend.formats import ARGS, CALL_END, CALL_ID, FUNCTION, Layout, ToolFormat
from octavo.frontend.reader import Reader, Wait

_FIELD = re.compile(r"[^\[{\n]*")
_NAME = re.compile(r"[^<>{\n]*")
_KIMI_ID = re.compile(r"(?:functions\.)?(.+):\d+")
_SEPARATORS = re.compile(r"[\s,;]*")


@dataclass
class CallPart:
    index: int
    name: str | None  # in a call's first part only
    arguments: str = ""
    after: int = field(default=0, compare=False)  # so many characters of the content with it


class ToolParser:
    """Arguments are passed on as they come. Text that turns out to be no call is content."""

    def __init__(self, format: ToolFormat, tools: Collection[str]) -> None:
        """`tools` are names, or a mapping from them to the schemas of their arguments."""
        self.calls = 0
        self._format, self._tools = format, tools
        self._reader = Reader()
        self._content: list[str] = []
        self._parts: list[tuple[CallPart, list[str]]] = []
        self._arguments = Arguments(self._reader, format.opener, self._extend)
        self._steps = self._reply()

    def push(self, piece: str, final: bool = False) -> tuple[str, list[CallPart]]:
        """The content and the parts of calls that are now certain, one part for each call."""
        *ended, piece = piece.split(CALL_END)
        for text in ended:  # a Harmony call ends with its message, even within a string
            self._reader.feed(text, final=True)
            next(self._steps, None)
            self._steps = self._reply()
        self._reader.feed(piece, final)
        next(self._steps, None)
        self._arguments.flush()
        content = "".join(self._content)
        ends = [0, *itertools.accumulate(map(len, self._content))]
        parts = [
            CallPart(p.index, p.name, "".join(texts), ends[p.after]) for p, texts in self._parts
        ]
        self._content.clear()
        self._parts.clear()
        return content, parts

    def _reply(self) -> Wait[None]:
        if self._format.bare:
            yield from self._calls(opened=False)
        while (yield from self._reader.until(self._format.openers, self._content.append)):
            yield from self._calls(opened=True)
        self._content.append(self._reader.release())

    def _calls(self, opened: bool) -> Wait[None]:
        """Without an opener, only a known name tells a call from an answer in JSON."""
        reader, format = self._reader, self._format
        yield from reader.run()
        listed = not (yield from reader.sees(format.opener)) and (yield from reader.skip("["))
        yield from reader.run()
        named = opened or listed  # a call may begin with its name
        while (yield from self._call(opened, named)):
            reader.release()
            yield from reader.run(_SEPARATORS)
            while (yield from self._closer()):
                opened = listed = False
                yield from reader.run(_SEPARATORS)
            reader.release()
            named = listed and format.python
        if (text := reader.release()).strip():
            self._content.append(text)
        else:  # whitespace before an opener is no content
            reader.hold(text)

    def _closer(self) -> Wait[bool]:
        reader = self._reader
        return (yield from reader.skip("]")) or (yield from reader.skip(self._format.closer))

    def _call(self, opened: bool, named: bool) -> Wait[bool]:
        reader, format = self._reader, self._format
        if (yield from reader.sees("{")):
            return (yield from self._json_call(opened))
        for layout in (FUNCTION, format.layout):
            first = layout.call.partition(" ")[0]
            if named if first == "NAME" else (yield from reader.sees(first)):
                return (yield from self._laid_out_call(layout, opened))
        if named and format.python:
            return (yield from self._python_call(opened))
        return named and format.name_first and (yield from self._name_first_call())

    def _json_call(self, opened: bool) -> Wait[bool]:
        """`{"name": …, "arguments": {…}}`, with its keys in any order."""
        reader = self._reader
        before = reader.release()
        yield from reader.next()
        depth = yield from self._arguments.brackets("{}", 1, deepest=2)
        text = reader.release()
        if depth == 2:
            name = literals.name_before_arguments(text)
            space = yield from reader.run()
            if name and self._may_call(name, opened) and not (yield from reader.sees("'")):
                reader.release()
                yield from self._stream(name, "{" + space)
                yield from self._arguments.brackets("{}", 1)  # such as an id
                return True
            depth = yield from self._arguments.brackets("{}", 2)
            text += reader.release()
        reader.hold(before + text)
        call = None if depth else literals.call_in(text)
        return call is not None and self._may_call(call[0], opened) and self._begin(*call)

    def _name_first_call(self) -> Wait[bool]:
        """`name[CALL_ID]id[ARGS]{…}`, of which the middle may be missing."""
        reader = self._reader
        name = (yield from reader.run(_FIELD)).strip()
        if (yield from reader.skip(CALL_ID)):
            yield from reader.run(_FIELD)
        marked = yield from reader.skip(ARGS)
        yield from reader.run()
        if not name or not (marked or name in self._tools or WORD.fullmatch(name)):
            return False
        if (yield from reader.skip("{")):
            reader.release()
            return (yield from self._stream(name, "{"))
        if marked and (yield from reader.sees('"')):
            reader.release()
            yield from reader.string()
            text = reader.release()
            return self._begin(name, literals.arguments_in(text) or text)
        return marked and self._begin(name, "{}")

    def _python_call(self, opened: bool) -> Wait[bool]:
        """`name(key=value)`, or `name.call(key="value")` for Llama's built-in tools."""
        reader = self._reader
        name = yield from reader.run(WORD)
        if opened and name.endswith(".call") and name not in self._tools:
            name = name.removesuffix(".call")
        elif name not in self._tools:
            return False
        before = reader.release()
        begun = yield from reader.skip("(")
        closed = begun and not (yield from self._arguments.brackets("()", 1))
        text = reader.release()
        reader.hold(before + text)
        arguments = literals.arguments_in(text) if name and closed else None
        return arguments is not None and self._begin(name, arguments)

    def _laid_out_call(self, layout: Layout, opened: bool) -> Wait[bool]:
        """It counts as a call from where its arguments begin."""
        reader = self._reader
        head, neck, tail = re.split("NAME|ARGUMENTS", layout.call)
        if not (yield from reader.words(head)):
            return False
        name = self._name((yield from reader.run(_NAME)))
        # With no tag of its own before it, only a word tells a name from talk about the opener.
        if not (name in self._tools or (opened and name and (head or WORD.fullmatch(name)))):
            return False
        if not (yield from reader.words(neck)):
            return False
        yield from reader.run()
        end = (tail.split() or [self._format.closer])[0]
        start = yield from reader.sees_one(("{", end, *layout.pair.split()[:1]))
        if not start:
            return False
        yield from reader.skip("{")
        reader.release()
        self._begin(name, "{}" if start == end else "{")
        if start == "{" and layout.quote:
            yield from self._arguments.quoted(layout.quote, self._schema(name))
        elif start == "{":
            yield from self._arguments.json()
        elif start != end:
            yield from self._arguments.pairs(layout, self._schema(name), (end, self._format.closer))
        yield from reader.words(tail)
        return True

    def _name(self, written: str) -> str:
        """MiniMax quotes it, and Kimi writes an id in its place."""
        name = written.strip().strip("\"'")
        numbered = name not in self._tools and _KIMI_ID.fullmatch(name)
        return numbered[1] if numbered else name

    def _schema(self, name: str) -> Any:
        return self._tools.get(name) if isinstance(self._tools, Mapping) else None

    def _stream(self, name: str, start: str) -> Wait[bool]:
        """Passes on arguments whose opening brace has been read."""
        self._begin(name, start)
        yield from self._arguments.json()
        return True

    def _may_call(self, name: str, opened: bool) -> bool:
        return opened or name in self._tools

    def _begin(self, name: str, arguments: str) -> bool:
        self._parts.append((CallPart(self.calls, name, after=len(self._content)), [arguments]))
        self.calls += 1
        return True

    def _extend(self, arguments: str) -> None:
        if self._parts:
            self._parts[-1][1].append(arguments)
        elif arguments:
            self._parts.append((CallPart(self.calls - 1, None), [arguments]))
