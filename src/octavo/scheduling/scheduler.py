"""Continuous batching under one token budget. There is no prefill phase and no decode phase:
each step gives every sequence, in order, as many of its uncomputed tokens as the budget allows.

Five rules keep one client from holding up the rest:

- Requests that come together are a group, and its first unfinished sequence leads it. Within a
  priority, leaders go before all followers.
- A waiting sequence of a better rank preempts, for a slot of `max_num_seqs` as for blocks.
- A prompt that is too long for the step lets much shorter ones have half of it.
- Short requests for a single token go out of turn, in a small step of their own.
- Leaders that rank the whole vocabulary for `logprob_token_ids` take turns, a few in each step.

Several steps may be in flight. They run in order, so a block that one of them uses may be freed,
hit or handed out again at once.
"""

import bisect
import heapq
import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from octavo.kv_cache.manager import held
from octavo.kv_cache.tiers import Tiers
from octavo.scheduling.adapters import AdapterSlots
from octavo.scheduling.memory import Memory
from octavo.scheduling.sequence import Prompt, Sequence
from octavo.scheduling.step_limiter import StepLimiter
from octavo.spec.plan import Plan
from octavo.spec.request import Request

_LEAST_CHUNK = 16  # tokens, however heavy: fewer would each read the whole cache
_MOST_PASSED = 256  # waiting leaders among which a short one is looked for


class Work(NamedTuple):
    sequence: Sequence
    start: int
    stop: int  # one past the sequence's tokens if it runs ahead


@dataclass(slots=True)
class _Schedule:
    budget: float
    work: list[Work] = field(default_factory=list)
    reached: int = 0  # of the running sequences; only the rest may be preempted
    cuts: list[int] = field(default_factory=list)  # where `work` has only a part of a prompt
    admits: bool = True
    rankers: list[Sequence] | None = None  # whose turn it is, once one has asked

    @property
    def longest(self) -> float:
        """The most tokens that may pass the prompts that were cut."""
        return len(self.work[self.cuts[-1]].sequence.tokens) / 2 if self.cuts else float("inf")


class Scheduler:
    """Every sequence must fit the pool alone. Then the first that runs always makes progress."""

    def __init__(self, plan: Plan, limiter: StepLimiter, tiers: Tiers | None = None) -> None:
        self.memory = memory = Memory(plan, tiers)
        self.cache, self.pool, self.states = memory.cache, memory.cache.pool, memory.states
        self.adapters = AdapterSlots(plan.config.adapter_slots)
        self.running: list[Sequence] = []  # in order
        self.preemptions = 0
        self._plan, self._most_running = plan, plan.most_running
        self._limiter = limiter
        self._waiting: list[Sequence] = []  # in order
        self._arrivals = itertools.count()
        self._hurried = False  # whether the last step was such a small one

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def add(self, requests: tuple[Request, ...]) -> list[Sequence]:
        """Queues a group."""
        group: deque[Sequence] = deque()
        for request in requests:
            # Choices share their prompt by hitting each other's blocks, prefix caching or not.
            namespace = None
            if self._plan.prefix_caching:
                namespace = request.namespace
            elif request.params.n > 1:
                namespace = f"request {next(self._arrivals)}"
            prompt = Prompt(request, namespace)
            priority = request.priority if self._plan.by_priority else 0
            for choice in range(request.params.n):
                group.append(Sequence(prompt, choice, priority, next(self._arrivals), group))
                bisect.insort(self._waiting, group[-1])
        self._promote(group)
        return list(group)

    def finish(self, sequence: Sequence) -> None:
        """Removes a sequence, running or waiting, and frees its blocks."""
        sequence.finished = True
        self._take_out(sequence)
        self.memory.release(sequence)
        sequence.forget()
        if sequence.leads:
            self._promote(sequence.group)

    def schedule(self, room: int = 1) -> list[Work]:
        """Plans one of `room` steps that may be submitted now, and counts it as computed."""
        self.memory.settle()
        if self._plan.config.adapter_slots:
            self.adapters.begin(each.request.adapter for each in self.running)
        hurried = [] if self._hurried else self._hurry()
        self._hurried = bool(hurried)
        if hurried:
            return hurried
        step = _Schedule(self._plan.max_num_batched_tokens)
        most_running, with_new = self._limits(room)
        running, waiting, work = self.running, self._waiting, step.work
        while step.budget >= 1:
            more = step.reached < len(running) and len(work) < most_running
            if (
                waiting
                and step.admits
                and len(work) < with_new
                and not (more and running[step.reached].rank <= waiting[0].rank)
            ):
                self._admit(step)
            elif more:
                step.reached += 1
                self._continue(step, running[step.reached - 1])
            else:
                break
        for index in step.cuts:
            self._extend(step, index)
        for sequence, _, stop in work if self._plan.draft_tokens else ():
            if sequence.draft and stop == len(sequence.tokens):
                weight = self._limiter.weight(sequence, 1)  # drafts get only what is left
                self.memory.fit_draft(sequence, int(step.budget / weight))
                step.budget -= len(sequence.draft) * weight
        return work

    def forget(self) -> None:
        """Nothing that is cached now will be hit."""
        self.memory.forget()

    def _limits(self, room: int) -> tuple[int, int]:
        """How many running sequences a step takes, and how many with those that it admits.

        Each stage of a pipeline is to have an equal step of its own to work on.
        """
        most, stages = self._most_running, self._plan.pipeline_parallel
        if stages == 1:
            return most, most
        idle = sum(not sequence.num_pending_tokens for sequence in self.running)
        most_running = min(-(-len(self.running) // stages), -(-idle // room))
        return most_running, -(-min(len(self.running) + self.waiting, most) // stages)

    def _continue(self, step: _Schedule, sequence: Sequence) -> None:
        if sequence.num_pending_tokens and not (
            sequence.runs_ahead and sequence.generated + 1 < sequence.request.max_tokens
        ):
            return
        start, size = sequence.num_computed_tokens, self._plan.block_size
        pending = len(sequence.tokens) + sequence.num_pending_tokens - start
        decodes = pending == 1 or self._repeats(sequence, pending)
        if sequence.request.logprob_token_ids and decodes and self._sits_out(step, sequence):
            return
        if pending > step.budget and not self._plan.chunked_prefill:
            return
        if sequence.request.adapter and not self.adapters.take(sequence.request.adapter):
            return
        if pending == 1 and 0 < start % size < size - 1:  # mostly, no block begins or ends
            step.budget -= self._weight(sequence, 1)
            sequence.num_computed_tokens += 1
            sequence.num_pending_tokens += 1
            step.work.append(Work(sequence, start, start + 1))
        elif decodes or len(sequence.tokens) <= step.longest:
            self._run(step, sequence, pending)

    def _repeats(self, sequence: Sequence, pending: int) -> bool:
        """Whether these are just the right part of a draft, which a recurrent model runs again."""
        return pending <= 1 + self._plan.draft_tokens and pending < sequence.generated

    def _sits_out(self, step: _Schedule, sequence: Sequence) -> bool:
        """The shortest answers go first. Followers pay by weight, and no step is left empty."""
        if not (sequence.leads and step.work):
            return False
        if step.rankers is None:
            rankers = (s for s in self.running if s.leads and s.request.logprob_token_ids)
            most = self._limiter.most_rankings
            step.rankers = heapq.nsmallest(most, rankers, lambda s: s.generated)
        return sequence not in step.rankers

    def _run(self, step: _Schedule, sequence: Sequence, pending: int) -> None:
        if sequence.request.adapter and not self.adapters.take(sequence.request.adapter):
            return
        weight = self._weight(sequence, pending)
        count, cost = pending, pending * weight
        if cost > step.budget and self._plan.chunked_prefill:
            cost = max(step.budget / 2, 1)
            count = min(max(int(cost / weight), min(int(cost), _LEAST_CHUNK)), pending)
        while sequence.num_computed_tokens + count > self.cache.room(sequence.block_tables):
            step.admits = False
            if self._preempt() is sequence:
                return
        if count < pending:
            step.cuts.append(len(step.work))
        # A leader's least chunk may be too heavy. The leaders behind it do not pay for that.
        step.budget -= min(cost, count * weight) if sequence.leads else count * weight
        step.work.append(
            Work(sequence, sequence.num_computed_tokens, self.memory.advance(sequence, count))
        )

    def _extend(self, step: _Schedule, index: int) -> None:
        """Gives a prompt that was cut what the others have left."""
        sequence, start, stop = step.work[index]
        pending = len(sequence.tokens) - stop
        weight = self._limiter.weight(sequence, pending)
        room = self.cache.room(sequence.block_tables) - stop
        if (count := min(pending, int(step.budget / weight), room)) > 0:
            step.budget -= count * weight
            step.work[index] = Work(sequence, start, self.memory.advance(sequence, count))

    def _weight(self, sequence: Sequence, pending: int) -> float:
        """No limit on a step's time slows a leader's answer."""
        decodes = pending == 1 or self._repeats(sequence, pending)
        return 1 if decodes and sequence.leads else self._limiter.weight(sequence, pending)

    def _hurry(self) -> list[Work]:
        step = _Schedule(self._plan.max_num_batched_tokens / 2)
        briefs = (s for s in self._leaders() if s.request.max_tokens == len(s.group) == 1)
        for sequence in sorted(briefs, key=_length):
            cost = _length(sequence) * self._limiter.weight(sequence, _length(sequence))
            if cost > step.budget or not self._start(step, sequence):
                break
            self._run(step, sequence, len(sequence.tokens) - sequence.num_computed_tokens)
        return step.work

    def _admit(self, step: _Schedule) -> None:
        sequence: Sequence | None = self._waiting[0]
        if step.cuts:
            sequence = min(self._leaders(), key=_length, default=None)
        if sequence and _length(sequence) <= step.longest and self._start(step, sequence):
            step.reached += 1
            self._run(step, sequence, len(sequence.tokens) - sequence.num_computed_tokens)
        else:
            step.admits = False

    def _leaders(self) -> Iterator[Sequence]:
        """Those that wait, and have the best priority of all that do."""
        first = itertools.islice(self._waiting, _MOST_PASSED)
        return itertools.takewhile(lambda s: s.leads and s.rank == self._waiting[0].rank, first)

    def _start(self, step: _Schedule, sequence: Sequence) -> bool:
        """Moves a sequence to the running ones, if need be in the place of some of worse rank."""
        running, memory = self.running, self.memory
        kept = max(bisect.bisect(running, sequence.rank, key=lambda each: each.rank), step.reached)
        # Tokens are pending if it was preempted while its step was in flight.
        if sequence.num_pending_tokens or kept >= self._most_running:
            return False
        if not (hit := memory.find(sequence, displaces=len(running) == self._most_running)):
            return False
        if not self._plan.chunked_prefill and len(sequence.tokens) - hit.tokens > step.budget:
            return False
        # All of its tokens must fit, not just this chunk, or it would soon be preempted.
        if not memory.fits(sequence, hit, running[:kept] if kept < len(running) else None):
            return False
        needed = self.cache.blocks_to_finish(hit.tables, len(sequence.tokens))
        self.pool.share(held(hit.tables))
        while needed > self.pool.free or len(running) == self._most_running:
            self._preempt()
        self._take_out(sequence)
        bisect.insort(running, sequence)
        memory.start(sequence, hit)
        return True

    def _preempt(self) -> Sequence:
        victim = self.running.pop()
        self.memory.release(victim)
        bisect.insort(self._waiting, victim)
        self.preemptions += 1
        return victim

    def _promote(self, group: deque[Sequence]) -> None:
        while group and group[0].finished:
            group.popleft()
        if group:
            queue = self._take_out(leader := group[0])
            leader.rank = (leader.rank[0], False)
            bisect.insort(queue, leader)

    def _take_out(self, sequence: Sequence) -> list[Sequence]:
        """Returns the list that it was in."""
        queue = self.running if sequence.block_tables else self._waiting
        del queue[bisect.bisect_left(queue, sequence)]
        return queue


def _length(sequence: Sequence) -> int:
    return len(sequence.request.prompt)
