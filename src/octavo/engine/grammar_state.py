"""Keeps one choice within its request's grammar."""

import copy
from collections import deque
from typing import NamedTuple

from octavo.spec.request import Grammar


class Constraint(NamedTuple):
    mask: bytes | None  # see `GrammarState.mask`
    complete: bool  # only an end token can follow


class GrammarState:
    def __init__(self, grammar: Grammar) -> None:
        self.compiled = grammar.compiled
        self._matcher = grammar.compiled.matcher()
        self._thinking = thinking = grammar.thinking
        self._free = bool(thinking and thinking.start is None)
        self._forced = deque(thinking.before if thinking else ())
        self._recent: tuple[int, ...] = ()  # of the thought's tokens
        self._first = True
        self.ahead: list[Constraint] = []  # after each token of a draft

    def fork(self) -> "GrammarState":
        other = copy.copy(self)
        other._matcher, other._forced = self._matcher.fork(), self._forced.copy()
        return other

    def constraint(self) -> Constraint:
        return Constraint(self.mask(), not (self._free or self._forced) and self._matcher.complete)

    def allows(self, token: int) -> bool:
        mask = self.mask()
        return mask is None or bool(mask[token // 8] >> token % 8 & 1)

    def forced(self) -> int | None:
        """The next token, if there is no choice."""
        bits = int.from_bytes(self.mask() or b"", "little")
        return bits.bit_length() - 1 if bits.bit_count() == 1 else None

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
