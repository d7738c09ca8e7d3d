"""Finds stop strings in text that arrives in pieces."""

import bisect
from collections.abc import Sequence

from ahocorasick_rs import AhoCorasick, Implementation


class Stops:
    """What the choices of a request share."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = tuple(sorted(strings))
        self._longest = max(map(len, strings))
        # The default, a DFA, may take a kilobyte for each character.
        self._automaton = AhoCorasick(strings, implementation=Implementation.NoncontiguousNFA)

    def first(self, text: str, after: int) -> tuple[int, str] | None:
        """The end of the match that ends first past a position, and the longest string there."""
        if matches := self._automaton.find_matches_as_indexes(text):  # the first to end is first
            for end in range(max(matches[0][2], after + 1), len(text) + 1):
                if text.endswith(self._strings, 0, end):
                    return end, max((s for s in self._strings if text.endswith(s, 0, end)), key=len)
        return None

    def possible_start(self, text: str) -> int:
        """Where an end of the text begins that more text could turn into one of the strings."""
        for start in range(max(len(text) - self._longest, 0), len(text)):
            index = bisect.bisect(self._strings, rest := text[start:])
            if index < len(self._strings) and self._strings[index].startswith(rest):
                return start
        return len(text)


class StopFilter:
    """Passes text on, but holds back an end that may turn out to start a stop string."""

    def __init__(self, stops: Stops, include_stop: bool = False) -> None:
        self.matched: str | None = None
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""

    def push(self, piece: str, armed: bool = True) -> str:
        """Returns the text that is now certain. Unless `armed`, no match may end in this piece."""
        text = self._held + piece
        if armed and (match := self._stops.first(text, len(self._held))):
            end, self.matched = match
            self._held = ""
            return text[: end if self._include_stop else end - len(self.matched)]
        cut = self._stops.possible_start(text)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
