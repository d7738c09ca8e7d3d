"""Keeps one choice within its request's grammar."""

from octavo.spec.request import Grammar


class GrammarState:
    def __init__(self, grammar: Grammar) -> None:
        self.compiled = grammar.compiled
        self._matcher = grammar.compiled.matcher()
        self._thinking = grammar.thinking
        self._free = bool(grammar.thinking and grammar.thinking.begun)
        self._first = True

    @property
    def complete(self) -> bool:
        """Whether only an end token can follow."""
        return not self._free and self._matcher.complete

    @property
    def problem(self) -> str | None:
        return self._matcher.error

    def mask(self) -> bytes | None:
        """The tokens that may come next: None for all, and none if the matcher gave up.

        The first call after `advance` may be slow.
        """
        if self._free:
            return None
        mask = self._matcher.mask()
        if self._first and self._thinking:
            bits = int.from_bytes(mask, "little") | 1 << self._thinking.start
            return bits.to_bytes(len(mask), "little")
        return mask

    def advance(self, token: int) -> None:
        if self._thinking and self._free:
            self._free = token != self._thinking.end
        elif self._thinking and self._first and token == self._thinking.start:
            self._free = True
        else:
            self._matcher.advance(token)
        self._first = False
