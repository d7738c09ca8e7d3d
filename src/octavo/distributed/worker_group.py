"""Talks to the ranks' processes and watches them. When one fails, it ends them all."""

import itertools
import os
import queue
import selectors
import socket
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from msgspec import MsgspecError, msgpack

from octavo.distributed import messages
from octavo.distributed.channel import HEARTBEAT_SECONDS
from octavo.distributed.deadline import Deadline
from octavo.distributed.messages import Answer, Failed, Heartbeat, Hello, Post
from octavo.distributed.placement import Node
from octavo.spec.errors import RankError, first_line, shown

HUNG_SECONDS = 10.0
_STARTING_SECONDS = 300.0  # imports, slow disks and compilers keep a rank from answering
_HELLO = 0  # the ticket that greetings count under


class Launcher(Protocol):
    nodes: list[Node]  # of each rank, once it has started them

    def start(self) -> list[socket.socket]:
        """A connection to each rank."""

    def fate(self, index: int) -> str:
        """How a rank ended, once its connection has closed."""

    def end(self) -> None:
        """Kills whatever it has started."""


class _Call(NamedTuple):
    missing: set[int]
    answers: dict[int, Any]
    done: queue.SimpleQueue[None]


class WorkerGroup:
    """All sending and receiving is in two threads, where Ctrl-C cannot cut a message in half."""

    def __init__(self, launcher: Launcher, on_gpu: bool) -> None:
        self.failure: str | None = None
        self.on_failure: Callable[[], None] = lambda: None
        self.patience = _STARTING_SECONDS
        self.loaded: dict[int, float] = {}
        self._launcher = launcher
        self._deadline = Deadline(self.name, on_gpu)
        self._clock = 0.0  # the seconds for which the ranks have been watched
        self._connections: list[socket.socket] = []
        self._pids: dict[int, int] = {}
        self._tickets = itertools.count(_HELLO + 1)
        self._calls: dict[int, _Call] = {}
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._owner = os.getpid()
        self._ending, self._ended = threading.RLock(), False

    def start(self) -> list[Hello]:
        self._connections = self._launcher.start()
        greetings = self._expect(_HELLO, None)
        for work in (self._watch, self._send):
            threading.Thread(target=work, daemon=True).start()
        return self._wait(greetings)

    def name(self, index: int) -> str:
        pid = f"pid {self._pids[index]} " if index in self._pids else ""
        return f"rank {index} ({pid}on {self._launcher.nodes[index].host})"

    def ask(
        self, kind: type, *fields: Any, answer: Any = None, ranks: Collection[int] | None = None
    ) -> tuple[int, Callable[..., list[Any]]]:
        """Commands all ranks. Gives the ticket, and a function that awaits `ranks`' answers."""
        ticket = next(self._tickets)
        data = messages.frame(messages.encode(kind(ticket, *fields)))
        call = self._expect(ticket, ranks)
        self._outbox.put(data)

        def wait(meanwhile: Callable[[], None] | None = None) -> list[Any]:
            return [msgpack.decode(each, type=answer) for each in self._wait(call, meanwhile)]

        return ticket, wait

    def tell(self, message: Any) -> None:
        self._outbox.put(messages.frame(messages.encode(message)))

    def check(self) -> None:
        if self.failure:
            raise RankError(self.failure)
        if os.getpid() != self._owner:
            raise RankError("ranks serve the process that started them. Start others in a fork.")

    def close(self) -> None:
        if os.getpid() != self._owner:
            return
        self._stop("the ranks have been closed.")
        with self._ending:
            if self._ended:
                return
            self._ended = True
            try:
                self._launcher.end()
            finally:
                self._outbox.put(None)
                for connection in self._connections:
                    with suppress(OSError):
                        connection.shutdown(socket.SHUT_RDWR)

    def _expect(self, ticket: int, ranks: Collection[int] | None) -> _Call:
        missing = set(ranks or range(len(self._connections)))
        self._calls[ticket] = call = _Call(missing, {}, queue.SimpleQueue())
        self.check()  # after the call is known, so that a failure either wakes it or is seen here
        return call

    def _wait(self, call: _Call, meanwhile: Callable[[], None] | None = None) -> list[Any]:
        while call.missing:
            self.check()
            with suppress(queue.Empty):
                call.done.get(timeout=HEARTBEAT_SECONDS)
            if meanwhile:
                meanwhile()
        return [call.answers[index] for index in sorted(call.answers)]

    def _stop(self, reason: str) -> None:
        self.failure = self.failure or reason
        for call in list(self._calls.values()):
            call.done.put(None)

    def _send(self) -> None:
        while (data := self._outbox.get()) is not None:
            for connection in self._connections:
                with suppress(OSError):  # the watcher finds out why
                    connection.sendall(data)

    def _watch(self) -> None:
        try:
            self._listen()
        except Exception as error:
            if not self.failure:
                known = isinstance(error, RankError)
                self._stop(str(error) if known else f"lost the ranks: {first_line(error)}.")
                self.on_failure()
        self.close()
        for connection in self._connections:
            connection.close()

    def _listen(self) -> None:
        ranks = range(len(self._connections))
        buffers, heard = [bytearray() for _ in ranks], [0.0] * len(ranks)
        unknown = set(ranks)  # whose version has not come yet
        last = time.monotonic()
        with selectors.DefaultSelector() as selector:
            for index in ranks:
                selector.register(self._connections[index], selectors.EVENT_READ, index)
            while not self.failure:
                ready = selector.select(HEARTBEAT_SECONDS)
                # While this thread was held up, the ranks may have been too.
                now = time.monotonic()
                self._clock, last = self._clock + min(now - last, 2 * HEARTBEAT_SECONDS), now
                for index in (key.data for key, _ in ready if not self.failure):
                    heard[index] = self._clock
                    buffers[index] += self._read(index)
                    while (data := messages.take_frame(buffers[index])) is not None:
                        (self._check_version if index in unknown else self._take)(index, data)
                        unknown.discard(index)
                self._check_deadlines(heard)

    def _check_deadlines(self, heard: list[float]) -> None:
        if self._clock - min(heard) > self.patience:
            index = heard.index(min(heard))
            during = self._deadline.during(index)
            raise RankError(
                f"{self.name(index)} hangs{during}: it has not answered for {self.patience:g} s."
                + " Check that its process runs, and that its node is reachable." * bool(during)
            )
        if problem := self._deadline.missed(self._clock):
            raise RankError(problem)

    def _read(self, index: int) -> bytes:
        with suppress(OSError):
            if data := self._connections[index].recv(2**16):
                return data
        raise RankError(f"{self.name(index)} {self._launcher.fate(index)}.")

    def _check_version(self, index: int, data: bytearray) -> None:
        if data != messages.version():
            raise RankError(
                f"{self.name(index)} has Octavo {shown(data.decode(errors='replace'))}, and the "
                f"engine has {shown(messages.version().decode())}. Install the same on every node."
            )

    def _take(self, index: int, data: bytearray) -> None:
        try:
            message = messages.FROM_RANK.decode(data)
        except MsgspecError as error:
            raise RankError(
                f"{self.name(index)} cannot be understood ({first_line(error)}). Install the same "
                "build of Octavo on every node."
            ) from None
        match message:
            case Answer(ticket, value):
                self._answer(ticket, index, value)
            case Heartbeat(loaded):
                self.loaded[index] = loaded
                self._deadline.hear(index, message, self._clock)
            case Post():
                self.tell(message)
            case Hello(pid):
                self._pids[index] = pid
                self._answer(_HELLO, index, message)
            case Failed(problem):
                raise RankError(f"{self.name(index)} {problem}")

    def _answer(self, ticket: int, index: int, value: Any) -> None:
        call = self._calls[ticket]
        call.answers[index] = value
        call.missing.remove(index)
        if not call.missing:
            del self._calls[ticket]
            call.done.put(None)
