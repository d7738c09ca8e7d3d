"""Gives running sequences slots for their recurrent states, and decides where to take snapshots.

A prefix hit must end at a snapshot. One is large, so they are taken only where another prompt is
likely to go on, each at the end of a block:

- where a prompt branches off from an earlier one, whose keys and values the cache still has;
- shortly before the end of a prompt, for its other choices and for a chat's next turn;
- every so many tokens of an answer. Each makes the one before it the next to be evicted.

A snapshot can be hit from the step after the one that writes it.
"""

from collections import Counter
from dataclasses import dataclass

from octavo.kv_cache.slot_pool import SlotPool
from octavo.scheduling.sequence import Sequence
from octavo.spec.batch import StateSlots
from octavo.spec.cache import StateGroup
from octavo.spec.plan import Plan

_GAP = 48  # tokens that may be computed again, rather than have a snapshot
_MARGIN = 8  # a chat's next turn may differ in so many of a prompt's last tokens


@dataclass(slots=True)
class _Running:
    slot: int
    source: int  # a snapshot, until its first step
    planned: dict[int, bytes]  # the snapshots within its known tokens, by position
    rolling: int | None  # the position of the next one after those
    latest: bytes = b""  # the last of that kind


class States:
    def __init__(self, group: StateGroup, plan: Plan) -> None:
        self.pool = SlotPool(group.slots)
        self._size, self._caching = plan.block_size, plan.prefix_caching
        self._period = max(_GAP // plan.block_size, 1) * plan.block_size
        self._running: dict[Sequence, _Running] = {}
        self._promised: dict[bytes, Sequence] = {}  # snapshots that are planned, or being written
        self._written: list[tuple[int, bytes, int]] = []  # by the last step, with their positions
        self._held: list[int] = []  # until that step is submitted, so that none is written twice

    def settle(self) -> None:
        """Before a step is scheduled. Steps run in order, so the last one counts as done."""
        for slot, block_hash, position in self._written:
            self.pool.publish(slot, block_hash, position)
            self._promised.pop(block_hash, None)
        for slot in self._held:
            self.pool.release(slot)
        self._written, self._held = [], []

    def reach(self, sequence: Sequence, blocks: int) -> int:
        """The most of so many blocks of a sequence that end at a snapshot."""
        ends = range(blocks * self._size, 0, -self._size)
        found = (end for end in ends if self.pool.lookup(self._hash(sequence, end)) is not None)
        return next(found, 0) // self._size

    def admits(self, sequence: Sequence, cached: int, reusable: int, displaces: bool) -> bool:
        """Not without slots, or if another of its priority is about to take a later snapshot."""
        for end in range(reusable, cached, -self._size) if self._promised else ():
            other = self._promised.get(self._hash(sequence, end))
            if other and other.rank[0] <= sequence.rank[0]:
                return False
        source = self.pool.lookup(self._hash(sequence, cached)) if cached else None
        return self.pool.free + displaces > (source is not None and not self.pool.in_use(source))

    def start(self, sequence: Sequence, shared: int) -> None:
        """`shared` is how many of its tokens have keys and values in the cache."""
        cached = sequence.num_computed_tokens
        source = self.pool.lookup(self._hash(sequence, cached)) if cached else None
        if source is not None:
            self.pool.share(source)
        planned = {at: self._hash(sequence, at) for at in self._places(sequence, shared)}
        self._promised |= dict.fromkeys(planned.values(), sequence)
        after = -(-len(sequence.tokens) // self._size) * self._size
        rolling = max(max(planned, default=cached) + self._period, after) if self._caching else None
        slot = self.pool.allocate()
        self._running[sequence] = _Running(
            slot, slot if source is None else source, planned, rolling
        )

    def release(self, sequence: Sequence) -> None:
        if own := self._running.pop(sequence, None):
            for slot in {own.slot, own.source}:
                self.pool.release(slot)
            for block_hash in own.planned.values():
                self._promised.pop(block_hash, None)

    def slots(self, sequence: Sequence, start: int, stop: int) -> StateSlots:
        """For a segment of the step that has just been scheduled."""
        own = self._running[sequence]
        source, own.source = own.source, own.slot
        if source != own.slot:
            self._held.append(source)
        due = [(at, own.planned.pop(at)) for at in list(own.planned) if at < stop]
        # Not yet at its end: a sequence that runs ahead has not seen the last of these tokens.
        if own.rolling is not None and own.rolling < stop:
            self.pool.demote(own.latest)
            own.latest = self._hash(sequence, own.rolling)
            due.append((own.rolling, own.latest))
            own.rolling += self._period
        snapshots = []
        for position, block_hash in due:
            if self.pool.free and self.pool.lookup(block_hash) is None:
                self._held.append(slot := self.pool.allocate())
                self._written.append((slot, block_hash, position))
                snapshots.append((position - start, slot))
            else:
                self._promised.pop(block_hash, None)
        return StateSlots(source, own.slot, snapshots)

    def forget(self) -> None:
        self.settle()
        self.pool.forget()

    def check_integrity(self) -> None:
        own = (slot for each in self._running.values() for slot in {each.slot, each.source})
        self.pool.check_integrity(Counter([*own, *self._held]))
        coming = {each for own in self._running.values() for each in own.planned.values()}
        if not self._promised.keys() <= coming | {each for _, each, _ in self._written}:
            raise RuntimeError("a snapshot is awaited that nobody will take")

    def _places(self, sequence: Sequence, shared: int) -> list[int]:
        """Where its known tokens get snapshots: two places at most."""
        size, prompt, length = self._size, len(sequence.request.prompt), len(sequence.tokens)
        end, last = (prompt - _MARGIN) // size * size, sequence.num_computed_tokens
        # Each with the token from which others would go on.
        wanted = [(min(shared, end), shared), (end, prompt)]
        if sequence.generated:  # it was preempted
            wanted = [(end, prompt), ((length - 1) // size * size, length)]
        places = []
        for place, used in wanted:
            for_choices = place == end and sequence.request.params.n > 1
            if place > last and (for_choices or (self._caching and used - last > _GAP)):
                places.append(last := place)
        return places

    def _hash(self, sequence: Sequence, position: int) -> bytes:
        return sequence.block_hash(position // self._size - 1, self._size)
