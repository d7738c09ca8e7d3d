"""One request of `AsyncLLM`, between the thread that fills it and the task that reads it."""

import asyncio
import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace

from octavo.engine.offline_pooling import Pooled, output_of
from octavo.frontend.output_processor import OutputProcessor
from octavo.spec.errors import OctavoError, RequestError
from octavo.spec.outputs import CompletionOutput, RequestOutput
from octavo.spec.request import Event, Request
from octavo.spec.sampling import RequestOutputKind


class Stream:
    """Nothing queues here: a slow reader gets larger pieces. Make it in the reader's loop."""

    def __init__(self, processor: OutputProcessor) -> None:
        self.request = processor.request
        self._processor = processor
        self._output = processor.output
        self._kind = self.request.params.output_kind
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._lock = threading.Lock()
        self._woken = False  # and not yet read
        self._grown: set[int] = set()
        self._taken: dict[int, tuple[int, int]] = {}  # characters and tokens, by choice
        self._error: OctavoError | None = None

    @property
    def over(self) -> bool:
        return self._output.finished or self._error is not None

    def update(self, event: Event) -> bool:
        """Returns whether a stop string has ended the choice, which the engine does not know."""
        with self._lock:
            choice = self._output.outputs[event.choice]
            if self.over or choice.finished():  # the engine may be a step ahead of an abort
                return False
            if event.problem:
                self._error = RequestError(event.problem, "structured_outputs")
                self._wake()
                return False
            self._processor.update(event)
            self._grown.add(event.choice)
            if self.over or self._kind is not RequestOutputKind.FINAL_ONLY:
                self._wake()
            return choice.finished() and not event.finish_reason

    def abort(self) -> None:
        with self._lock:
            for choice in self._output.outputs:
                if not choice.finished():
                    choice.finish_reason = "abort"
                    self._grown.add(choice.index)
            self._output.finished = True
            self._wake()

    def fail(self, error: OctavoError) -> None:
        with self._lock:
            if not self.over:
                self._error = error
                self._wake()

    async def take(self) -> RequestOutput:
        """A copy that later tokens leave alone."""
        await self._changed.wait()
        self._changed.clear()
        with self._lock:
            if self._error:
                raise self._error
            output, grown, self._grown, self._woken = self._output, self._grown, set(), False
            if self._kind is not RequestOutputKind.DELTA:
                return replace(output, outputs=[_since(each, 0, 0) for each in output.outputs])
            delta = replace(output, outputs=[self._delta(index) for index in sorted(grown)])
            output.prompt_logprobs = None  # they are given once
            return delta

    def _delta(self, index: int) -> CompletionOutput:
        choice, before = self._output.outputs[index], self._taken.get(index, (0, 0))
        self._taken[index] = len(choice.text), len(choice.token_ids)
        return _since(choice, *before)

    def _wake(self) -> None:
        if not self._woken:
            self._woken = True
            with suppress(RuntimeError):  # the reader's loop is closed
                self._loop.call_soon_threadsafe(self._changed.set)


class PoolingStream:
    """It has one output."""

    def __init__(self, request: Request, request_id: str) -> None:
        self.request = request
        self._request_id = request_id
        self._event: Future[Event] = Future()

    @property
    def over(self) -> bool:
        return self._event.done()

    def update(self, event: Event) -> bool:
        with suppress(InvalidStateError):  # it has been aborted
            self._event.set_result(event)
        return False

    def abort(self) -> None:
        self.fail(OctavoError("the request was aborted, so it has no result."))

    def fail(self, error: OctavoError) -> None:
        with suppress(InvalidStateError):
            self._event.set_exception(error)

    async def take(self) -> Pooled:
        event = await asyncio.wrap_future(self._event)
        return replace(output_of(self.request, event), request_id=self._request_id)


AnyStream = Stream | PoolingStream


def _since(choice: CompletionOutput, characters: int, tokens: int) -> CompletionOutput:
    logprobs = None if choice.logprobs is None else choice.logprobs[tokens:]
    text, token_ids = choice.text[characters:], choice.token_ids[tokens:]
    return replace(choice, text=text, token_ids=token_ids, logprobs=logprobs)
