"""Splits a model's thinking from its answer, in text that arrives in pieces."""

from octavo.text.stops import possible_start

TAGS = {"qwen3": ("<think>", "</think>")}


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
