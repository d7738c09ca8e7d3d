"""Reads the arguments of a call, however they are written, and passes them on as JSON."""

import re
from collections.abc import Callable, Set
from typing import Any

from octavo.frontend import literals
from octavo.frontend.formats import Layout
from octavo.frontend.reader import Reader, Wait

WORD = re.compile(r"[\w.-]*")
_UNSTRUCTURED = re.compile(r"""(?:[^{}()"'<\[TFN]+|"[^"\\]*")*+""")  # with the simplest strings
_KEY = re.compile(r"[^<>\n]*")
_BARE_KEY = re.compile(r"[^:{}<]*")
_BARE_VALUE = re.compile(r"[^,{}\[\]<]*")
_TEXT = frozenset({"string"})


class Arguments:
    def __init__(self, reader: Reader, opener: str, give: Callable[[str], object]) -> None:
        self._reader, self._opener, self._give = reader, opener, give
        self._streaming = False  # all that is read is JSON

    def flush(self) -> None:
        """Passes on the JSON that has been read so far."""
        if self._streaming:
            self._give(self._reader.release())

    def json(self) -> Wait[None]:
        """An object whose opening brace has been passed on."""
        self._streaming = True
        yield from self.brackets("{}", 1)
        self.flush()
        self._streaming = False

    def brackets(self, pair: str, depth: int, deepest: int = 0) -> Wait[int]:
        """Reads until the depth is 0 or `deepest`, and returns it. It is -1 if they stay open."""
        reader = self._reader
        while depth not in (0, deepest):
            yield from reader.run(_UNSTRUCTURED)
            sign = yield from reader.peek()
            # A tag may come after a brace was forgotten.
            if sign in ("", "<") or (sign == "[" and (yield from reader.sees(self._opener))):
                return -1
            if self._streaming and sign in "'TFN":
                yield from self._python_value(sign)
            else:
                yield from reader.string() if sign in "\"'" else reader.next()
            depth += (sign == pair[0]) - (sign == pair[1])
        return depth

    def pairs(self, layout: Layout, schema: Any, ends: tuple[str, str]) -> Wait[None]:
        """Keys and values in tags, up to one of `ends`. The opening brace has been passed on."""
        reader, comma, padding = self._reader, "", layout.padding
        before, between, closer = re.split(" KEY | VALUE ", layout.pair)
        # Qwen may forget a value's closing tag, and go on to the next line's.
        closers = (closer, padding + before, padding + ends[0]) if padding else (closer,)
        while (yield from reader.words(before)):
            key = (yield from reader.run(_KEY)).strip().strip("\"'")
            if not (yield from reader.words(between)):
                return
            yield from reader.skip(padding)
            self._give(f"{comma}{literals.as_json(key)}: ")
            if not (yield from self._value(literals.types(schema, key), closers, padding)):
                return
            comma = ", "
        if (yield from reader.sees_one(ends)):
            self._give("}")

    def quoted(self, quote: str, schema: Any) -> Wait[None]:
        """The rest of Gemma's `{key:<|"|>text<|"|>,list:[1,true]}`, after its opening brace."""
        reader, brackets, last, key = self._reader, ["{"], "{", ""
        while brackets:
            yield from reader.run()
            reader.release()
            sign = yield from reader.peek()
            is_key = brackets[-1] == "{" and last in "{,"
            types = literals.types(schema, key) if len(brackets) == 1 and not is_key else set()
            if last == "," and sign not in ("}", "]"):  # JSON has no trailing comma
                self._give(", ")
            if (yield from reader.skip(quote)):
                yield from self._value(
                    types if types and "string" not in types else _TEXT, (quote,)
                )
            elif sign in ("", "<"):
                return
            elif sign in "{[":
                brackets.append((yield from reader.next()))
                self._give(sign)
            elif sign in "}]":
                brackets.pop()
                self._give((yield from reader.next()))
            elif sign == ",":
                yield from reader.next()
            elif sign == ":":
                self._give((yield from reader.next()) + " ")
            elif sign == '"':
                yield from reader.string()
                self._give(reader.release())
            else:
                word = (yield from reader.run(_BARE_KEY if is_key else _BARE_VALUE)).rstrip()
                key = word if is_key else ""
                self._give(literals.as_json(word if is_key else literals.typed(word, types)))
            reader.release()
            last = sign

    def _value(self, types: Set[str], closers: tuple[str, ...], padding: str = "") -> Wait[bool]:
        """Reads text up to a closer, of which only the first is its own. False if there is none."""
        reader, streamed = self._reader, types == _TEXT
        parts: list[str] = []
        give = self._give_text if streamed else parts.append
        reader.release()
        self._give('"' * streamed)
        closer = yield from reader.before(closers, give)
        give(reader.release().removesuffix(padding))
        yield from reader.skip(closers[0])
        reader.release()
        if not streamed:
            text = "".join(parts)
            value = literals.as_json(literals.typed(text, types) if closer else text)
            self._give(value if closer else value[:-1])
        elif closer:
            self._give('"')
        return bool(closer)

    def _give_text(self, text: str) -> None:
        self._give(literals.as_json(text)[1:-1])

    def _python_value(self, sign: str) -> Wait[None]:
        """Holds back a `'text'`, `True`, `False` or `None`, to pass it on as JSON."""
        reader = self._reader
        self.flush()
        self._streaming = False
        yield from reader.string() if sign == "'" else reader.run(WORD)
        text = reader.release()
        self._give(literals.from_python(text) or text)
        self._streaming = True
