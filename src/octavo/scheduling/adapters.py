"""Gives adapters the back end's slots. If there are too few, they take turns."""

from collections.abc import Iterable

from octavo.spec.adapters import NO_ADAPTER, Adapter

TURN_STEPS = 32  # long enough that loading an adapter is a small part of it


class AdapterSlots:
    """A sequence whose adapter has no slot sits out steps, and keeps its blocks."""

    def __init__(self, slots: int) -> None:
        self.loads: dict[int, Adapter] = {}  # to be made before the next step is submitted
        self._size = slots
        self._slots: dict[bytes, int] = {}  # the longest unused first
        self._turns: dict[bytes, int] = {}  # the steps that each has left, if it is wanted
        self._queue: dict[bytes, Adapter] = {}  # those that wait, in order

    def begin(self, running: Iterable[Adapter | None]) -> None:
        """Before a step is scheduled."""
        wanted = {each.digest: each for each in running if each}
        self._turns = {digest: left - 1 for digest, left in self._turns.items() if digest in wanted}
        queue = (self._queue | wanted).items()
        self._queue = {d: each for d, each in queue if d in wanted and d not in self._turns}
        spare = self._size - len(self._turns)
        over = sorted(
            (d for d, left in self._turns.items() if left <= 0), key=self._turns.__getitem__
        )
        for digest in over[: max(len(self._queue) - spare, 0)]:
            del self._turns[digest]
            self._queue[digest] = wanted[digest]
        for adapter in list(self._queue.values()):
            self.take(adapter)

    def take(self, adapter: Adapter) -> bool:
        """Whether it has a slot in this step."""
        digest = adapter.digest
        if digest in self._turns:
            return True
        if len(self._turns) == self._size:
            return False
        if (slot := self._slots.pop(digest, None)) is None:
            slot = len(self._slots)
            if slot == self._size:
                slot = self._slots.pop(next(d for d in self._slots if d not in self._turns))
            self.loads[slot] = adapter
        self._slots[digest], self._turns[digest] = slot, TURN_STEPS
        self._queue.pop(digest, None)
        return True

    def slot(self, adapter: Adapter | None) -> int:
        return self._slots[adapter.digest] if adapter else NO_ADAPTER
