"""Takes connections, as many as there are file descriptors for, and drops those that stall."""

import asyncio
import asyncio.sslproto
import re
import resource
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from octavo.console import log
from octavo.server.core import limits
from octavo.server.core.budget import Budget, Claim
from octavo.server.core.errors import ApiError
from octavo.server.core.responses import error_response
from octavo.spec.errors import RequestError

_SPARE_DESCRIPTORS = 48
_GRACE_SECONDS = 0.1  # that a silent client keeps its connection while others wait for one
_WARNING_SECONDS = 600
# A read is parsed at once, and may consist of chunks of one byte. So reads are small.
_BUFFER = memoryview(bytearray(2**14))
_BLANK_LINE = re.compile(rb"\n\r?\n")
_HEADER_BYTES = 150  # for the objects of each, besides its text
_USUAL_HEADERS_BYTES = 6 * 1024  # which are not claimed, or an idle connection would hold a claim


class Connection(H11Protocol, asyncio.BufferedProtocol):
    def __init__(self, server: "Server") -> None:
        super().__init__(server.config, server.server_state, {})
        self.heard = time.monotonic()  # when the client last sent or took anything
        self._claim = Claim(server.budget)

    @property
    def uploading(self) -> bool:
        return bool(self.cycle and self.cycle.more_body)

    @property
    def clients_turn(self) -> bool:
        idle = self.cycle is None or self.cycle.response_complete
        return idle or self.uploading or self.flow.write_paused

    def get_buffer(self, sizehint: int) -> memoryview:
        return _BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        self.heard = time.monotonic()
        self.data_received(bytes(_BUFFER[:nbytes]))

    def handle_events(self) -> None:
        if self.conn.their_state is h11.IDLE:  # counted before they are parsed, which is slow
            head = _BLANK_LINE.split(self.conn.trailing_data[0], 1)[0]
            if len(head) > limits.HEADER_BYTES or head.rstrip().count(b"\n") > limits.HEADERS:
                return self._refuse_headers()
        super().handle_events()
        size = sum(_HEADER_BYTES + len(name) + len(value) for name, value in self.headers or ())
        if self.scope:
            size += 2 * len(self.scope["raw_path"]) + len(self.scope["query_string"])
        unparsed = len(self.conn.trailing_data[0])
        try:
            self._claim.hold({"its headers": unparsed + max(size - _USUAL_HEADERS_BYTES, 0)})
        except RequestError:
            self.transport.abort()

    def _refuse_headers(self) -> None:
        most = f"{limits.HEADERS} headers, or {limits.HEADER_BYTES} bytes of them"
        error = ApiError(431, f"the request has over {most}. Send less.")
        body = bytes(error_response(error).body)
        self.transport.write(
            b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\n"
            b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
        )
        self.transport.close()

    def pause_writing(self) -> None:
        self.heard = time.monotonic()
        super().pause_writing()

    def on_response_complete(self) -> None:
        self.heard = time.monotonic()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._claim.__exit__()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        if self.uploading:
            self.transport.abort()
        else:
            super().shutdown()


class Server(uvicorn.Server):
    """asyncio's own accepting knows no limit, and logs a traceback for each that fails."""

    def __init__(
        self,
        config: uvicorn.Config,
        listener: socket.socket,
        budget: Budget,
        drain_seconds: int,
        give_up: Callable[[], None],
    ) -> None:
        """`give_up` ends the requests that are still open `drain_seconds` after a signal."""
        super().__init__(config)
        self._drain_seconds, self._give_up = drain_seconds, give_up
        self.budget = budget
        self._listener = listener
        self._opening: dict[asyncio.Task, float] = {}  # since when each is in its TLS handshake
        asyncio.sslproto.SSLProtocol.max_size = len(_BUFFER)  # each would fill 256 KiB at once
        self._warned = -float("inf")
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._most = min(max(descriptors - _SPARE_DESCRIPTORS, 1), limits.CONNECTIONS)

    async def main_loop(self) -> None:
        self._listener.setblocking(False)
        accepting = asyncio.create_task(self._accept())
        try:
            await super().main_loop()
        finally:
            asyncio.get_running_loop().call_later(self._drain_seconds, self._give_up)
            accepting.cancel()
            await asyncio.wait([accepting])
            self._listener.close()

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:
            for connection in self._silent(limits.STALL_SECONDS):
                connection.transport.abort()
        return await super().on_tick(counter)

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                client, _ = await loop.sock_accept(self._listener)
            except ConnectionError:
                continue
            except OSError as error:
                await self._make_room(f"{error.strerror}")
                continue
            while len(self.server_state.connections) + len(self._opening) >= self._most:
                await self._make_room(f"There are {self._most} already")
            self._opening[task := asyncio.create_task(self._open(client))] = time.monotonic()
            task.add_done_callback(self._opening.pop)

    async def _open(self, client: socket.socket) -> None:
        with suppress(OSError):  # such as a failed TLS handshake
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: Connection(self), client, ssl=self.config.ssl
            )

    async def _make_room(self, cause: str) -> None:
        if time.monotonic() - self._warned > _WARNING_SECONDS:
            self._warned = time.monotonic()
            log.warning(
                "No room for another connection. %s. Silent ones are closed, and new ones wait. "
                "If this goes on, raise `ulimit -n` or add servers.",
                cause,
            )
        since = time.monotonic() - _GRACE_SECONDS
        silent = [(each.heard, each.transport.abort) for each in self._silent(_GRACE_SECONDS)]
        silent += [(began, task.cancel) for task, began in self._opening.items() if began < since]
        for _, close in sorted(silent, key=lambda each: each[0])[: self._most // 4 + 1]:
            close()
        await asyncio.sleep(_GRACE_SECONDS / 10)

    def _silent(self, seconds: float) -> list[Any]:
        since = time.monotonic() - seconds
        connections: set[Any] = self.server_state.connections
        return [each for each in connections if each.heard < since and each.clients_turn]
