"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopFilter:
    """Passes text on, but holds back an end that may turn out to start a stop string."""

    def __init__(self, stops: Sequence[str], include_stop: bool = False) -> None:
        self.matched: str | None = None
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""

    def push(self, piece: str, armed: bool = True) -> str:
        """Returns the text that is now certain. Unless `armed`, no match may end in this piece."""
        if not self._stops:
            return piece
        old, text = len(self._held), self._held + piece
        matches = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if armed and (start := text.find(stop, max(old - len(stop) + 1, 0))) >= 0
        ]
        if matches:
            # The one that ends first, so that the cuts between pieces do not matter.
            end, start, self.matched = min(matches)
            self._held = ""
            return text[: end if self._include_stop else start]
        cut = min(possible_start(text, stop) for stop in self._stops)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def possible_start(text: str, stop: str) -> int:
    """Where an end of the text begins that more text could turn into `stop`."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
