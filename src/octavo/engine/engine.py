"""Joins the scheduler to a back end."""

import gc
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from octavo.engine.masks import Masks
from octavo.engine.sampling_state import SamplingState, allows_any
from octavo.scheduling.pace import Pace
from octavo.scheduling.scheduler import Scheduler, Work
from octavo.scheduling.sequence import Sequence
from octavo.spec.batch import (
    NO_TOKEN,
    Backend,
    Batch,
    LogitsRequest,
    Remote,
    SamplerOutput,
    SamplingMetadata,
    Segment,
)
from octavo.spec.plan import Plan
from octavo.spec.request import Event, Request
from octavo.spec.speculation import Acceptance


class _Flight(NamedTuple):
    """A step that has been submitted."""

    collect: Callable[[], list[Event]]  # waits for it
    work: float  # as the pace counts it


class Engine:
    def __init__(self, plan: Plan, backend: Backend) -> None:
        self.plan = plan
        self.backend = backend
        self._pace = Pace(plan)
        self.scheduler = Scheduler(plan, self._pace)
        self.acceptance = Acceptance()
        self._masks = Masks()
        self._open: dict[str, dict[int, Sequence]] = {}  # each request's unfinished choices
        self._sampling_states: dict[str, SamplingState] = {}
        self._overlaps = backend.overlaps and plan.pipeline_parallel == 1
        self._depth = 2 if self._overlaps else plan.pipeline_parallel
        self._flights: deque[_Flight] = deque()
        self._idle = False  # whether the last step found nothing to run

    @property
    def busy(self) -> bool:
        return bool(self._open or self._flights)

    def keep_pace(self, seconds: float) -> None:
        """From now on, a new request is to wait about so long for the steps in flight."""
        self._pace.keep(seconds / self._depth)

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
            sequence.runs_ahead = self._overlaps and not self._sampling_states[name].reads_tokens

    def abort(self, request_id: str, choice: int | None = None) -> None:
        """Ends a request or one of its choices, if it has not ended yet."""
        choices = self._open.get(request_id, {})
        for index in list(reversed(choices)) if choice is None else [choice]:
            if index in choices:
                self._finish(choices[index])

    def close(self) -> None:
        """Ends the back end's processes, if it has any."""
        if isinstance(self.backend, Remote):
            self.backend.close()

    def reset(self) -> None:
        """Drops every request and every cached prefix. Safe after a step was cut off anywhere."""
        self.scheduler = Scheduler(self.plan, self._pace)
        self._masks = Masks()
        self._open.clear()
        self._sampling_states.clear()
        self._flights.clear()

    def step(self) -> list[Event]:
        """Submits as many steps as may be in flight, and waits for the oldest."""
        # A step's tuples form no cycles. Collections would keep them, and then walk all sequences.
        collecting = gc.isenabled()
        try:
            gc.disable()
            return self._step()
        finally:
            if collecting:
                gc.enable()

    def _step(self) -> list[Event]:
        self._masks.collect(self._idle)
        began = time.monotonic()
        while (room := self._depth - len(self._flights)) and (
            step := self.scheduler.schedule(room)
        ):
            work = self._pace.work(step)
            self._flights.append(_Flight(self._submit(step, self._batch(step)), work))
        self._idle = not self._flights
        if self._idle:
            return []
        collect, work = self._flights.popleft()
        events = collect()
        self._pace.learn(work, time.monotonic() - began)
        return events

    def _batch(self, step: list[Work]) -> Batch:
        """With no requests for logits yet. Its adapters are loaded."""
        batch = Batch()
        for sequence, start, stop in step:
            if stop > len(sequence.tokens):
                batch.carried.append((len(batch.tokens), sequence.logits_index))
                batch.tokens.append(0)
            else:
                batch.tokens += sequence.tokens[start:stop]
            batch.segments.append(Segment(start, stop - start, sequence.block_tables))
        if states := self.scheduler.states:
            batch.states = [states.slots(*each) for each in step]
        if self.plan.config.adapter_slots:
            adapters = self.scheduler.adapters
            while adapters.loads:
                slot, adapter = adapters.loads.popitem()
                self.backend.load_adapter(slot, adapter.factors)
            if any(sequence.request.adapter for sequence, *_ in step):
                batch.adapters = [adapters.slot(sequence.request.adapter) for sequence, *_ in step]
        return batch

    def _collect(
        self, owners: list[Sequence], requests: list[LogitsRequest], outputs: list[SamplerOutput]
    ) -> list[Event]:
        events = []
        for sequence, wanted, sampled in zip(owners, requests, outputs, strict=True):
            if sequence.finished:  # since the step was submitted
                continue
            if isinstance(wanted.target, SamplingMetadata):
                events.append(self._accept(sequence, wanted.target, sampled))
            elif sequence.prompt_scores is not None:
                sequence.prompt_scores.append(sampled)
        return events

    def _submit(self, step: list[Work], batch: Batch) -> Callable[[], list[Event]]:
        rows, logits_requests = 0, batch.logits_requests
        owners: list[Sequence] = []
        for sequence, start, stop in step:
            request, tokens = sequence.request, sequence.tokens
            offset = rows - start  # from a position to its row
            rows += stop - start
            if sequence.scoring:
                positions = range(sequence.scored, min(stop, len(request.prompt) - 1))
                count = self._top(request.params.prompt_logprobs)
                logits_requests += (
                    LogitsRequest(offset + at, tokens[at + 1], count) for at in positions
                )
                owners += [sequence] * len(positions)
                sequence.scored += len(positions)
            if stop >= len(tokens):
                sequence.logits_index = len(logits_requests)
                metadata = self._sampling_states[request.id].metadata(sequence, stop)
                count = self._top(-1 if request.logprob_token_ids else request.params.logprobs)
                logits_requests.append(LogitsRequest(offset + stop - 1, metadata, count))
                owners.append(sequence)
        handle = self.backend.submit(batch)
        return lambda: self._collect(owners, logits_requests, handle())

    def _top(self, count: int | None) -> int | None:
        vocab_size = self.plan.config.vocab_size
        return count if count is None or 0 <= count < vocab_size else vocab_size

    def _accept(
        self, sequence: Sequence, metadata: SamplingMetadata, sampled: SamplerOutput
    ) -> Event:
        reason = stop_token = problem = None
        scores, sequence.prompt_scores = sequence.prompt_scores, None
        if not_finite := scores is not None and scores.failed:
            sampled = SamplerOutput(NO_TOKEN, 0.0, 0, [])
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
            not_finite = not_finite or allows_any(metadata, self.plan.config.vocab_size)
        elif token in state.eos:
            reason = "stop"
        elif token in state.stop_tokens:
            reason, stop_token = "stop", token
        elif length - len(request.prompt) == request.max_tokens:
            reason = "length"
        if reason:
            self._finish(sequence)
        elif grammar_state:
            grammar_state.advance(token)
            self._masks.ask(sequence, grammar_state)
        elif sequence.num_computed_tokens == length and not length % self.plan.block_size:
            self.scheduler.publish_ahead(sequence)
        choice, cached = sequence.choice, sequence.cached_tokens or 0
        return Event(
            request.id, choice, sampled, reason, stop_token, cached, scores, not_finite, problem
        )

    def _finish(self, sequence: Sequence) -> None:
        self.scheduler.finish(sequence)
        request_id = sequence.request.id
        self._sampling_states[request_id].grammar_states.pop(sequence, None)
        del self._open[request_id][sequence.choice]
        if not self._open[request_id]:
            del self._open[request_id], self._sampling_states[request_id]
        if not self._open:  # or it would keep their grammars until the next step
            self._masks = Masks()
