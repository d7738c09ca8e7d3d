"""Starts an engine in a child process, and talks to it from an event loop."""

import asyncio
import pickle
import socket
import subprocess
import weakref
from collections.abc import AsyncIterator
from contextlib import suppress

from octavo.checkpoint.source import Source
from octavo.distributed.spawn import spawn
from octavo.engine import wire
from octavo.grammars import Vocabulary
from octavo.spec.adapters import Adapter
from octavo.spec.errors import OctavoError, describe_exit
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Plan
from octavo.spec.request import Request

_PING_SECONDS = 3
_STUCK_SECONDS = 600
_CLOSE_SECONDS = 30


class EngineClient:
    """The model starts to load when this is made. Close it to end the process."""

    def __init__(
        self, options: EngineOptions, source: Source, plan: Plan, vocabulary: Vocabulary | None
    ) -> None:
        self.process, self._socket = spawn("octavo.engine.child")
        self._failure: str | None = None
        self._hang_up = self._socket.close
        self._tidies = plan.ranks > 1 or options.uses_ray or plan.disk_bytes > 0
        with suppress(OSError):  # `connect` reports a child that has died
            self._socket.sendall(wire.pack((options, source, plan, vocabulary)))
        self._pong: asyncio.Future[wire.Ping] | None = None
        self._held: weakref.WeakValueDictionary[bytes, Adapter] = weakref.WeakValueDictionary()
        self._in_transit: bytes | None = None
        self._sending = asyncio.Lock()

    async def connect(self) -> Plan:
        """Waits until the engine is ready, and returns the plan that it runs."""
        self._reader, self._writer = await asyncio.open_connection(
            sock=self._socket, limit=wire.BUFFER_BYTES
        )
        self._hang_up = self._writer.close
        message = await self._receive()
        if isinstance(message, Plan):
            return message
        if isinstance(message, OctavoError):
            raise message
        raise OctavoError(f"{self.fate()[:-1]} while it loaded the model.")

    async def steps(self) -> AsyncIterator[wire.StepOutput]:
        """Ends when the process or a rank does."""
        while (message := await self._receive()) is not None:
            if isinstance(message, wire.StepOutput):
                yield message
                await asyncio.sleep(0)  # a buffered step would else be read before this is sent
            elif isinstance(message, wire.Ping) and self._pong:
                self._pong.set_result(message)
                self._pong = None
            elif isinstance(message, OctavoError):
                self._failure = str(message)
                return

    async def hold(self, adapter: Adapter) -> Adapter:
        """Has the engine keep a copy for as long as the adapter that this returns is alive."""
        digest = adapter.digest
        if held := self._held.get(digest):
            return held
        async with self._sending:
            if held := self._held.get(digest):
                return held
            self._in_transit = digest
            weakref.finalize(adapter, self._release, asyncio.get_running_loop(), digest)
            try:
                for site, factors in adapter.factors.items():
                    self._send(wire.AdapterPart(digest, site, factors))
                    await asyncio.sleep(0)
                    with suppress(OSError):  # `steps` reports a child that has died
                        await self._writer.drain()
                return self._held.setdefault(digest, adapter)
            finally:
                self._in_transit = None

    def add(self, requests: list[Request], adapter: Adapter | None = None) -> None:
        """They all get the `adapter`, which has come from `hold`."""
        self._send(wire.Add(requests, adapter.digest if adapter else None))

    def abort(self, request_ids: list[str], choice: int | None = None) -> None:
        self._send(wire.Abort(request_ids, choice))

    def reset_prefix_cache(self) -> None:
        self._send(wire.ResetPrefixCache())

    async def responds(self) -> bool:
        """Whether the process answers, and is not stuck in a step."""
        if self._pong is None:
            self._pong = asyncio.get_running_loop().create_future()
            self._send(wire.Ping())
        done, _ = await asyncio.wait([self._pong], timeout=_PING_SECONDS)
        return bool(done) and done.pop().result().step_seconds < _STUCK_SECONDS

    def fate(self) -> str:
        """Why the steps have ended."""
        return self._failure or f"the engine's process {describe_exit(self.process.wait())}."

    def close(self) -> None:
        if self._tidies:  # it writes its blocks and ends its ranks before it exits
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(_CLOSE_SECONDS)
        self.process.kill()
        self.process.wait()
        self._hang_up()

    def _release(self, loop: asyncio.AbstractEventLoop, digest: bytes) -> None:
        """Any thread may be the last to let go of an adapter."""

        def drop() -> None:
            if digest not in self._held and digest != self._in_transit:  # it may be back by now
                self._send(wire.DropAdapter(digest))

        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(drop)

    def _send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(wire.pack(message))

    async def _receive(self) -> object:
        try:
            (size,) = wire.HEADER.unpack(await self._reader.readexactly(wire.HEADER.size))
            return pickle.loads(await self._reader.readexactly(size))
        except (OSError, EOFError):
            self._writer.close()
            return None
