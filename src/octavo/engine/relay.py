"""Runs an `EngineClient` in a thread of its own, so that any event loop may use it, or several."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any, TypeVar

from octavo.console import log
from octavo.engine.client import EngineClient
from octavo.engine.stream import AnyStream
from octavo.spec.adapters import Adapter
from octavo.spec.errors import OctavoError, first_line
from octavo.spec.request import Event, Grammar, Request
from octavo.spec.sampling import SamplingParams

T = TypeVar("T")

_OF_THE_FRONTEND = {"stop", "bad_words", "structured_outputs"}  # parameters that no engine reads


class Relay:
    """Brings each event to its stream. It is made once the engine is ready, and owns the client."""

    def __init__(self, client: EngineClient) -> None:
        self.failure: str | None = None  # why the engine is gone
        self._client = client
        self._process = os.getpid()
        self._open: dict[str, AnyStream] = {}  # only the thread touches it
        self._lock = threading.Lock()  # no work is handed to the thread after a failure
        self._loop = asyncio.new_event_loop()
        ready: Future[None] = Future()
        self._task = self._loop.create_task(self._relay(ready))
        self._thread = threading.Thread(target=self._run, name="octavo-relay", daemon=True)
        self._thread.start()
        try:
            ready.result()
        except BaseException:
            self.close()
            raise

    def check(self) -> None:
        if os.getpid() != self._process:
            raise OctavoError("this AsyncLLM belongs to the parent process. Make a new one here.")
        if self.failure:
            raise OctavoError(f"{self.failure} Make a new AsyncLLM.")

    async def hold(self, adapter: Adapter) -> Adapter:
        """As the client's. If the engine is gone, `add` says so."""
        return await self._ask(lambda: self._client.hold(adapter), adapter)

    def add(self, stream: AnyStream, adapter: Adapter | None) -> None:
        if not self._call(self._add, stream, adapter):
            self.check()

    def drop(self, stream: AnyStream) -> None:
        """Frees whatever the request still has in the engine."""
        self._call(self._drop, stream)

    def reset_prefix_cache(self) -> None:
        self._call(self._client.reset_prefix_cache)

    async def responds(self) -> bool:
        """Whether the engine is there, and not stuck."""
        return await self._ask(self._client.responds, False)

    def close(self) -> None:
        if os.getpid() == self._process:  # a fork leaves its parent's engine alone
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._task.cancel)
            if threading.current_thread() is not self._thread:  # where a collection may run
                self._thread.join()

    def _call(self, work: Callable[..., Any], *arguments: Any) -> bool:
        with self._lock:
            if not self.failure:
                self._loop.call_soon_threadsafe(work, *arguments)
            return not self.failure

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(asyncio.wait([self._task]))

    async def _relay(self, ready: Future[None]) -> None:
        failure = "the engine has been shut down."
        try:
            await self._client.connect()
            ready.set_result(None)
            async for step in self._client.steps():
                for event in step.events:
                    self._deliver(event)
            failure = self._client.fate()
        except Exception as error:
            failure = f"the link to the engine broke: {first_line(error)}."
            if not ready.done():
                ready.set_exception(error)
        finally:
            with self._lock:
                self.failure = failure
            self._client.close()
            await asyncio.sleep(0)  # for the work that was handed over before
            for stream in self._open.values():
                stream.fail(OctavoError(f"{failure} Make a new AsyncLLM."))

    async def _ask(self, work: Callable[[], Awaitable[T]], if_gone: T) -> T:
        async def answer() -> T:
            with suppress(asyncio.CancelledError):  # as the loop closes
                return await work()
            return if_gone

        with self._lock:
            if self.failure:
                return if_gone
            future = asyncio.run_coroutine_threadsafe(answer(), self._loop)
        return await asyncio.wrap_future(future)

    def _add(self, stream: AnyStream, adapter: Adapter | None) -> None:
        self._open[stream.request.id] = stream
        self._client.add([_portable(stream.request)], adapter)

    def _drop(self, stream: AnyStream) -> None:
        if self._open.pop(stream.request.id, None):
            self._client.abort([stream.request.id])

    def _deliver(self, event: Event) -> None:
        if (stream := self._open.get(event.request_id)) is None:
            return
        try:
            if stream.update(event):
                self._client.abort([event.request_id], event.choice)
        except Exception:
            log.exception("A reply failed")
            stream.fail(OctavoError("the answer could not be decoded. See the log."))
        if stream.over:
            self._drop(stream)


def _portable(request: Request) -> Request:
    """Without the program's own classes, such as enums, which the engine could not import."""
    names = {each.name for each in fields(SamplingParams)} - _OF_THE_FRONTEND
    params = SamplingParams(**{name: getattr(request.params, name) for name in names})
    plain = str.__str__  # where `str` would give an enum's name
    # The engine's process compiles its own grammar.
    grammar = request.grammar and Grammar(
        plain(request.grammar.source), None, request.grammar.thinking
    )
    pooling = request.pooling and request.pooling._replace(task=plain(request.pooling.task))
    salt = plain(request.cache_salt)
    return replace(request, params=params, grammar=grammar, pooling=pooling, cache_salt=salt)
