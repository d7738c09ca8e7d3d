"""Sends JSON and errors over HTTP."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.responses import JSONResponse, Response

from octavo.server.core.encoding import next_slice, pieces
from octavo.server.core.errors import describe
from octavo.spec.errors import RequestError

_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
_WRITER = ThreadPoolExecutor(1)  # large answers take turns in it, a slice at a time


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return "".join(pieces(content)).encode()


def error_response(error: RequestError) -> Response:
    status, body = describe(error)
    return JsonResponse(body, status, _ERROR_HEADERS.get(status))


async def write_slice(text: Iterator[str], heavy: bool) -> tuple[bytes, bool]:
    if heavy:
        return await asyncio.get_running_loop().run_in_executor(_WRITER, next_slice, text)
    return next_slice(text)
