"""Finds tool calls in text that arrives in pieces. Where the pieces are cut changes nothing."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from octavo.frontend import literals
from octavo.frontend.reader import Reader, Wait


class ToolFormat(NamedTuple):
    opener: str
    closer: str = ""
    bare: bool = False  # a reply may also start with a call and no opener
    name_first: bool = False  # a call may also be written name[CALL_ID]id[ARGS]{…}
    python: bool = False  # or name(key=value)

    @property
    def markers(self) -> tuple[str, ...]:
        """Text that must reach the parser even if it is a special token."""
        inner = (_ID, _ARGS) if self.name_first else ()
        return tuple(filter(None, (self.opener, self.closer, *inner)))

    def may_begin_with(self, character: str) -> bool:
        """Tells a call from a mention of its opener."""
        named = self.name_first or self.python
        return character in ("{", "[", "<") or (named and character.isalpha())


FORMATS = {
    "hermes": ToolFormat("<tool_call>", "</tool_call>"),
    "llama3_json": ToolFormat("<|python_tag|>", bare=True, python=True),
    "mistral": ToolFormat("[TOOL_CALLS]", name_first=True),
}
JSON_LIST = FORMATS["llama3_json"]  # also reads the calls that a grammar forces

_ID, _ARGS, _FUNCTION = "[CALL_ID]", "[ARGS]", "<function="
_WORD = re.compile(r"[\w.-]*")
_FIELD = re.compile(r"[^\[{\n]*")
_ATTRIBUTE = re.compile(r"[^<>\n]*")
_SEPARATORS = re.compile(r"[\s,;]*")
_UNSTRUCTURED = re.compile(r"""(?:[^{}()"'<\[TFN]+|"[^"\\]*")*+""")  # with the simplest strings


@dataclass
class CallPart:
    index: int
    name: str | None  # in a call's first part only
    arguments: str = ""


class ToolParser:
    """Arguments are passed on as they come. Text that turns out to be no call is content."""

    def __init__(self, format: ToolFormat, tools: Collection[str]) -> None:
        """`tools` are names, or a mapping from them to the schemas of their arguments."""
        self.calls = 0
        self._format, self._tools = format, tools
        self._reader = Reader()
        self._content: list[str] = []
        self._parts: list[tuple[int, str | None, list[str]]] = []
        self._streaming = False  # all that is read is arguments
        self._steps = self._reply()

    def push(self, piece: str, final: bool = False) -> tuple[str, list[CallPart]]:
        """The content and the parts of calls that are now certain, one part for each call."""
        self._reader.feed(piece, final)
        next(self._steps, None)
        if self._streaming:
            self._extend(self._reader.release())
        content = "".join(self._content)
        parts = [CallPart(index, name, "".join(texts)) for index, name, texts in self._parts]
        self._content.clear()
        self._parts.clear()
        return content, parts

    def _reply(self) -> Wait[None]:
        if self._format.bare:
            yield from self._calls(opened=False)
        while (yield from self._reader.until((self._format.opener,), self._content.append)):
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
        if (yield from self._reader.sees("{")):
            return (yield from self._json_call(opened))
        if (yield from self._reader.skip(_FUNCTION)):
            return (yield from self._tagged_call(opened))
        if named and self._format.python:
            return (yield from self._python_call(opened))
        return named and self._format.name_first and (yield from self._name_first_call())

    def _json_call(self, opened: bool) -> Wait[bool]:
        """`{"name": …, "arguments": {…}}`, with its keys in any order."""
        reader = self._reader
        before = reader.release()
        yield from reader.next()
        depth = yield from self._brackets("{}", 1, deepest=2)
        text = reader.release()
        if depth == 2:
            name = literals.name_before_arguments(text)
            space = yield from reader.run()
            if name and self._may_call(name, opened) and not (yield from reader.sees("'")):
                reader.release()
                yield from self._stream(name, "{" + space)
                yield from self._brackets("{}", 1)  # such as an id
                return True
            depth = yield from self._brackets("{}", 2)
            text += reader.release()
        reader.hold(before + text)
        call = None if depth else literals.call_in(text)
        return call is not None and self._may_call(call[0], opened) and self._begin(*call)

    def _name_first_call(self) -> Wait[bool]:
        """`name[CALL_ID]id[ARGS]{…}`, of which the middle may be missing."""
        reader = self._reader
        name = (yield from reader.run(_FIELD)).strip()
        if (yield from reader.skip(_ID)):
            yield from reader.run(_FIELD)
        marked = yield from reader.skip(_ARGS)
        yield from reader.run()
        if not name or not (marked or name in self._tools or _WORD.fullmatch(name)):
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
        name = yield from reader.run(_WORD)
        if opened and name.endswith(".call") and name not in self._tools:
            name = name.removesuffix(".call")
        elif name not in self._tools:
            return False
        before = reader.release()
        closed = (yield from reader.skip("(")) and not (yield from self._brackets("()", 1))
        text = reader.release()
        reader.hold(before + text)
        arguments = literals.arguments_in(text) if name and closed else None
        return arguments is not None and self._begin(name, arguments)

    def _tagged_call(self, opened: bool) -> Wait[bool]:
        """`<function=name>`, then JSON or a tag for each parameter, then `</function>`."""
        reader = self._reader
        name = (yield from reader.run(_ATTRIBUTE)).strip()
        if not (name and self._may_call(name, opened) and (yield from reader.skip(">"))):
            return False
        yield from reader.run()
        if (yield from reader.skip("{")):
            reader.release()
            yield from self._stream(name, "{")
        else:
            yield from self._parameters(name)
        yield from reader.run()
        yield from reader.skip("</function>")
        return True

    def _parameters(self, name: str) -> Wait[None]:
        reader, comma = self._reader, ""
        schema = self._tools.get(name) if isinstance(self._tools, Mapping) else None
        self._begin(name, "{")
        while (yield from reader.skip("<parameter=")):
            key = yield from reader.run(_ATTRIBUTE)
            yield from reader.skip(">")
            reader.release()
            parts: list[str] = []
            closer = yield from reader.until(("</parameter>",), parts.append)
            text = "".join([*parts, reader.release().removesuffix(closer)]).removeprefix("\n")
            self._extend(f"{comma}{literals.as_json(key)}: ")
            if not closer:
                self._extend(literals.as_json(text)[:-1])
                return
            self._extend(literals.as_json(literals.parameter(schema, key, text.removesuffix("\n"))))
            comma = ", "
            yield from reader.run()
        if (yield from reader.sees("</function>")) or (yield from reader.sees(self._format.closer)):
            self._extend("}")

    def _stream(self, name: str, start: str) -> Wait[bool]:
        """Passes on arguments whose opening brace has been read."""
        self._streaming = self._begin(name, start)
        yield from self._brackets("{}", 1)
        self._extend(self._reader.release())
        self._streaming = False
        return True

    def _brackets(self, pair: str, depth: int, deepest: int = 0) -> Wait[int]:
        """Reads until the depth is 0 or `deepest`, and returns it. It is -1 if they stay open."""
        reader = self._reader
        while depth not in (0, deepest):
            yield from reader.run(_UNSTRUCTURED)
            sign = yield from reader.peek()
            # A tag may come after a brace was forgotten.
            if sign in ("", "<") or (sign == "[" and (yield from reader.sees(self._format.opener))):
                return -1
            if self._streaming and sign in "'TFN":
                yield from self._python_value(sign)
            else:
                yield from reader.string() if sign in "\"'" else reader.next()
            depth += (sign == pair[0]) - (sign == pair[1])
        return depth

    def _python_value(self, sign: str) -> Wait[None]:
        """Holds back a `'text'`, `True`, `False` or `None`, to pass it on as JSON."""
        reader = self._reader
        self._extend(reader.release())
        self._streaming = False
        yield from reader.string() if sign == "'" else reader.run(_WORD)
        text = reader.release()
        self._extend(literals.from_python(text) or text)
        self._streaming = True

    def _may_call(self, name: str, opened: bool) -> bool:
        return opened or name in self._tools

    def _begin(self, name: str, arguments: str) -> bool:
        self._parts.append((self.calls, name, [arguments]))
        self.calls += 1
        return True

    def _extend(self, arguments: str) -> None:
        if self._parts:
            self._parts[-1][2].append(arguments)
        elif arguments:
            self._parts.append((self.calls - 1, None, [arguments]))
