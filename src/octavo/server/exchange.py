"""One POST, from the first byte of its body to the last of its answer."""

import asyncio
import time
from collections.abc import Iterable, Iterator
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from octavo.server.core import limits
from octavo.server.core.budget import Claim
from octavo.server.core.encoding import pieces
from octavo.server.core.errors import ApiError, describe
from octavo.server.core.responses import write_slice
from octavo.server.openai import bodies, costs
from octavo.server.openai.answer import Answer, Json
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

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, arrived = send, time.monotonic()
        with Claim(self._service.budget) as claim:
            answering = asyncio.create_task(
                self._answer(await _upload(Request(scope, receive), claim), claim, arrived)
            )
            leaving = asyncio.create_task(_hang_up(receive))
            leaving.add_done_callback(lambda _: answering.cancel())
            try:
                await answering
            except asyncio.CancelledError:
                if not leaving.done():
                    raise
                if not self._started:
                    raise ApiError(499, "the client hung up.") from None
            finally:
                leaving.cancel()

    async def _answer(self, data: bytearray, claim: Claim, arrived: float) -> None:
        result = await self._service.prepare(self._path, data, claim)
        if not isinstance(result, Answer):
            return await self._whole(result, heavy=True)
        with self._service.dispatcher.running(result.job, arrived):
            if result.stream:
                return await self._stream(result)
            grown = await result.job.take()
        await self._whole(result.whole(grown), result.heavy(grown))

    async def _whole(self, value: Any, heavy: bool) -> None:
        text = pieces(value)
        data, more = await write_slice(text, heavy)
        length = [] if more else [(b"content-length", b"%d" % len(data))]
        await self._start([(b"content-type", b"application/json"), *length])
        await self._write(data, more)
        while more:
            data, more = await write_slice(text, heavy=True)
            await self._write(data, more)

    async def _stream(self, answer: Answer) -> None:
        job, over, end = answer.job, False, ""
        await self._start(_STREAM_HEADERS)
        try:
            while not over:
                grown, over = await job.take(), job.over
                text, more = _events(answer.chunks(grown, over)), True
                while more:
                    data, more = await write_slice(text, answer.heavy(grown))
                    if data:
                        job.unread = 0
                        await self._write(data, more=True)
                        job.unread = None
        except RequestError as error:
            end = "".join(_events([describe(error)[1]]))
        await self._write(f"{end}data: [DONE]\n\n".encode(), more=False)

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        self._started = True
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write(self, data: bytes, more: bool) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": more})


async def _upload(request: Request, claim: Claim) -> bytearray:
    """Bytes are claimed as they come, so that a promise of many holds nothing."""
    bodies.check_size(int(request.headers.get("content-length", 0)))
    claim.hold({costs.BODY: costs.REQUEST_BYTES})
    data, loop = bytearray(), asyncio.get_running_loop()
    try:
        async with (
            asyncio.timeout(limits.STALL_SECONDS),
            asyncio.timeout(limits.UPLOAD_PAUSE_SECONDS) as pause,
        ):
            async for chunk in request.stream():
                bodies.check_size(size := len(data) + len(chunk))
                claim.hold({costs.BODY: costs.REQUEST_BYTES + size + size // 8})
                data += chunk
                pause.reschedule(loop.time() + limits.UPLOAD_PAUSE_SECONDS)
    except TimeoutError:
        raise ApiError(408, "the request's body came too slowly. Send it again.") from None
    return data


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _events(chunks: Iterable[Json]) -> Iterator[str]:
    for chunk in chunks:
        yield "data: "
        yield from pieces(chunk)
        yield "\n\n"
