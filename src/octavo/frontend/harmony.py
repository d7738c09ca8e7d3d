"""Sorts the messages of gpt-oss into its thinking and its answer, in text that arrives in pieces.

A message is a header, `<|message|>`, a body and an end tag. The header names a channel and, for a
call, a recipient: `<|channel|>commentary to=functions.weather <|constrain|>json`.
"""

import re

from octavo.frontend.formats import HARMONY
from octavo.frontend.reader import Reader, Wait

_BODY = "<|message|>"
_ENDS = (*HARMONY.ends, *HARMONY.stops)
_HEADS = ("<|start|>", "<|channel|>")
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w*)")
_RECIPIENT = re.compile(r"\bto=(?!assistant\b)(functions\.)?([^\s<]+)")
# All that can be told from text in a header that has no body. A channel's name may be cut off.
_FRAME = re.compile(r"(?:<\|\w+\|>|assistant|analysis|comment(?:ary)?|final|\s)*")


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
        return thought, answer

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
            elif recipient and self._calls:
                self._answer.append(f"<|channel|>commentary to=functions.{recipient[2]}{_BODY}")
                if (yield from self._body(self._answer)):
                    self._answer.append("<|call|>")
            else:
                self._answer.append("\n" * spoke)
                spoke = True
                yield from self._body(self._answer)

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
        self._answer.append(_FRAME.sub("", header, count=1).replace("<|channel|>", " "))
        return None

    def _body(self, parts: list[str]) -> Wait[str]:
        """Returns the tag that ends it, which may be the next header's."""
        reader = self._reader
        tag = yield from reader.before((*_ENDS, *_HEADS), parts.append)
        parts.append(reader.release())
        if tag in _ENDS:
            yield from reader.skip(tag)
            yield from reader.run()
            reader.release()
        return tag
