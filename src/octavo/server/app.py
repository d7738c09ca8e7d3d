"""The routes."""

import hmac
import os
import time
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import generate_latest
from pydantic.json_schema import models_json_schema
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from octavo import __version__
from octavo.server.core.errors import ApiError
from octavo.server.core.options import HttpOptions
from octavo.server.core.responses import JsonResponse, error_response
from octavo.server.exchange import Exchange
from octavo.server.service import ENDPOINTS, Service
from octavo.spec.errors import RequestError, shown

_WITHOUT_KEY = ("/health", "/ping", "/metrics")
_NO_TELEMETRY: Any = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)


def make_app(service: Service, options: HttpOptions) -> FastAPI:
    root = f"/{(options.root_path or '').strip('/')}".rstrip("/")
    app = FastAPI(
        title="Octavo",
        version=__version__,
        root_path=root,
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
        telemetry=_NO_TELEMETRY,
    )
    for path, endpoint in ENDPOINTS.items():
        app.post(path, summary=endpoint.summary)(_handler(service, path))
    _add_status_routes(app, service)
    _describe_bodies(app.openapi(), service.model.names)
    for kind in (RequestError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _on_error)
    if options.keys:
        app.add_middleware(_KeyGuard, keys=options.keys, root=root)
    # Added last, so that it is outermost: a browser's preflight bears no key.
    origins = ["*"] if options.allowed_origins is None else options.allowed_origins
    app.add_middleware(
        CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
    )
    return app


def _handler(service: Service, path: str) -> Callable[[], Awaitable[Response]]:
    async def post() -> Response:
        return Exchange(service, path)

    return post


def _add_status_routes(app: FastAPI, service: Service) -> None:
    model, started = service.model, int(time.time())

    @app.get("/v1/models", summary="List the model's names")
    async def models() -> Response:
        card = {"object": "model", "created": started, "owned_by": "octavo", "root": model.root}
        cards = [{"id": name, **card, "max_model_len": model.max_length} for name in model.names]
        return JsonResponse({"object": "list", "data": cards})

    @app.get("/health", summary="Check that the engine can step")
    @app.get("/ping", summary="The same as /health")
    @app.post("/ping", include_in_schema=False)
    async def health() -> Response:
        if not await service.dispatcher.healthy():
            raise ApiError(503, service.dispatcher.failure or "the engine does not respond.")
        return Response()

    @app.get("/version", summary="Show Octavo's version")
    async def version() -> Response:
        return JsonResponse({"version": __version__})

    @app.get("/metrics", summary="Show metrics for Prometheus")
    async def metrics() -> Response:
        text = generate_latest(service.metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")


def _describe_bodies(document: dict[str, Any], names: list[str]) -> None:
    """FastAPI does not know the bodies, because they are parsed off the event loop."""
    references, definitions = models_json_schema(
        [(endpoint.body, "validation") for endpoint in ENDPOINTS.values()],
        ref_template="#/components/schemas/{model}",
    )
    document["components"] = {"schemas": definitions["$defs"]}
    for path, endpoint in ENDPOINTS.items():
        fields = definitions["$defs"][endpoint.body.__name__]["properties"]
        fields["model"] = {"type": "string", "enum": names}
        content = {"application/json": {"schema": references[endpoint.body, "validation"]}}
        operation = document["paths"][path]["post"]
        operation["requestBody"] = {"required": True, "content": content}
        operation["responses"]["4XX"] = {"description": "An error whose `param` names the field"}


async def _on_error(request: Request, error: Exception) -> Response:
    traceback.clear_frames(error.__traceback__)  # which hold the request, in cycles
    if isinstance(error, RequestError):
        return error_response(error)
    if isinstance(error, HTTPException):
        message = f"there is no route {request.method} {shown(request.scope['path'])}. See /docs."
        response = error_response(ApiError(error.status_code, message))
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, ClientDisconnect):
        return error_response(ApiError(499, "the client hung up."))
    return error_response(ApiError(500, "the server failed on this request. See its log."))


class _KeyGuard:
    def __init__(self, app: ASGIApp, keys: list[str], root: str) -> None:
        self._app = app
        self._keys = [os.fsencode(key) for key in keys]
        self._open = {prefix + path for prefix in ("", root) for path in _WITHOUT_KEY}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["path"] not in self._open and not self._bears_key(scope):
            app = error_response(ApiError(401, "send a valid key as `Authorization: Bearer KEY`."))
        await app(scope, receive, send)

    def _bears_key(self, scope: Scope) -> bool:
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        matches = [hmac.compare_digest(given.strip().encode("latin-1"), key) for key in self._keys]
        return scheme.lower() == "bearer" and any(matches)
