"""Joins the scheduler to a back end."""

import gc
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, cast

from octavo.engine.batching import make_batch, request_logits
from octavo.engine.masks import Masks
from octavo.engine.sampling_state import SamplingState, allows_any
from octavo.engine.speculator import Speculator
from octavo.kv_cache.tiers import Tiers
from octavo.scheduling.scheduler import Scheduler, Work
from octavo.scheduling.sequence import Sequence
from octavo.scheduling.step_limiter import StepLimiter
from octavo.spec.batch import (
    NO_OUTPUT,
    NO_TOKEN,
    Backend,
    Batch,
    LogitsRequest,
    Remote,
    SamplerOutput,
    SamplingMetadata,
)
from octavo.spec.errors import RankError
from octavo.spec.plan import Plan
from octavo.spec.request import Event, Request
from octavo.spec.speculation import Acceptance
from octavo.speculation.model import DraftModel

if TYPE_CHECKING:
    from octavo.kv_cache.disk import Disk

_Row = tuple[Sequence, LogitsRequest, SamplerOutput]


class _Flight(NamedTuple):
    """A step that has been submitted."""

    collect: Callable[[], list[Event]]  # waits for it
    work: float  # as the limiter counts it


class Engine:
    def __init__(
        self,
        plan: Plan,
        backend: Backend,
        drafter: DraftModel | None = None,
        disk: "Disk | None" = None,
    ) -> None:
        self.tiers = Tiers(plan, backend, disk) if disk or plan.offload_bytes else None
        self.plan = plan
        self.backend = backend
        self._limiter = StepLimiter(plan)
        self.acceptance = Acceptance(per_position=[0] * plan.draft_tokens)
        self._drafter = drafter
        self._overlaps = backend.overlaps and plan.pipeline_parallel == 1
        self._depth = 2 if self._overlaps else plan.pipeline_parallel
        self._idle = False  # whether the last step found nothing to run
        self.reset()

    @property
    def busy(self) -> bool:
        return bool(self._open or self._flights or (self.tiers and self.tiers.busy))

    def limit_step_time(self, seconds: float) -> None:
        """From now on, a new request is to wait about so long for the steps in flight."""
        self._limiter.limit(seconds / self._depth)

    def add(self, *requests: Request) -> None:
        """Queues a group: the requests of one client, which takes turns with the others."""
        states: dict[int, SamplingState] = {}
        for request in requests:
            if id(request.params) not in states:
                states[id(request.params)] = SamplingState(request, self.plan.config.vocab_size)
            self._sampling_states[request.id] = states[id(request.params)]
            self._open[request.id] = {}
        for sequence in self.scheduler.add(requests):
            name = sequence.request.id
            self._open[name][sequence.choice] = sequence
            blind = not (self.speculator or self._sampling_states[name].reads_tokens)
            sequence.runs_ahead = self._overlaps and blind

    def abort(self, request_id: str, choice: int | None = None) -> None:
        """Ends a request or one of its choices, if it has not ended yet."""
        choices = self._open.get(request_id, {})
        for index in list(reversed(choices)) if choice is None else [choice]:
            if index in choices:
                self._finish(choices[index])

    def save(self) -> None:
        """Ends all requests, and gives the disk what it is to have. Only between whole steps: one
        that was cut off has published blocks that it never wrote."""
        if self.tiers and self.tiers.disk:
            for request_id in list(self._open):
                self.abort(request_id)
            self.scheduler.memory.settle()
            with suppress(RankError):
                self.tiers.save_all()

    def close(self) -> None:
        """Writes what the disk was given, and ends the back end's processes. At any time."""
        try:
            if self.tiers and self.tiers.disk:
                self.tiers.disk.close()
        finally:
            if isinstance(self.backend, Remote):
                self.backend.close()

    def reset(self) -> None:
        """Drops every request and every cached prefix. Safe after a step was cut off anywhere."""
        self.scheduler = Scheduler(self.plan, self._limiter, self.tiers)
        if self._drafter:
            self._drafter.reset()
        settings = self.plan.speculation
        self.speculator = settings and Speculator(self.plan, settings, self._drafter)
        self._masks = self._new_masks()
        self._open: dict[str, dict[int, Sequence]] = {}  # each request's unfinished choices
        self._sampling_states: dict[str, SamplingState] = {}
        self._flights: deque[_Flight] = deque()
        self._drawn: dict[Sequence, SamplingState] = {}  # that may need a mask or a draft now

    def forget(self) -> None:
        """Later requests profit from nothing that earlier ones have left."""
        self.scheduler.forget()
        if self.speculator:
            self.speculator.forget()

    def step(self) -> list[Event]:
        """Submits as many steps as may be in flight, and waits for the oldest."""
        # A step's tuples form no cycles. Collections would keep them, and then walk all sequences.
        collecting = gc.isenabled()
        try:
            gc.disable()
            events = self._step()
            if self.tiers:
                self.scheduler.memory.settle()
                self.tiers.save()
            return events
        finally:
            if collecting:
                gc.enable()

    def _step(self) -> list[Event]:
        self._prepare()
        self._masks.collect(self._idle)
        if self.tiers:
            self.tiers.receive(self._idle)
        began = time.monotonic()
        while (room := self._depth - len(self._flights)) and (
            step := self.scheduler.schedule(room)
        ):
            self._load_adapters()
            work, batch = self._limiter.work(step), make_batch(step, self.scheduler)
            if self.tiers:  # after the batch, whose snapshots may evict others
                self.tiers.flush()
            self._flights.append(_Flight(self._submit(step, batch), work))
        self._idle = not self._flights
        if self._idle:
            return []
        collect, work = self._flights.popleft()
        events = collect()
        self._limiter.learn(work, time.monotonic() - began)
        return events

    def _prepare(self) -> None:
        """Drafts for the sequences that have just got a token, and asks for their masks."""
        drawn, self._drawn = self._drawn, {}
        if self.speculator and self.speculator.active(self.scheduler):
            ready = {s: state for s, state in drawn.items() if s.block_tables}
            self.speculator.propose(ready, max(len(self.scheduler.running), 1))
        for sequence, state in drawn.items():
            if sequence.request.grammar:
                self._masks.ask(sequence, state.grammar_states[sequence])

    def _new_masks(self) -> Masks:
        return Masks(self.speculator.constrain if self.speculator else None)

    def _load_adapters(self) -> None:
        loads = self.scheduler.adapters.loads
        while loads:
            slot, adapter = loads.popitem()
            self.backend.load_adapter(slot, adapter.factors)

    def _submit(self, step: list[Work], batch: Batch) -> Callable[[], list[Event]]:
        owners = request_logits(batch, step, self._sampling_states, self.plan.config.vocab_size)
        drafts = {sequence: sequence.draft for sequence, *_ in step if sequence.draft}

        def collect(outputs: list[SamplerOutput]) -> list[Event]:
            return self._collect(zip(owners, batch.logits_requests, outputs, strict=True), drafts)

        if self.speculator and self.speculator.active(self.scheduler):
            return self.speculator.submit(self.backend, step, batch, collect)
        handle = self.backend.submit(batch)
        return lambda: collect(handle())

    def _collect(self, rows: Iterator[_Row], drafts: dict[Sequence, list[int]]) -> list[Event]:
        events = []
        for sequence, wanted, sampled in rows:
            if sequence.finished:  # since the step was submitted
                continue
            if draft := drafts.get(sequence):
                own = [(sequence, wanted, sampled), *itertools.islice(rows, len(draft))]
                events += self._verify(sequence, draft, own)
            elif isinstance(wanted.target, SamplingMetadata):
                events.append(self._accept(sequence, wanted, sampled))
            elif sequence.prompt_scores is not None:
                sequence.prompt_scores.append(sampled)
        return events

    def _verify(self, sequence: Sequence, draft: list[int], rows: list[_Row]) -> list[Event]:
        """A row counts if every guess before it is what was drawn. No guess ends a sequence."""
        drawn = [sampled.token for *_, sampled in rows]
        accepted = next((at for at, guess in enumerate(draft) if guess != drawn[at]), len(draft))
        self.acceptance.count(len(draft), accepted)
        sequence.num_pending_tokens += accepted
        events = [self._accept(*row) for row in rows[:accepted]]
        self.scheduler.memory.keep_draft(sequence, accepted)
        return [*events, self._accept(*rows[accepted])]

    def _accept(self, sequence: Sequence, wanted: LogitsRequest, sampled: SamplerOutput) -> Event:
        reason = stop_token = problem = None
        scores, sequence.prompt_scores = sequence.prompt_scores, None
        if not_finite := scores is not None and scores.failed:
            sampled = NO_OUTPUT
        request, token = sequence.request, sampled.token
        if listed := request.logprob_token_ids:
            sampled = sampled._replace(top=[each for each in sampled.top if each[0] in listed])
        state = self._sampling_states[request.id]
        grammar_state = state.grammar_states.get(sequence)
        sequence.tokens.append(token)
        sequence.num_pending_tokens -= 1
        length = len(sequence.tokens)
        if token == NO_TOKEN:
            reason, problem = "error", grammar_state.problem if grammar_state else None
            metadata = cast(SamplingMetadata, wanted.target)
            not_finite = not_finite or allows_any(metadata, self.plan.config.vocab_size)
        elif token in state.eos:
            reason = "stop"
        elif token in state.stop_tokens:
            reason, stop_token = "stop", token
        elif length - len(request.prompt) == request.max_tokens:
            reason = "length"
        if reason:
            self._finish(sequence)
        elif grammar_state or self.speculator:
            self._drawn[sequence] = state
            if grammar_state:
                grammar_state.advance(token)
        elif sequence.num_computed_tokens == length and not length % self.plan.block_size:
            self.scheduler.memory.publish(sequence, length - 1)  # it has run ahead
        return Event(
            *(request.id, sequence.choice, sampled, reason, stop_token),
            *(sequence.cached_tokens or 0, scores, not_finite, problem),
            restored_tokens=sequence.restored_tokens,
        )

    def _finish(self, sequence: Sequence) -> None:
        self._drawn.pop(sequence, None)
        if self.speculator:
            self.speculator.finish(sequence)
        self.scheduler.finish(sequence)
        request_id = sequence.request.id
        self._sampling_states[request_id].grammar_states.pop(sequence, None)
        del self._open[request_id][sequence.choice]
        if not self._open[request_id]:
            del self._open[request_id], self._sampling_states[request_id]
        if not self._open:  # or it would keep their grammars until the next step
            self._masks = self._new_masks()
