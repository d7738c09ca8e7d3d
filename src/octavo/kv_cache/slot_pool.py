"""The slots for recurrent states: who uses them, and which snapshots they still hold."""

import bisect
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

_MOST_HITS = 16  # that count, so that a prompt that has gone out of use is evicted in the end


class _Snapshot(NamedTuple):
    worth: int  # the lowest is evicted first
    slot: int
    block_hash: bytes  # of the block that it ends
    saves: int  # tokens
    hits: int  # if it is at a branch, from 1; else 0


class SlotPool:
    """Evicts by GreedyDual. A snapshot is worth the tokens that a hit saves, on top of what the
    last one to be evicted was worth then. So a long one outlasts a short one, but not forever. At
    a branch, each hit is a sign of more to come, and counts too."""

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.on_evict: Callable[[bytes, int], None] | None = None  # before the slot is used again
        self._users: Counter[int] = Counter()
        self._empty: list[int] = []
        self._untouched = 0  # this one and those after it have never been used
        self._by_hash: dict[bytes, int] = {}
        self._snapshots: dict[int, _Snapshot] = {}
        self._unused: list[_Snapshot] = []  # in order
        self._floor = 0

    @property
    def free(self) -> int:
        return self.slots - len(self._users)

    def allocate(self) -> int:
        if self._empty:
            slot = self._empty.pop()
        elif self._untouched < self.slots:
            slot = self._untouched
            self._untouched += 1
        else:
            worth, slot, block_hash, *_ = self._unused.pop(0)
            self._floor = max(self._floor, worth)
            del self._snapshots[slot], self._by_hash[block_hash]
            if self.on_evict:
                self.on_evict(block_hash, slot)
        self._users[slot] = 1
        return slot

    def affords(self, saves: int) -> bool:
        """Whether a new snapshot would evict none that is worth more."""
        spare = self._empty or self._untouched < self.slots
        return bool(spare or (self._unused and self._unused[0].worth <= self._floor + saves))

    def at_branch(self, slot: int) -> bool:
        return self._snapshots[slot].hits > 0

    def lookup(self, block_hash: bytes) -> int | None:
        return self._by_hash.get(block_hash)

    def in_use(self, slot: int) -> bool:
        return slot in self._users

    def share(self, slot: int) -> None:
        """A hit on a snapshot, which renews its worth."""
        self._unlist(slot)
        self._users[slot] += 1
        own = self._snapshots[slot]
        hits = own.hits and min(own.hits + 1, _MOST_HITS)
        self._snapshots[slot] = own._replace(worth=self._floor + own.saves * (hits or 1), hits=hits)

    def demote(self, block_hash: bytes) -> None:
        """Has a snapshot evicted before the others, unless it is hit first."""
        if (slot := self.lookup(block_hash)) is not None:
            self._unlist(slot)
            self._snapshots[slot] = self._snapshots[slot]._replace(worth=0)
            if slot not in self._users:
                bisect.insort(self._unused, self._snapshots[slot])

    def drop(self, block_hash: bytes) -> None:
        """Empties a snapshot's slot, which then spares the touching of new memory."""
        if (slot := self.lookup(block_hash)) is not None and slot not in self._users:
            self._unlist(slot)
            del self._snapshots[slot], self._by_hash[block_hash]
            self._empty.append(slot)

    def publish(self, slot: int, block_hash: bytes, saves: int, branch: bool) -> None:
        """Makes a snapshot of a slot that is in use, unless an equal one is known."""
        if self._by_hash.setdefault(block_hash, slot) == slot:
            self._snapshots[slot] = _Snapshot(self._floor + saves, slot, block_hash, saves, branch)

    def release(self, slot: int) -> None:
        self._users[slot] -= 1
        if not self._users[slot]:
            del self._users[slot]
            if slot in self._snapshots:
                bisect.insort(self._unused, self._snapshots[slot])
            else:
                self._empty.append(slot)

    def forget(self) -> None:
        self._empty += (each.slot for each in self._unused)
        self._unused, self._snapshots, self._by_hash = [], {}, {}

    def check_integrity(self, users: Counter[int]) -> None:
        """Takes how often each slot is held."""
        touched = sorted([*self._users, *self._empty, *(each.slot for each in self._unused)])
        unused = sorted(each for each in self._snapshots.values() if each.slot not in users)
        hashes = {each.block_hash: slot for slot, each in self._snapshots.items()}
        wanted = users, list(range(self._untouched)), unused, hashes
        if (self._users, touched, self._unused, self._by_hash) != wanted:
            raise RuntimeError("a slot is lost, in two states, or wrongly counted")

    def _unlist(self, slot: int) -> None:
        if slot not in self._users:
            del self._unused[bisect.bisect_left(self._unused, self._snapshots[slot])]
