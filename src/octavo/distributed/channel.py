"""A rank's connection to the engine. The process lives exactly as long as it stays open."""

import os
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from octavo.distributed import messages
from octavo.distributed.deadline import Activity
from octavo.distributed.messages import Command, Failed, Post

HEARTBEAT_SECONDS = 0.5


class CommunicatorError(Exception):
    """A link to another rank has broken."""


class ControlChannel:
    """A thread of its own shows the engine that the rank is alive, and says when it is stuck."""

    def __init__(self, connection: socket.socket, parent: int | None = None) -> None:
        local = connection.family == socket.AF_UNIX
        self.address: str = "127.0.0.1" if local else connection.getsockname()[0]
        self.store: dict[str, bytes] = {}
        self.activity = Activity()
        self._connection, self._parent = connection, parent
        self._stream = connection.makefile("rb")
        self._sending = threading.Lock()
        self._commands: deque[Command] = deque()
        self._limit: tuple[float, str, bool] | None = None
        connection.sendall(messages.frame(messages.version()))
        threading.Thread(target=self._beat, daemon=True).start()

    def send(self, message: Any) -> None:
        data = messages.frame(messages.encode(message))
        try:
            with self._sending:
                self._connection.sendall(data)
        except OSError:
            os._exit(0)

    def next_command(self) -> Command:
        while not self._commands:
            self._receive()
        return self._commands.popleft()

    def post(self, key: str, value: bytes) -> None:
        self.send(Post(key, value))

    def read(self, key: str) -> bytes:
        """Waits for what some rank posts."""
        while key not in self.store:
            self._receive()
        return self.store[key]

    def fail(self, problem: str) -> NoReturn:
        """Stays until the engine ends it, so that no other rank reports a broken link first."""
        self._limit = None
        self.send(Failed(problem))
        while True:
            self._receive()

    @contextmanager
    def within(self, seconds: float, problem: str, idle_only: bool = False) -> Iterator[None]:
        """With `idle_only`, the count starts again whenever the rank computes or awaits another."""
        self._limit = (seconds, problem, idle_only)
        try:
            yield
        finally:
            self._limit = None

    def _receive(self) -> None:
        data, size = b"", 1
        with suppress(OSError):
            if len(header := self._stream.read(messages.HEADER.size)) == messages.HEADER.size:
                (size,) = messages.HEADER.unpack(header)
                data = self._stream.read(size)
        if len(data) < size:
            os._exit(0)
        message = messages.TO_RANK.decode(data)
        if isinstance(message, Post):
            self.store[message.key] = message.value
        else:
            self._commands.append(message)

    def _beat(self) -> None:
        # Time is counted in beats, so that a machine that was suspended has lost none.
        last, beats, activity = None, 0, self.activity
        while self._parent in (None, os.getppid()):  # a fork of it may keep the socket open
            self.send(activity.heartbeat())
            time.sleep(HEARTBEAT_SECONDS)
            limit, used = self._limit, activity.cpu_ns()
            if limit is None or last is None or last[0] is not limit:
                beats = 0
            else:
                seconds, problem, idle_only = limit
                beats = 0 if idle_only and (activity.waiting or used > last[1]) else beats + 1
                if beats * HEARTBEAT_SECONDS >= seconds:
                    self.send(Failed(problem))
            last = limit, used
        os._exit(0)
