"""What sequences hold of the cache: blocks in each group and, if recurrent, slots."""

from typing import NamedTuple

from octavo.kv_cache.manager import KVCacheManager, Tables, from_end, held
from octavo.kv_cache.tiers import Key, Tiers
from octavo.scheduling.sequence import Sequence
from octavo.scheduling.states import States
from octavo.spec.cache import LEAST_SLOTS
from octavo.spec.plan import Plan


class Hit(NamedTuple):
    tables: Tables
    tokens: int
    shared: int  # blocks that the groups without a window have, which may be more


class Memory:
    """A draft's tokens never count as computed, so nothing is published or trimmed by them."""

    def __init__(self, plan: Plan, tiers: Tiers | None = None) -> None:
        self.cache, self._tiers = KVCacheManager(plan), tiers
        self.states = States(plan.states, plan, tiers) if plan.states else None
        if tiers:
            tiers.attach(self.cache.pool, self.states.pool if self.states else None)
        self._size, self._caching = plan.block_size, plan.prefix_caching
        self._advanced: list[Sequence] = []  # in the last step, so that their windows have moved
        self._prefilled: list[Sequence] = []  # by it, so that the tiers can take their prompts

    def settle(self) -> None:
        """Before a step is scheduled."""
        if self.states:
            self.states.settle()
        while self._advanced:
            sequence = self._advanced.pop()
            if tables := sequence.block_tables:
                position = sequence.num_computed_tokens
                self.cache.trim(tables, position, sequence.shares, sequence.branch_points)
        while self._prefilled:
            self.cache.pool.announce(from_end(self._prefilled.pop().block_tables))

    def forget(self) -> None:
        """Nothing that is cached now will be hit."""
        self.cache.pool.forget()
        if self.states:
            self.states.forget()
        if self._tiers:
            self._tiers.forget()

    def find(self, sequence: Sequence, displaces: bool) -> Hit | None:
        """Its prefix hit, or None if it is to wait for a longer one."""
        size, states, tiers = self._size, self.states, self._tiers
        reusable = sequence.skippable // size if sequence.shares else 0
        hit = self._hit(sequence, reusable)
        if tiers:
            if (far := self._hit(sequence, reusable, tiers)).tokens > hit.tokens:
                near, coming = hit.tokens, tiers.reading or self._restore(sequence, far, tiers)
                if coming and sequence.near_tokens is None:
                    sequence.near_tokens = near
                if (hit := self._hit(sequence, reusable)).tokens < far.tokens and coming:
                    return None
            hit = hit._replace(shared=far.shared)  # it may branch off a prompt that they have
        waits = states and not states.admits(sequence, hit.tokens, reusable * size, displaces)
        return None if waits else hit

    def start(self, sequence: Sequence, hit: Hit) -> None:
        """Its hit's blocks are shared by now."""
        size = self._size
        sequence.block_tables, sequence.num_computed_tokens = hit.tables, hit.tokens
        if self.states:
            self.states.start(sequence, hit.shared * size)
        last = (len(sequence.request.prompt) - 1) // size
        sequence.branch_points = hit.tokens // size, hit.shared, last
        if sequence.cached_tokens is None:
            sequence.cached_tokens = hit.tokens
            if sequence.near_tokens is not None:
                sequence.restored_tokens = max(hit.tokens - sequence.near_tokens, 0)

    def fits(self, sequence: Sequence, hit: Hit, kept: list[Sequence] | None) -> bool:
        """Whether all its tokens do, beside those sequences or else beside all that run."""
        pool, hits = self.cache.pool, held(hit.tables)
        needed = self.cache.blocks_to_finish(hit.tables, len(sequence.tokens))
        if needed + pool.count_unused(hits) <= pool.free:
            return True
        others = (held(each.block_tables) for each in kept or ())
        return kept is not None and needed + len(set(hits).union(*others)) <= pool.blocks

    def advance(self, sequence: Sequence, count: int) -> int:
        start = sequence.num_computed_tokens
        sequence.num_computed_tokens = stop = start + count
        self.cache.grow(sequence.block_tables, stop)
        if stop == len(sequence.tokens) + sequence.num_pending_tokens:
            sequence.num_pending_tokens += 1
        if self._tiers and start < len(sequence.request.prompt) <= stop:
            self._prefilled.append(sequence)
        self.publish(sequence, start)
        return stop

    def publish(self, sequence: Sequence, start: int) -> None:
        """The blocks that it has filled since that position, as far as their tokens are known."""
        size, stop = self._size, min(sequence.num_computed_tokens, len(sequence.tokens))
        if self.cache.has_windows:
            self._advanced.append(sequence)
        for index in range(start // size, stop // size) if sequence.shares else ():
            self.cache.publish(sequence.block_tables, index, sequence.block_hash(index, size))

    def fit_draft(self, sequence: Sequence, most: int) -> None:
        """Cuts its draft to what is free."""
        stop = len(sequence.tokens)
        room = self.cache.room(sequence.block_tables) - stop
        count = max(min(len(sequence.draft), most, room), 0)
        if count and self.states:
            count = self.states.begin_draft(sequence, count)
        del sequence.draft[count:]
        self.cache.grow(sequence.block_tables, stop + count)

    def keep_draft(self, sequence: Sequence, accepted: int) -> None:
        """Once the first of its draft's tokens have become its own, and the rest are rejected."""
        whole, sequence.draft = accepted == len(sequence.draft), []
        if not sequence.block_tables:  # it was preempted meanwhile
            return
        if self.states:
            self.states.end_draft(sequence, whole)
        start = sequence.num_computed_tokens
        # A state cannot go back to the middle of a draft, so the next step runs those again.
        sequence.num_computed_tokens += accepted if whole or not self.states else 0
        self.cache.shrink(sequence.block_tables, sequence.num_computed_tokens)
        self.publish(sequence, start)

    def release(self, sequence: Sequence) -> None:
        if self._tiers and self.cache.has_windows and sequence.block_tables:
            self._favour_end(sequence)
        # The other choices wait for the first one's snapshot, and may not have hit its blocks yet.
        awaited = self.states is not None and sequence.shares and sequence.choice == 0
        self.cache.free(sequence.block_tables, keep=self._caching or awaited)
        if self.states:
            self.states.release(sequence)
        sequence.block_tables, sequence.draft = [], []
        sequence.num_computed_tokens = 0

    def _favour_end(self, sequence: Sequence) -> None:
        """Of what has left the windows, the tiers take only what a chat's next turn needs."""
        position = min(sequence.num_computed_tokens, len(sequence.tokens))
        self.cache.trim(sequence.block_tables, position, True, sequence.branch_points)
        end = position // self._size
        for blocks in range(max(end - 1, 1), end + 1):  # it may differ in the last tokens
            self.cache.pool.share(hit := from_end(self._hit(sequence, blocks).tables))
            self.cache.pool.release(hit, keep=True)

    def _hit(self, sequence: Sequence, blocks: int, tiers: Tiers | None = None) -> Hit:
        """Within so many blocks. It ends at a snapshot if there are recurrent states."""
        elsewhere = (lambda each: tiers.has(Key(each))) if tiers else None

        def find(count: int) -> tuple[Tables, int]:
            hashes = (sequence.block_hash(at, self._size) for at in range(count))
            return self.cache.find_prefix(hashes, elsewhere)

        (tables, shared), states = find(blocks), self.states
        while states and (most := states.reach(sequence, len(tables[0]), tiers)) < len(tables[0]):
            tables, _ = find(most)
        return Hit(tables, len(tables[0]) * self._size, shared)

    def _restore(self, sequence: Sequence, hit: Hit, tiers: Tiers) -> bool:
        """Has the tiers bring what the hit lacks, if there is room. False if they will not."""
        pool, size = self.cache.pool, self._size
        hashes = self.cache.missing(hit.tables, lambda at: sequence.block_hash(at, size))
        keys, here = list(map(Key, hashes)), from_end(hit.tables)
        last = sequence.block_hash(hit.tokens // size - 1, size)
        if self.states and self.states.pool.lookup(last) is None:
            if self.states.pool.free < LEAST_SLOTS:
                return False
            keys.append(Key(last, snapshot=True))
        if len(hashes) + pool.count_unused(here) > pool.free:
            return False
        pool.renew(here)
        return tiers.restore(keys, hit.tokens)
