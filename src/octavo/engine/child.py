"""The engine's process in a server. It lives exactly as long as its socket stays open."""

import gc
import os
import queue
import signal
import socket
import sys
import threading
import time
import traceback
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

from octavo import grammars
from octavo.engine import wire
from octavo.engine.engine import Engine
from octavo.engine.start import start_engine
from octavo.spec.adapters import Adapter, Factors
from octavo.spec.batch import NO_OUTPUT, Remote
from octavo.spec.errors import OctavoError, RankError, first_line
from octavo.spec.request import Event, Grammar, Request

# A one-token request waits for one step, which takes twice as long if the server is busy too.
_STEP_SECONDS = 0.3
_SAVE_SECONDS = 25  # for the step to end and the disk to be written, once the server has gone
_POLL_SECONDS = 0.02  # for room in the disk's queue
_SHORT_GRAMMAR = 2**13  # characters; a longer one compiles in threads that those never wait for


class _Compiled(NamedTuple):
    requests: list[Request]
    result: Future[Grammar]


class _HangUp(NamedTuple):
    """The server has gone."""


class _Link:
    """Reads in a thread of its own, so that it notices the server's end even within a step."""

    def __init__(self, connection: socket.socket) -> None:
        self.inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.step_began: float | None = None
        self.engine: Engine | None = None
        self._connection = connection
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, wire.BUFFER_BYTES)
        self._sending = threading.Lock()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: Any) -> None:
        with suppress(OSError), self._sending:  # `_listen` notices that too
            self._connection.sendall(wire.pack(message))

    def leave(self, status: int) -> NoReturn:
        try:
            if self.engine:
                self.engine.close()
        finally:
            os._exit(status)  # without waiting for a step, or for a thread that compiles

    def _listen(self) -> None:
        try:
            stream = self._connection.makefile("rb")
            while (message := wire.receive(stream)) is not None:
                if isinstance(message, wire.Ping):
                    began = self.step_began
                    self.send(wire.Ping(time.monotonic() - began if began else 0.0))
                else:
                    self.inbox.put(message)
        except BaseException:
            traceback.print_exc()
            self.leave(1)
        if self.engine and self.engine.plan.disk_bytes:
            self.inbox.put(_HangUp())
            time.sleep(_SAVE_SECONDS)
        self.leave(0)


class _Loop:
    def __init__(self, link: _Link, engine: Engine, compiler: grammars.Compiler | None) -> None:
        self._link = link
        self._engine = engine
        self._compiler = compiler
        self._threads = {short: ThreadPoolExecutor(2) for short in (False, True)}
        self._unstarted: set[str] = set()  # compiling or waiting
        self._adapters: defaultdict[bytes, dict[str, Factors]] = defaultdict(dict)
        self._failures: list[Event] = []

    def run(self) -> NoReturn:
        link, engine = self._link, self._engine
        if isinstance(backend := engine.backend, Remote):
            backend.on_failure(lambda: link.inbox.put(backend))
            backend.check()
        while True:
            if not engine.busy:
                behind = engine.tiers and engine.tiers.behind
                try:
                    self._handle(link.inbox.get(timeout=_POLL_SECONDS if behind else None))
                except queue.Empty:
                    continue
            while not link.inbox.empty():
                self._handle(link.inbox.get())
            link.step_began = began = time.monotonic()
            events, self._failures = self._failures + engine.step(), []
            link.step_began = None
            scheduler = engine.scheduler
            load = wire.Load(
                len(scheduler.running),
                scheduler.waiting,
                scheduler.pool.used,
                scheduler.preemptions,
                engine.tiers.host_bytes if engine.tiers else 0,
            )
            link.send(
                wire.StepOutput(began, self._started(events), events, load, engine.acceptance)
            )

    def _handle(self, message: Any) -> None:
        match message:
            case wire.AdapterPart(digest, site, factors):
                self._adapters[digest][site] = factors
            case wire.DropAdapter(digest):
                self._adapters.pop(digest, None)
            case wire.Add(requests, named):
                if named:
                    adapter = Adapter(named, self._adapters[named])
                    requests = [replace(each, adapter=adapter) for each in requests]
                self._unstarted.update(request.id for request in requests)
                if grammar := requests[0].grammar:
                    threads = self._threads[len(grammar.source) <= _SHORT_GRAMMAR]
                    threads.submit(self._compile, requests[0].id, grammar).add_done_callback(
                        lambda result: self._link.inbox.put(_Compiled(requests, result))
                    )
                else:
                    self._engine.add(*requests)
            case _Compiled(requests, result) if requests[0].id in self._unstarted:
                if error := result.exception():
                    event = Event(requests[0].id, 0, NO_OUTPUT, "error", problem=first_line(error))
                    self._failures.append(event)
                else:
                    self._engine.add(*(replace(each, grammar=result.result()) for each in requests))
            case wire.Abort(request_ids, choice):
                self._unstarted.difference_update(request_ids)
                for request_id in reversed(request_ids):  # so that none is made a leader first
                    self._engine.abort(request_id, choice)
            case wire.ResetPrefixCache():
                self._engine.forget()
            case _HangUp():
                self._engine.save()
                self._link.leave(0)
            case Remote():
                message.check()

    def _compile(self, request_id: str, grammar: Grammar) -> Grammar:
        if self._compiler and request_id in self._unstarted:  # else its client has left
            return grammar._replace(compiled=self._compiler.compile(grammar.source))
        return grammar

    def _started(self, events: list[Event]) -> list[str]:
        if not self._unstarted:
            return []
        ran = {sequence.request.id for sequence in self._engine.scheduler.running}
        started = self._unstarted & ran.union(event.request_id for event in events)
        self._unstarted -= started
        return list(started)


def main() -> None:
    # These reach the whole process group, and the server needs its engine while it drains.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.stack_size(grammars.STACK_BYTES)
    link = _Link(socket.socket(fileno=int(sys.argv[1])))
    options, source, plan, vocabulary = link.inbox.get()
    try:
        link.engine = engine = start_engine(options, source, plan)
        loop = _Loop(link, engine, grammars.Compiler(vocabulary) if vocabulary else None)
    except OctavoError as error:
        link.send(OctavoError(str(error)))
        return
    engine.limit_step_time(_STEP_SECONDS)
    gc.freeze()  # or each full collection walks all that the libraries have loaded
    link.send(engine.plan)
    try:
        loop.run()
    except RankError as error:
        link.send(error)
    except BaseException:
        traceback.print_exc()
    link.leave(1)


if __name__ == "__main__":
    main()
