"""Gives each request its `Trace`, and lets it in if it bears a key."""

import hmac
import os

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from octavo.server.core.errors import ApiError
from octavo.server.core.responses import error_response
from octavo.server.core.trace import Trace
from octavo.server.endpoints import error_form
from octavo.spec.errors import RequestError

_WITHOUT_KEY = ("/health", "/ping", "/metrics")


class Guard:
    def __init__(self, app: ASGIApp, keys: list[str], root: str) -> None:
        self._app = app
        self._keys = [os.fsencode(key) for key in keys]
        self._open = {prefix + path for prefix in ("", root) for path in _WITHOUT_KEY}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, headers = self._app, Headers(scope=scope)
        scope["trace"] = trace = Trace(error_form(scope["path"]))
        try:
            if scope["path"] not in self._open:
                trace.rename(headers.get("x-request-id", ""))  # a proxy's may be anything
                trace.owner = self._owner(headers) if self._keys else 0
        except RequestError as error:
            app = error_response(error, trace)
        await app(scope, receive, send)

    def _owner(self, headers: Headers) -> int:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for given in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            data = given.strip().encode("latin-1")
            if any(matches := [hmac.compare_digest(data, key) for key in self._keys]):
                return matches.index(True)
        raise ApiError(401, "send a valid key as `Authorization: Bearer KEY`, or as `x-api-key`.")
