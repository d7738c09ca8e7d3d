"""Continuous batching under one token budget. There is no prefill phase and no decode phase:
each step gives every sequence, in order, as many of its uncomputed tokens as the budget allows.

Several steps may be in flight. They run in order, so a block that one of them uses may be freed,
hit or handed out again at once.
"""

import bisect
import heapq
import itertools
from typing import NamedTuple

from octavo.scheduling.pool import BlockPool
from octavo.scheduling.sequence import Sequence
from octavo.spec.plan import Plan
from octavo.spec.request import Request


class Work(NamedTuple):
    sequence: Sequence
    start: int
    stop: int  # one past the sequence's tokens if it runs ahead


class Scheduler:
    """Every sequence must fit the pool alone. Then the first in order always makes progress."""

    def __init__(self, plan: Plan) -> None:
        self.pool = BlockPool(plan.blocks)
        self.running: list[Sequence] = []  # in order
        self.preemptions = 0
        self._plan = plan
        self._waiting: list[Sequence] = []  # a heap; finished ones leave when they surface
        self._unfinished = 0
        self._arrivals = itertools.count()

    @property
    def waiting(self) -> int:
        return self._unfinished - len(self.running)

    def add(self, request: Request) -> list[Sequence]:
        # Choices share their prompt by hitting each other's blocks, prefix caching or not.
        namespace = None
        if self._plan.prefix_caching:
            namespace = f"salt {request.cache_salt}"
        elif request.params.n > 1:
            namespace = f"request {next(self._arrivals)}"
        priority = request.priority if self._plan.by_priority else 0
        sequences = [
            Sequence(request, choice, (priority, next(self._arrivals)), namespace)
            for choice in range(request.params.n)
        ]
        for sequence in sequences:
            heapq.heappush(self._waiting, sequence)
        self._unfinished += len(sequences)
        return sequences

    def finish(self, sequence: Sequence) -> None:
        """Removes a sequence, running or waiting, and frees its blocks."""
        sequence.finished = True
        self._unfinished -= 1
        if sequence.blocks:
            del self.running[bisect.bisect_left(self.running, sequence)]
            self._release(sequence)
        elif len(self._waiting) > 2 * self.waiting:
            self._waiting = [each for each in self._waiting if not each.finished]
            heapq.heapify(self._waiting)

    def schedule(self, room: int = 1) -> list[Work]:
        """Plans one of `room` steps that may be submitted now, and counts it as computed."""
        budget = self._plan.max_num_batched_tokens
        seats, with_new = self._seats(room)
        preemptions, size = self.preemptions, self._plan.block_size
        step: list[Work] = []
        for sequence in self.running:  # preemption pops only those that are not reached yet
            if not budget or len(step) == seats:
                break
            if sequence.drawing and not (
                sequence.runs_ahead and sequence.generated + 1 < sequence.request.max_tokens
            ):
                continue
            start = sequence.computed
            count = len(sequence.tokens) + sequence.drawing - start
            if count == 1 and 0 < start % size < size - 1:  # mostly, no block begins or ends
                sequence.computed += 1
                sequence.drawing += 1
                step.append(Work(sequence, start, start + 1))
                budget -= 1
            elif (count := self._share(count, budget)) and self._make_room(sequence, count):
                step.append(self._advance(sequence, count))
                budget -= count
        while budget and len(step) < with_new and self.preemptions == preemptions:
            if not (work := self._admit(budget)):
                break
            step.append(work)
            budget -= work.stop - work.start
        return step

    def publish_ahead(self, sequence: Sequence) -> None:
        """Names the block that a sequence filled by running ahead, once its token is known."""
        full, rest = divmod(len(sequence.tokens), self._plan.block_size)
        if sequence.shares and not rest:
            name = sequence.block_name(full - 1, self._plan.block_size)
            self.pool.publish(sequence.blocks[full - 1], name)

    def _seats(self, room: int) -> tuple[int, int]:
        """How many running sequences a step takes, and how many with those that it admits.

        Each stage of a pipeline is to have an equal step of its own to work on.
        """
        most, stages = self._plan.max_num_seqs, self._plan.pipeline_parallel
        if stages == 1:
            return most, most
        idle = sum(not sequence.drawing for sequence in self.running)
        seats = min(-(-len(self.running) // stages), -(-idle // room))
        return seats, -(-min(self._unfinished, most) // stages)

    def _share(self, pending: int, budget: int) -> int:
        if pending <= budget:
            return pending
        return budget if self._plan.chunked_prefill else 0

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._plan.block_size)

    def _make_room(self, sequence: Sequence, count: int) -> bool:
        """Preempts from the back until the tokens fit. False if the sequence itself had to go."""
        needed = self._blocks_for(sequence.computed + count) - len(sequence.blocks)
        while needed > self.pool.free:
            victim = self.running.pop()
            self._release(victim)
            heapq.heappush(self._waiting, victim)
            self.preemptions += 1
            if victim is sequence:
                return False
        return True

    def _admit(self, budget: int) -> Work | None:
        while self._waiting and self._waiting[0].finished:
            heapq.heappop(self._waiting)
        if not self._waiting or len(self.running) >= self._plan.max_num_seqs:
            return None
        sequence, size = self._waiting[0], self._plan.block_size
        if sequence.drawing:  # it was preempted with a step in flight
            return None
        reusable = sequence.skippable // size if sequence.shares else 0
        hits = self.pool.lookup(sequence.block_name(i, size) for i in range(reusable))
        count = self._share(len(sequence.tokens) - len(hits) * size, budget)
        # All of its tokens must fit, not just this chunk, or it would soon be preempted.
        needed = self._blocks_for(len(sequence.tokens)) - len(hits) + self.pool.count_unused(hits)
        if not count or needed > self.pool.free:
            return None
        bisect.insort(self.running, heapq.heappop(self._waiting))
        self.pool.share(hits)
        sequence.blocks = hits
        sequence.computed = len(hits) * size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        return self._advance(sequence, count)

    def _advance(self, sequence: Sequence, count: int) -> Work:
        size, start = self._plan.block_size, sequence.computed
        sequence.computed = stop = start + count
        while len(sequence.blocks) * size < stop:
            sequence.blocks.append(self.pool.allocate())
        if stop == len(sequence.tokens) + sequence.drawing:
            sequence.drawing += 1
        if sequence.shares:
            for index in range(start // size, min(stop, len(sequence.tokens)) // size):
                self.pool.publish(sequence.blocks[index], sequence.block_name(index, size))
        return Work(sequence, start, stop)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks, keep=self._plan.prefix_caching)
        sequence.blocks = []
        sequence.computed = 0
