"""Splits a model's thinking from its answer, in text that arrives in pieces."""

import re
from typing import TYPE_CHECKING, NamedTuple

from octavo.frontend.reader import Reader, Wait
from octavo.frontend.tools import ToolFormat

if TYPE_CHECKING:
    from octavo.frontend.template import ChatPrompt

TAGS = {"qwen3": ("<think>", "</think>")}
_EVERYTHING = re.compile(".*", re.DOTALL)


class Thought(NamedTuple):
    """A thought that the model may write, or must finish."""

    tags: tuple[str, str]
    begun: bool  # by the prompt
    calls: ToolFormat | None = None  # of calls that may end it
    midway: bool = False  # the prompt has some of its words

    def parser(self) -> "ReasoningParser":
        return ReasoningParser(*self)


def find_thought(
    parser: str | None, prompt: "ChatPrompt", calls: ToolFormat | None
) -> Thought | None:
    """How the prompt leaves the thought. None if there is no parser, or the thought is over."""
    if not parser:
        return None
    start, end = TAGS[parser]
    turn = prompt.turn.rstrip()
    begun = turn.rfind(start) > turn.rfind(end)
    if not begun and (end in turn if prompt.continued else turn.endswith(end)):
        return None
    return Thought((start, end), begun, calls, begun and not turn.endswith(start))


class ReasoningParser:
    """Thinking comes first or not at all. Whitespace beside a tag belongs to neither part.

    A call within a thought is a draft if an answer follows, and otherwise it is the answer. So the
    text from there on is held back until that is known.
    """

    def __init__(
        self,
        tags: tuple[str, str],
        begun: bool,
        calls: ToolFormat | None = None,
        midway: bool = False,
    ) -> None:
        """The arguments are those of `Thought`."""
        self._answering = False
        self._start, self._end = tags
        self._calls = calls
        self._reader = Reader()
        self._thought: list[str] = []
        self._answer = ""
        self._steps = self._reply(begun, midway)

    def push(self, piece: str, final: bool = False) -> tuple[str, str]:
        """The thinking and the answer that are now certain."""
        self._reader.feed(piece, final)
        next(self._steps, None)
        thought, answer, self._answer = "".join(self._thought), self._answer, ""
        self._thought.clear()
        return thought, answer + self._reader.release() if self._answering else answer

    def _reply(self, begun: bool, midway: bool) -> Wait[None]:
        reader = self._reader
        if not midway:
            yield from reader.run()
            # A model may repeat the prompt's start tag, or write only the end tag.
            begun = (yield from reader.skip(self._start)) or begun
            begun = begun or (yield from reader.sees(self._end))
            if begun:
                yield from reader.run()
                reader.release()
        if begun:
            yield from self._think()
        else:
            self._answering = True
        yield from reader.run(_EVERYTHING)

    def _think(self) -> Wait[None]:
        reader, calls = self._reader, self._calls
        tags = (self._end, calls.opener) if calls else (self._end,)
        call: list[str] = []
        while (tag := (yield from reader.until(tags, self._thought.append))) and tag != self._end:
            opener = reader.release()
            yield from reader.run()
            if calls and calls.may_begin_with((yield from reader.peek())):
                call.append(opener)
                yield from reader.until((self._end,), call.append)
                break
            self._thought.append(opener)
        yield from reader.run()
        reader.release()
        if (yield from reader.peek()):
            self._thought += call
            self._answering = True
        elif call:
            self._answer, self._answering = "".join(call).lstrip(), True
