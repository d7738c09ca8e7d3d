"""Sorts the messages of gpt-oss into its thinking and its answer, in text that arrives in pieces.

A message is a header, `<|message|>`, a body and an end tag. The header names a channel and, for a
call, a recipient: `<|channel|>commentary to=functions.weather <|constrain|>json`.

Only a special token is a tag. It reaches the parser as a lone surrogate, which text cannot spell.
"""

import re

from octavo.frontend.formats import CALL_END, CALL_START, HARMONY
from octavo.frontend.reader import Reader, Wait

_SIGNS = {tag: chr(0xD800 + index) for index, tag in enumerate(dict.fromkeys(HARMONY.markers))}
_TAGS = "".join(_SIGNS.values())
_TAG = re.compile(f"[{_TAGS}]")
_BODY = _SIGNS["<|message|>"]
_ENDS = tuple(_SIGNS[tag] for tag in (*HARMONY.ends, *HARMONY.stops))
_HEADS = (_SIGNS["<|start|>"], _SIGNS["<|channel|>"])
_CHANNEL = re.compile(rf"{_SIGNS['<|channel|>']}\s*(\w*)")
_RECIPIENT = re.compile(rf"""\bto=(?!assistant\b)(functions\.)?([^\s<>{{"'{_TAGS}]+)""")
# All that can be told from text in a header that has no body. Its last word may be cut off.
_FRAME = re.compile(
    rf"(?:{_SIGNS['<|constrain|>']}\w*|[\s{_TAGS}]|assistant|analysis|comment(?:ary)?|final"
    rf"|to=[\w.-]*|(?:to|json|code)\s*\Z)*"
)
# What the parser adds to an answer around a call. Each comes in one piece.
CALL_FRAME = re.compile(rf"({CALL_START}[^{{]*{{|{CALL_END})")


def as_tags(text: str) -> str:
    """The text of special tokens, as the parser reads it."""
    for tag, sign in _SIGNS.items():
        text = text.replace(tag, sign)
    return text


class HarmonyParser:
    """A call joins the answer, in the format `openai`. Unless `calls`, its arguments alone do."""

    def __init__(self, calls: bool) -> None:
        self._calls = calls
        self._reader = Reader()
        self._thought: list[str] = []
        self._answer: list[str] = []
        self._steps = self._reply()

    def push(self, piece: str, final: bool = False) -> tuple[str, str]:
        """The thinking and the answer that are now certain."""
        self._reader.feed(piece, final)
        next(self._steps, None)
        thought, answer = "".join(self._thought), "".join(self._answer)
        self._thought.clear()
        self._answer.clear()
        return _TAG.sub("", thought), _TAG.sub("", answer)  # such as a stray `<|message|>`

    def _reply(self) -> Wait[None]:
        reader, thought, spoke = self._reader, False, False
        while (yield from reader.peek()):
            header = yield from self._header()
            if header is None:
                continue
            channel, recipient = _CHANNEL.search(header), _RECIPIENT.search(header)
            # The model's own tools, such as its browser, are addressed from within its thinking.
            if channel and channel[1] == "analysis" and not (recipient and recipient[1]):
                self._thought.append("\n" * thought)
                thought = True
                yield from self._body(self._thought)
            elif recipient and self._calls and (yield from self._sees_arguments()):
                yield from self._call(recipient[2])
            else:
                self._answer.append("\n" * spoke)
                spoke = True
                yield from self._body(self._answer)

    def _sees_arguments(self) -> Wait[bool]:
        """Whether the body is an object, or empty."""
        yield from self._reader.run()
        return (yield from self._reader.peek()) in ("{", "", *_ENDS, *_HEADS)

    def _call(self, name: str) -> Wait[None]:
        empty = not (yield from self._reader.skip("{"))
        self._reader.release()
        self._answer.append(f"{CALL_START}to={name}{{" + "}" * empty)
        yield from self._body(self._answer)
        self._answer.append(CALL_END)

    def _header(self) -> Wait[str | None]:
        """Empty if the model left it out, and None if no body follows."""
        reader = self._reader
        yield from reader.run()
        if not (yield from reader.sees_one((*_HEADS, _BODY, "to="))):
            return ""
        parts: list[str] = []
        tag = yield from reader.until((_BODY, *_ENDS), parts.append)
        reader.release()
        header = "".join(parts)
        if tag == _BODY:
            return header
        if _TAG.search(header) or header.lstrip().startswith("to=functions"):
            header = _TAG.sub(" ", _FRAME.sub("", header, count=1))
        self._answer.append(header)
        return None

    def _body(self, parts: list[str]) -> Wait[None]:
        """It ends at an end tag, or at the next header."""
        reader = self._reader
        tag = yield from reader.before((*_ENDS, *_HEADS), parts.append)
        parts.append(reader.release())
        if tag in _ENDS:
            yield from reader.skip(tag)
            yield from reader.run()
            reader.release()
