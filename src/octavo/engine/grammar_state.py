"""Keeps one choice within its request's grammar."""

from collections import deque

from octavo.spec.request import Grammar


class GrammarState:
    def __init__(self, grammar: Grammar) -> None:
        self.compiled = grammar.compiled
        self._matcher = grammar.compiled.matcher()
        self._thinking = thinking = grammar.thinking
        self._free = bool(thinking and thinking.start is None)
        self._forced = deque(thinking.before if thinking else ())
        self._recent: tuple[int, ...] = ()  # of the thought's tokens
        self._first = True

    @property
    def complete(self) -> bool:
        """Whether only an end token can follow."""
        return not (self._free or self._forced) and self._matcher.complete

    @property
    def problem(self) -> str | None:
        return self._matcher.error

    def mask(self) -> bytes | None:
        """The tokens that may come next: None for all, and none if the matcher gave up.

        The first call after `advance` may be slow.
        """
        if self._forced:
            return (1 << self._forced[0]).to_bytes(len(self.compiled.first_mask), "little")
        if self._free:
            return None
        mask = self._matcher.mask()
        if self._first and self._thinking and self._thinking.start is not None:
            bits = int.from_bytes(mask, "little") | 1 << self._thinking.start
            return bits.to_bytes(len(mask), "little")
        return mask

    def advance(self, token: int) -> None:
        if self._forced:
            self._forced.popleft()
        elif self._thinking and self._free:
            ends = self._thinking.ends
            self._recent = (*self._recent, token)[-max(map(len, ends)) :]
            if any(self._recent[-len(end) :] == end for end in ends):
                self._free = False
                self._forced.extend(self._thinking.after)
        elif self._thinking and self._first and token == self._thinking.start:
            self._free = True
        else:
            self._matcher.advance(token)
        self._first = False
