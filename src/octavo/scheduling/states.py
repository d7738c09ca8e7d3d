"""Gives running sequences slots for their recurrent states, and decides where to take snapshots.

A prefix hit must end at a snapshot. One is large, so they are taken only where another prompt is
likely to go on, each at the end of a block:

- where a prompt branches off from an earlier one, whose keys and values the cache still has;
- shortly before the end of a prompt, for its other choices and for a chat's next turn;
- every so many tokens of an answer, unless that would evict one that is worth more.

One at a branch serves many. The others serve one conversation, in which each supersedes those
before it; but an answer's leave the prompt's alone, since a template may drop the thoughts.
A snapshot can be hit from the step after the one that writes it.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from octavo.kv_cache.slot_pool import SlotPool
from octavo.kv_cache.tiers import Key, Tiers
from octavo.scheduling.sequence import Sequence
from octavo.spec.batch import StateSlots
from octavo.spec.cache import StateGroup
from octavo.spec.plan import Plan

_GAP = 48  # tokens that may be computed again, rather than have a snapshot
_MARGIN = 8  # a chat's next turn may differ in so many of a prompt's last tokens


class _Planned(NamedTuple):
    position: int
    block_hash: bytes
    saves: int  # tokens, beyond the snapshot that a hit would otherwise end at
    branch: bool = False
    supersedes: tuple[bytes, ...] = ()


@dataclass(slots=True)
class _Running:
    slot: int
    source: int  # a snapshot, until its first step
    planned: list[_Planned]  # the snapshots within its known tokens
    last_snapshot: int  # the position of the last of those, or of its hit
    rolling: int | None  # and that of the answer's next one
    # Its last one, and the one before, in case the next turn cuts off the answer's end.
    latest: tuple[bytes, ...] = ()
    spare: int | None = None  # for its state before a draft, while that is checked

    @property
    def slots(self) -> set[int]:
        return {each for each in (self.slot, self.source, self.spare) if each is not None}


class States:
    def __init__(self, group: StateGroup, plan: Plan, tiers: Tiers | None = None) -> None:
        self._tiers = tiers
        self.pool = SlotPool(group.slots)
        self._size, self._caching = plan.block_size, plan.prefix_caching
        self._period = max(_GAP // plan.block_size, 1) * plan.block_size
        self._running: dict[Sequence, _Running] = {}
        self._promised: dict[bytes, Sequence] = {}  # snapshots that are planned, or being written
        self._written: list[tuple[int, _Planned]] = []  # by the last step, each to a slot
        self._held: list[int] = []  # until that step is submitted, so that none is written twice

    def settle(self) -> None:
        """Before a step is scheduled. Steps run in order, so the last one counts as done."""
        for slot, (_, block_hash, saves, branch, _) in self._written:
            self.pool.publish(slot, block_hash, saves, branch)
            if self._promised.pop(block_hash, None):  # an answer's wait for its end
                self._save(block_hash)
        for slot in self._held:
            self.pool.release(slot)
        self._written, self._held = [], []

    def reach(self, sequence: Sequence, blocks: int, tiers: Tiers | None = None) -> int:
        """The most of so many blocks of a sequence that end at a snapshot, here or in the tiers."""

        def known(block_hash: bytes) -> bool:
            return self._is_cached(block_hash) or bool(tiers and tiers.has(Key(block_hash, True)))

        ends = range(blocks * self._size, 0, -self._size)
        found = (end for end in ends if known(self._hash(sequence, end)))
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
            self._save(self._hash(sequence, cached))
        planned = list(self._plan(sequence, shared))
        self._promised |= {each.block_hash: sequence for each in planned}
        last_snapshot = planned[-1].position if planned else cached
        after = -(-len(sequence.tokens) // self._size) * self._size
        rolling = max(last_snapshot + self._period, after) if self._caching else None
        slot = self.pool.allocate()
        source = slot if source is None else source
        self._running[sequence] = _Running(slot, source, planned, last_snapshot, rolling)

    def release(self, sequence: Sequence) -> None:
        if own := self._running.pop(sequence, None):
            for slot in own.slots:
                self.pool.release(slot)
            for each in own.planned:
                self._promised.pop(each.block_hash, None)
            for block_hash in own.latest:
                self._save(block_hash)

    def begin_draft(self, sequence: Sequence, count: int) -> int:
        """How many of so many guesses it may have. None may pass a snapshot's place."""
        own, stop = self._running[sequence], len(sequence.tokens)
        if own.rolling is not None:
            count = min(count, own.rolling + self._period * (own.rolling <= stop) - stop)
        if count <= 0 or own.planned or not self.pool.free:
            return 0
        own.spare = self.pool.allocate()
        return count

    def end_draft(self, sequence: Sequence, accepted: bool) -> None:
        own = self._running[sequence]
        if own.spare is not None:
            kept, spent = (own.slot, own.spare) if accepted else (own.spare, own.slot)
            own.slot, own.source, own.spare = kept, kept, None
            self.pool.release(spent)

    def slots(self, sequence: Sequence, start: int, stop: int) -> StateSlots:
        """For a segment of the step that has just been scheduled."""
        own = self._running[sequence]
        source, own.source = own.source, own.slot
        if source != own.slot:
            self._held.append(source)
        due = [each for each in own.planned if each.position < stop]
        del own.planned[: len(due)]
        # Not yet at its end: a sequence that runs ahead has not seen the last of these tokens.
        if (at := own.rolling) is not None and at < stop + (own.spare is not None):
            saves = at - own.last_snapshot
            next_one = _Planned(at, self._hash(sequence, at), saves, False, own.latest)
            own.rolling = at + self._period
            if self.pool.affords(next_one.saves) or any(map(self._is_cached, own.latest)):
                due.append(next_one)
                for block_hash in own.latest[1:]:
                    self.pool.drop(block_hash)
                own.latest = (next_one.block_hash, *own.latest[:1])
        snapshots = []
        for each in due:
            if not self.pool.free or self._is_cached(each.block_hash):
                self._promised.pop(each.block_hash, None)
                continue
            for block_hash in each.supersedes:
                self.pool.demote(block_hash)
            self._held.append(slot := self.pool.allocate())
            self._written.append((slot, each))
            snapshots.append((each.position - start, slot))
        if own.spare is not None:
            snapshots.append((stop - start, own.spare))
        return StateSlots(source, own.slot, snapshots)

    def forget(self) -> None:
        self.settle()
        self.pool.forget()

    def check_integrity(self) -> None:
        own = (slot for each in self._running.values() for slot in each.slots)
        self.pool.check_integrity(Counter([*own, *self._held]))
        coming = [each for own in self._running.values() for each in own.planned]
        coming += (each for _, each in self._written)
        if not self._promised.keys() <= {each.block_hash for each in coming}:
            raise RuntimeError("a snapshot is awaited that nobody will take")

    def _plan(self, sequence: Sequence, shared: int) -> Iterator[_Planned]:
        """The snapshots within its known tokens: two at most."""
        size, prompt, length = self._size, len(sequence.request.prompt), len(sequence.tokens)
        end, last = (prompt - _MARGIN) // size * size, sequence.num_computed_tokens
        # Each with the token from which others would go on.
        wanted = [(min(shared, end), shared), (end, prompt)]
        if sequence.generated:  # it was preempted
            wanted = [(end, prompt), ((length - 1) // size * size, length)]
        for place, used in wanted:
            for_choices = place == end and sequence.request.params.n > 1
            if place <= last or not (for_choices or (self._caching and used - last > _GAP)):
                continue
            block_hash = self._hash(sequence, place)
            if place == end:
                base, earlier = self._conversation(sequence, last)
                yield _Planned(place, block_hash, place - base, False, earlier)
            else:
                yield _Planned(place, block_hash, place - last, branch=place < end)
            last = place

    def _conversation(self, sequence: Sequence, position: int) -> tuple[int, tuple[bytes, ...]]:
        """Where the last branch up to a position is, and the snapshots since then."""
        if position > sequence.num_computed_tokens:  # its own, which is yet to be taken
            return position, ()
        earlier: list[bytes] = []
        for end in range(position, 0, -self._size):
            if (slot := self.pool.lookup(block_hash := self._hash(sequence, end))) is not None:
                if self.pool.at_branch(slot):
                    return end, tuple(earlier)
                earlier.append(block_hash)
        return 0, tuple(earlier)

    def _save(self, block_hash: bytes) -> None:
        if self._tiers:
            self._tiers.mark(Key(block_hash, snapshot=True))

    def _is_cached(self, block_hash: bytes) -> bool:
        return self.pool.lookup(block_hash) is not None

    def _hash(self, sequence: Sequence, position: int) -> bytes:
        return sequence.block_hash(position // self._size - 1, self._size)
