"""Keeps finished responses for their keys, within a share of the budget and for a limited time."""

import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from octavo.server.core.budget import Budget

_SHARE = 8
_ENTRY_BYTES, _ITEM_BYTES = 600, 50  # of the objects around the JSON


class Stored(NamedTuple):
    """As JSON, whose size is known. Each has all its history, so none depends on another."""

    response: bytes
    history: bytes
    items: tuple[bytes, ...]  # of its output

    @property
    def size(self) -> int:
        items = sum(_ITEM_BYTES + len(item) for item in self.items)
        return _ENTRY_BYTES + len(self.response) + len(self.history) + items


class Store:
    """Threads may share one. When it is full, the key that holds most loses its oldest."""

    def __init__(
        self, budget: Budget, seconds: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.seconds = seconds
        self.size = budget.size // _SHARE if seconds else 0
        self._budget, self._clock = budget, clock
        self._entries: defaultdict[int, OrderedDict[str, tuple[float, Stored]]]
        self._entries = defaultdict(OrderedDict)
        self._held: Counter[int] = Counter()

    def put(self, owner: int, name: str, stored: Stored) -> bool:
        """Returns whether it fits. The name must be new."""
        if (size := stored.size) > self.size:
            return False
        with self._budget.lock:
            self._expire()
            self._held[owner] += size
            self._budget.stored += size
            while self._budget.stored > self.size:
                richest = max(filter(self._entries.get, self._held), key=self._held.__getitem__)
                self._drop(richest, next(iter(self._entries[richest])))
            self._entries[owner][name] = self._clock() + self.seconds, stored
        return True

    def get(self, owner: int, name: str, delete: bool = False) -> Stored | None:
        with self._budget.lock:
            self._expire()
            if name not in self._entries[owner]:
                return None
            return self._drop(owner, name) if delete else self._entries[owner][name][1]

    def expire(self) -> None:
        with self._budget.lock:
            self._expire()

    def _expire(self) -> None:
        now = self._clock()
        for owner, entries in self._entries.items():
            while entries and entries[oldest := next(iter(entries))][0] <= now:
                self._drop(owner, oldest)

    def _drop(self, owner: int, name: str) -> Stored:
        _, stored = self._entries[owner].pop(name)
        self._held[owner] -= stored.size
        self._budget.stored -= stored.size
        return stored
