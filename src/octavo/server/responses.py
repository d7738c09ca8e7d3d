"""Sends answers and errors over HTTP."""

import asyncio
import json
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from octavo.server.answer import Answer, Json
from octavo.server.dispatch import Dispatcher, Job
from octavo.server.errors import ApiError, describe
from octavo.spec.errors import RequestError

_encode = json.JSONEncoder(separators=(",", ":")).encode  # ASCII, so no text can break a line
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return _encode(content).encode()


def error_response(error: RequestError) -> Response:
    status, body = describe(error)
    return JsonResponse(body, status, _ERROR_HEADERS.get(status))


class AnswerResponse(Response):
    """Runs an answer for as long as its client stays."""

    def __init__(self, dispatcher: Dispatcher, answer: Answer, arrived: float) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._answer = answer
        self._job = Job(answer.replies, answer.stream, arrived)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            with self._dispatcher.running(self._job):
                if self._answer.stream:
                    await self._stream(send)
                else:
                    await (await self._whole())(scope, receive, send)
        finally:
            watcher.cancel()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._dispatcher.fail(self._job, ApiError(499, "the client hung up."))

    async def _whole(self) -> Response:
        await self._job.wait()
        params = self._answer.replies[0].request.params
        if params.logprobs is None and params.prompt_logprobs is None:
            return JsonResponse(self._answer.whole())
        return await asyncio.to_thread(lambda: JsonResponse(self._answer.whole()))

    async def _stream(self, send: Send) -> None:
        job, answer = self._job, self._answer
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while True:
                chunks = answer.chunks(await job.wait())
                if not job.unfinished:
                    break
                if chunks:
                    body = _events(chunks)
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            chunks += answer.last_chunks()
        except RequestError as error:
            chunks = [describe(error)[1]]
        await send({"type": "http.response.body", "body": _events(chunks) + b"data: [DONE]\n\n"})


def _events(chunks: list[Json]) -> bytes:
    return "".join([f"data: {_encode(chunk)}\n\n" for chunk in chunks]).encode()
