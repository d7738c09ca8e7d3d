"""Sends JSON and errors over HTTP."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from octavo.server.core.budget import Budget, Claim
from octavo.server.core.encoding import SLICE, next_slice, pieces
from octavo.server.core.errors import describe
from octavo.server.core.trace import Trace
from octavo.spec.errors import RequestError

_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
_WRITER = ThreadPoolExecutor(1)  # large answers take turns in it, a slice at a time


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return "".join(pieces(content)).encode()


class ClaimedResponse(Response):
    """JSON that may be large, and that a slow reader keeps alive."""

    media_type = "application/json"

    def __init__(self, data: bytes, budget: Budget) -> None:
        super().__init__(data)
        self._budget = budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with Claim(self._budget) as claim:
            claim.hold({"its answer": len(self.body)})
            headers = self.raw_headers + scope["trace"].headers
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            for start in range(0, len(self.body), SLICE):
                data, more = self.body[start : start + SLICE], start + SLICE < len(self.body)
                await send({"type": "http.response.body", "body": data, "more_body": more})


def error_response(error: RequestError, trace: Trace | None = None) -> Response:
    status, body = trace.refusal(error) if trace else describe(error)
    response = JsonResponse(body, status, _ERROR_HEADERS.get(status))
    response.raw_headers += trace.headers if trace else []
    return response


async def write_slice(text: Iterator[str], heavy: bool) -> tuple[bytes, bool]:
    if heavy:
        return await asyncio.get_running_loop().run_in_executor(_WRITER, next_slice, text)
    return next_slice(text)
