"""One POST, from the first byte of its body to the last of its answer."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from octavo.server.common import bodies, costs
from octavo.server.common.answer import Answer, Streamable
from octavo.server.core import limits
from octavo.server.core.budget import Claim
from octavo.server.core.encoding import pieces
from octavo.server.core.errors import ApiError, describe
from octavo.server.core.job import Job
from octavo.server.core.responses import write_slice
from octavo.server.service import Service
from octavo.spec.errors import RequestError

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Exchange(Response):
    """Works for as long as its client stays, and holds the request's claim for as long."""

    def __init__(self, service: Service, path: str) -> None:
        super().__init__()
        self._service = service
        self._path = path
        self._started = False
        self._status = 500
        self._job: Job | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, self._trace = send, scope["trace"]
        try:
            with Claim(self._service.budget) as claim:
                await self._attend(Request(scope, receive), claim)
        except RequestError as error:
            self._status = describe(error)[0]
            raise
        finally:
            self._trace.log(self._path, self._status, self._job)
            self._job = None

    async def _attend(self, request: Request, claim: Claim) -> None:
        answering = asyncio.create_task(self._answer(await upload(request, claim), claim))
        leaving = asyncio.create_task(_hang_up(request.receive))
        leaving.add_done_callback(lambda _: answering.cancel())
        try:
            await answering
        except asyncio.CancelledError:
            if not leaving.done():
                raise
            self._status = 499
            if not self._started:
                raise ApiError(499, "the client hung up.") from None
        finally:
            leaving.cancel()

    async def _answer(self, data: bytearray, claim: Claim) -> None:
        result = await self._service.prepare(self._path, data, claim, self._trace)
        if not isinstance(result, Answer):
            return await self._whole(lambda: result, heavy=True)
        self._job = result.job
        with self._service.dispatcher.running(result.job, self._trace.arrived):
            if isinstance(result, Streamable) and result.stream:
                return await self._stream(result)
            grown = await result.job.take()
        await self._whole(lambda: result.whole(grown), result.heavy(grown))

    async def _whole(self, make: Callable[[], Any], heavy: bool) -> None:
        def write() -> Iterator[str]:  # so that a heavy one is also made off the event loop
            yield from pieces(make())

        data, more = await write_slice(text := write(), heavy)
        length = [] if more else [(b"content-length", b"%d" % len(data))]
        await self._start([(b"content-type", b"application/json"), *length])
        await self._write(data, more)
        while more:
            data, more = await write_slice(text, heavy=True)
            await self._write(data, more)

    async def _stream(self, answer: Streamable) -> None:
        job, over = answer.job, False
        await self._start(_STREAM_HEADERS)
        try:
            while not over:
                grown, over = await job.take(), job.over
                await self._emit(job, answer.events(grown, over), answer.heavy(grown))
        except RequestError as error:
            self._status = describe(error)[0]
            await self._emit(job, answer.failure(error), heavy=True)
        await self._write(b"", more=False)

    async def _emit(self, job: Job, text: Iterator[str], heavy: bool) -> None:
        more = True
        while more:
            data, more = await write_slice(text, heavy)
            if data:
                job.unread = 0
                await self._write(data, more=True)
                job.unread = None

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        self._started, self._status = True, 200
        start = {"type": "http.response.start", "status": 200}
        await self._send(start | {"headers": headers + self._trace.headers})

    async def _write(self, data: bytes, more: bool) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": more})


async def upload(request: Request, claim: Claim, most: int = limits.BODY_BYTES) -> bytearray:
    """Bytes are claimed as they come, so that a promise of many holds nothing."""
    bodies.check_size(int(request.headers.get("content-length", 0)), most)
    claim.hold({costs.BODY: costs.REQUEST_BYTES})
    data, loop = bytearray(), asyncio.get_running_loop()
    try:
        async with (
            asyncio.timeout(limits.STALL_SECONDS),
            asyncio.timeout(limits.UPLOAD_PAUSE_SECONDS) as pause,
        ):
            async for chunk in request.stream():
                bodies.check_size(size := len(data) + len(chunk), most)
                claim.hold({costs.BODY: costs.REQUEST_BYTES + size + size // 8})
                data += chunk
                pause.reschedule(loop.time() + limits.UPLOAD_PAUSE_SECONDS)
    except TimeoutError:
        raise ApiError(408, "the request's body came too slowly. Send it again.") from None
    except ClientDisconnect:
        raise ApiError(499, "the client hung up.") from None
    return data


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
