"""Sends requests to the engine, and brings each of its events to the reply that waits for it."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from octavo.console import log
from octavo.engine.client import EngineClient
from octavo.server import limits
from octavo.server.errors import ApiError
from octavo.server.metrics import Metrics
from octavo.spec.errors import RequestError
from octavo.spec.request import Event, Request
from octavo.text.reply import Reply


class Job:
    """The replies of one API request. Nothing queues here: a slow reader gets larger pieces."""

    def __init__(self, replies: list[Reply], stream: bool, arrived: float) -> None:
        self.replies = replies
        self.stream = stream
        self.arrived = arrived
        self.unfinished = self.choices = sum(reply.request.params.n for reply in replies)
        self.prompt_tokens = sum(r.request.params.n * len(r.request.prompt) for r in replies)
        self.grown: dict[int, None] = {}  # the choices that have news, in order
        self.unread: int | None = None  # counts tokens while the reader is held up
        self.logprobs = 0  # that are held until its end
        self.error: RequestError | None = None
        self.changed = asyncio.Event()

    async def wait(self) -> list[int]:
        """The choices that grew since the last call. Unless streamed, it waits for the end."""
        self.unread = None
        await self.changed.wait()
        self.changed.clear()
        if self.error:
            raise self.error
        grown, self.grown, self.unread = list(self.grown), {}, 0
        return grown


@dataclass(slots=True)
class _Open:
    job: Job
    reply: Reply
    offset: int  # of its choices among the job's
    started: float = 0.0
    first_token: dict[int, float] = field(default_factory=dict)
    last_token: dict[int, float] = field(default_factory=dict)


class Dispatcher:
    def __init__(self, engine: EngineClient, metrics: Metrics) -> None:
        self.failure: str | None = None  # why the engine is gone
        self._engine = engine
        self._metrics = metrics
        self._open: dict[str, _Open] = {}
        self._choices = self._prompt_tokens = 0

    async def healthy(self) -> bool:
        return not self.failure and await self._engine.responds()

    def check_room(self, choices: int, prompt_tokens: int = 0) -> None:
        if self.failure:
            raise ApiError(503, self.failure)
        if prompt_tokens > limits.OPEN_PROMPT_TOKENS:
            raise RequestError(
                f"the prompts, times n, exceed {limits.OPEN_PROMPT_TOKENS} tokens. Send fewer.", "n"
            )
        if (
            self._choices + choices > limits.OPEN_CHOICES
            or self._prompt_tokens + prompt_tokens > limits.OPEN_PROMPT_TOKENS
        ):
            raise ApiError(429, f"the queue is full, at {self._choices} choices. Try again later.")

    @contextmanager
    def running(self, job: Job) -> Iterator[None]:
        """Whatever of the job is unfinished at the end is aborted."""
        self.check_room(job.choices, job.prompt_tokens)
        try:
            for index, reply in enumerate(job.replies):
                request = reply.request
                self._open[request.id] = _Open(job, reply, index * request.params.n)
                self._count(request, 1)
                self._engine.add(request)
            yield
        finally:
            self._abort(job)

    def fail(self, job: Job, error: RequestError) -> None:
        job.error = job.error or error
        job.changed.set()
        self._abort(job)

    async def run(self) -> None:
        """Returns when the engine is gone, with every open job failed."""
        async for step in self._engine.steps():
            now = time.monotonic()
            for request_id in step.started:
                if entry := self._open.get(request_id):
                    entry.started = step.began
                    self._metrics.queue.observe(step.began - entry.job.arrived)
            delivered = sum(self._deliver(event, now) for event in step.events)
            self._metrics.count_step(delivered, step.load)
        self.failure = self._engine.fate()
        for job in {entry.job for entry in self._open.values()}:
            self.fail(job, ApiError(503, self.failure))

    def _deliver(self, event: Event, now: float) -> bool:
        # The engine may be a step ahead of an abort.
        entry = self._open.get(event.request_id)
        if entry is None or entry.reply.output.outputs[event.choice].finished():
            return False
        job, reply = entry.job, entry.reply
        try:
            reply.update(event)
        except Exception:
            log.exception("A reply failed")
            self.fail(job, ApiError(500, "the server could not decode the answer. See its log."))
            return False
        self._measure(entry, event, now)
        if event.finish_reason == "error":
            self._metrics.corrupted.inc(event.not_finite)
            self.fail(job, _no_token(reply.request, event.not_finite))
            return False
        if reply.output.outputs[event.choice].finished():
            job.unfinished -= 1
            if not event.finish_reason:  # a stop string
                self._engine.abort(event.request_id, event.choice)
            if reply.output.finished:
                del self._open[event.request_id]
                self._count(reply.request, -1)
        if job.stream or not job.unfinished:
            job.grown[entry.offset + event.choice] = None
            job.changed.set()
        self._bound(job, event)
        return True

    def _bound(self, job: Job, event: Event) -> None:
        """Fails a job whose answer takes too much memory."""
        if job.unread is not None:
            job.unread += 1 + len(event.picked.top)
            if job.unread > limits.UNREAD_TOKENS:
                self.fail(job, ApiError(408, "the client stopped reading the stream."))
        job.logprobs += sum(1 + len(each.top) for each in event.prompt_scores or ())
        if event.picked.rank and not job.stream:
            job.logprobs += 1 + len(event.picked.top)
        if job.logprobs > limits.HELD_LOGPROBS:
            problem = (
                f"the answer holds more than {limits.HELD_LOGPROBS} logprobs. Split the request."
            )
            self.fail(job, RequestError(problem, "logprobs"))

    def _measure(self, entry: _Open, event: Event, now: float) -> None:
        metrics, prompt, index = self._metrics, entry.reply.request.prompt, event.choice
        if index in entry.last_token:
            metrics.inter_token.observe(now - entry.last_token[index])
        else:
            if not entry.first_token:
                metrics.count_prompt(len(prompt), event.cached_tokens)
                metrics.prefill.observe(now - entry.started)
            entry.first_token[index] = now
            metrics.first_token.observe(now - entry.job.arrived)
        entry.last_token[index] = now
        choice = entry.reply.output.outputs[index]
        if choice.finish_reason:
            metrics.ended[choice.finish_reason].inc()
            metrics.latency.observe(now - entry.job.arrived)
            metrics.decode.observe(now - entry.first_token[index])
            metrics.prompt_length.observe(len(prompt))
            metrics.answer_length.observe(len(choice.token_ids))

    def _abort(self, job: Job) -> None:
        for reply in job.replies:
            if self._open.pop(reply.request.id, None):
                self._count(reply.request, -1)
                self._engine.abort(reply.request.id)
                unfinished = sum(not choice.finished() for choice in reply.output.outputs)
                self._metrics.ended["abort"].inc(unfinished)

    def _count(self, request: Request, sign: int) -> None:
        self._choices += sign * request.params.n
        self._prompt_tokens += sign * request.params.n * len(request.prompt)


def _no_token(request: Request, not_finite: bool) -> RequestError:
    bans = {
        "structured_outputs": request.grammar,
        "allowed_token_ids": request.params.allowed_token_ids,
        "bad_words": request.bad_words,
    }
    if not not_finite and (names := [name for name, given in bans.items() if given]):
        return RequestError(
            f"no token could go on with the answer under {' and '.join(names)}. Allow more.",
            names[0],
        )
    return ApiError(500, "the model's logits are not finite. Serve it with --dtype float32.")
