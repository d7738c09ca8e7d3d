"""Splits a model's thinking from its answer, in text that arrives in pieces."""

from typing import TYPE_CHECKING, NamedTuple

from octavo.text.stops import possible_start
from octavo.text.tools import ToolFormat

if TYPE_CHECKING:
    from octavo.text.template import ChatPrompt

TAGS = {"qwen3": ("<think>", "</think>")}


class Thought(NamedTuple):
    """A thought that the model may write, or must finish."""

    tags: tuple[str, str]
    begun: bool  # by the prompt

    def parser(self) -> "ReasoningParser":
        return ReasoningParser(*self)


def find_thought(
    parser: str | None, prompt: "ChatPrompt", calls: ToolFormat | None
) -> Thought | None:
    """How the prompt leaves the thought. None if there is no parser, or the thought is over."""
    if not parser:
        return None
    start, end = TAGS[parser]
    turn = prompt.turn
    begun = turn.rfind(start) > turn.rfind(end)
    if not begun and (end in turn if prompt.continued else turn.rstrip().endswith(end)):
        return None
    return Thought((start, end), begun)


class ReasoningParser:
    """Thinking comes first or not at all. Whitespace beside a tag belongs to neither part."""

    def __init__(self, tags: tuple[str, str], begun: bool) -> None:
        """With `begun`, the prompt has opened the thinking."""
        self._start, self._end = tags
        self._state = "thinking" if begun else "undecided"
        self._after_tag = begun
        self._held = ""

    def push(self, piece: str, final: bool = False) -> tuple[str, str]:
        """The thinking and the answer that are now certain."""
        text, self._held, thought = self._held + piece, "", ""
        if self._state == "undecided":
            bare = text.lstrip()
            if bare.startswith(self._start):
                text, self._state, self._after_tag = bare[len(self._start) :], "thinking", True
            elif self._start.startswith(bare) and not final:
                self._held = text
                return "", ""
            else:
                self._state = "answer"
        if self._state == "thinking":
            thought, closed, text = self._trim(text).partition(self._end)
            if not closed:
                certain = thought if final else thought[: possible_start(thought, self._end)]
                self._held = thought[len(certain.rstrip()) :]
                return certain.rstrip(), ""
            self._state, self._after_tag = "answer", True
        return thought.rstrip(), self._trim(text)

    def _trim(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip()
            self._after_tag = not text
        return text
