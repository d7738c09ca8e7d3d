"""Sends requests to the engine, and brings each of its events to the job that waits for it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from octavo.console import log
from octavo.engine.client import EngineClient
from octavo.server.core import limits
from octavo.server.core.errors import ApiError
from octavo.server.core.job import Job
from octavo.server.core.metrics import Metrics
from octavo.spec.errors import RequestError
from octavo.spec.request import Event, Request


@dataclass(slots=True)
class _Open:
    job: Job
    prompt: int  # among the job's
    arrived: float
    started: float = 0.0
    longest: int = 0  # tokens of the choices that have ended
    ended: set[int] = field(default_factory=set)
    first_token: dict[int, float] = field(default_factory=dict)
    last_token: dict[int, float] = field(default_factory=dict)

    @property
    def request(self) -> Request:
        return self.job.requests[self.prompt]


class Dispatcher:
    def __init__(self, engine: EngineClient, metrics: Metrics) -> None:
        self.failure: str | None = None  # why the engine is gone
        self._engine = engine
        self._metrics = metrics
        self._open: dict[str, _Open] = {}
        self._choices = 0
        self.jobs = 0  # that are running or waiting
        metrics.adapters = self.adapters

    async def healthy(self) -> bool:
        return not self.failure and await self._engine.responds()

    def adapters(self) -> tuple[list[str], list[str]]:
        """The names of those that running requests have, and of those that waiting ones have."""
        named = [entry for entry in self._open.values() if entry.job.adapter]
        running = {entry.job.adapter_name for entry in named if entry.started}
        waiting = {entry.job.adapter_name for entry in named if not entry.started}
        return sorted(running), sorted(waiting)

    def reset_prefix_cache(self) -> None:
        self._engine.reset_prefix_cache()

    @contextmanager
    def running(self, job: Job, arrived: float) -> Iterator[None]:
        """Whatever of the job is unfinished at the end is aborted."""
        if self.failure:
            raise ApiError(503, self.failure)
        brief = job.choices == job.requests[0].max_tokens == 1  # it goes past the queue
        if self._choices + job.choices > limits.OPEN_CHOICES and not brief:
            raise ApiError(429, f"the queue is full, at {self._choices} choices. Try again later.")
        try:
            self.jobs += 1
            self._choices += job.choices
            for index, request in enumerate(job.requests):
                self._open[request.id] = _Open(job, index, arrived)
            self._engine.add(job.requests, job.adapter)
            yield
        finally:
            self.jobs -= 1
            self._abort(job)

    def fail(self, job: Job, error: RequestError) -> None:
        job.fail(error)
        self._abort(job)

    def fail_all(self, why: str) -> None:
        for job in {entry.job for entry in self._open.values()}:
            self.fail(job, ApiError(503, why))

    async def run(self) -> None:
        """Returns when the engine is gone, with every open job failed."""
        async for step in self._engine.steps():
            now = time.monotonic()
            for request_id in step.started:
                if entry := self._open.get(request_id):
                    entry.started = step.began
                    self._metrics.queue.observe(step.began - entry.arrived)
            delivered = sum(self._deliver(event, now) for event in step.events)
            self._metrics.count_step(delivered, step.load)
            self._metrics.count_drafts(step.acceptance)
        self.failure = self._engine.fate()
        self.fail_all(self.failure)

    def _deliver(self, event: Event, now: float) -> bool:
        # The engine may be some tokens ahead of a stop string, or of an abort.
        entry = self._open.get(event.request_id)
        if entry is None or event.choice in entry.ended:
            return False
        job, request = entry.job, entry.request
        try:
            reason, tokens = job.update(entry.prompt, event)
        except RequestError as error:
            self.fail(job, error.with_traceback(None))  # whose frames would keep the job alive
            return False
        except Exception:
            log.exception("A reply failed")
            self.fail(job, ApiError(500, "the server could not decode the answer. See its log."))
            return False
        self._measure(entry, event, now)
        if reason:
            self._finish(entry, event.choice, reason, tokens, now)
            if not event.finish_reason:  # a stop string
                self._engine.abort([request.id], event.choice)
        if event.finish_reason == "error":
            self._metrics.corrupted.inc(event.not_finite)
            self.fail(job, _no_token(request, event))
        return event.finish_reason != "error" and not request.pooling

    def _measure(self, entry: _Open, event: Event, now: float) -> None:
        metrics, index = self._metrics, event.choice
        if index in entry.last_token:
            metrics.inter_token.observe(now - entry.last_token[index])
        else:
            if not entry.first_token:
                tokens = len(entry.request.prompt)
                metrics.count_prompt(tokens, event.cached_tokens, event.restored_tokens)
                metrics.prefill.observe(now - entry.started)
            entry.first_token[index] = now
            metrics.first_token.observe(now - entry.arrived)
        entry.last_token[index] = now

    def _finish(self, entry: _Open, choice: int, reason: str, tokens: int, now: float) -> None:
        metrics, request = self._metrics, entry.request
        metrics.ended[reason].inc()
        metrics.latency.observe(now - entry.arrived)
        metrics.inference.observe(now - entry.started)
        metrics.decode.observe(decoding := now - entry.first_token[choice])
        if tokens > 1:
            metrics.per_token.observe(decoding / (tokens - 1))
        metrics.prompt_length.observe(len(request.prompt))
        metrics.answer_length.observe(tokens)
        entry.ended.add(choice)
        entry.longest = max(entry.longest, tokens)
        if len(entry.ended) == request.params.n:
            metrics.longest_answer.observe(entry.longest)
            metrics.choices.observe(request.params.n)
            metrics.max_tokens.observe(request.max_tokens)
            del self._open[request.id]
            self._choices -= request.params.n

    def _abort(self, job: Job) -> None:
        entries = [self._open.pop(each.id) for each in job.requests if each.id in self._open]
        if entries:
            choices = len(entries) * job.rules.params.n
            self._choices -= choices
            self._engine.abort([entry.request.id for entry in entries])
            self._metrics.ended["abort"].inc(choices - sum(len(each.ended) for each in entries))


def _no_token(request: Request, event: Event) -> RequestError:
    if event.problem:
        return RequestError(event.problem, "structured_outputs")
    bans = {
        "structured_outputs": request.grammar,
        "allowed_token_ids": request.params.allowed_token_ids,
        "bad_words": request.bad_words,
    }
    if not event.not_finite and (names := [name for name, given in bans.items() if given]):
        return RequestError(
            f"no token could go on with the answer under {' and '.join(names)}. Allow more.",
            names[0],
        )
    what = "results" if request.pooling else "logits"
    return ApiError(500, f"the model's {what} are not finite. Serve it with --dtype float32.")
