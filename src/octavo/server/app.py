"""The routes."""

import time
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import generate_latest
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from octavo import __version__
from octavo.server import updating
from octavo.server.core.errors import ApiError
from octavo.server.core.options import HttpOptions
from octavo.server.core.responses import ClaimedResponse, JsonResponse, error_response
from octavo.server.endpoints import ENDPOINTS, serves
from octavo.server.exchange import Exchange
from octavo.server.guard import Guard
from octavo.server.openai import history
from octavo.server.openai.tokenizing import tokenizer_info
from octavo.server.service import Service
from octavo.spec.errors import RequestError, shown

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
        listed = serves(service.model.frontend, path)
        app.post(path, summary=endpoint.summary, include_in_schema=listed)(_handler(service, path))
    updating.add_routes(app, service, options)
    _add_store_routes(app, service)
    _add_status_routes(app, service)
    _describe_bodies(app.openapi(), [*service.model.names, *service.model.adapters.named])
    for kind in (RequestError, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)
    app.add_middleware(Guard, keys=options.keys, root=root)
    # Added last, so that it is outermost: a browser's preflight bears no key.
    origins = ["*"] if options.allowed_origins is None else options.allowed_origins
    app.add_middleware(
        CORSMiddleware,
        allow_origins=origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["x-request-id", "request-id"],
    )
    return app


def _handler(service: Service, path: str) -> Callable[[], Awaitable[Response]]:
    async def post() -> Response:
        return Exchange(service, path)

    return post


def _add_store_routes(app: FastAPI, service: Service) -> None:
    @app.get("/v1/responses/{response_id}", summary="Show a stored response")
    async def retrieve(response_id: str, request: Request) -> Response:
        if request.query_params.get("stream", "false").lower() != "false":
            raise RequestError("a stored response cannot stream. Leave stream out.", "stream")
        stored = history.find(service.store, request.scope["trace"].owner, response_id, None)
        return ClaimedResponse(stored.response, service.budget)

    @app.delete("/v1/responses/{response_id}", summary="Delete a stored response")
    async def delete(response_id: str, request: Request) -> Response:
        history.find(service.store, request.scope["trace"].owner, response_id, None, delete=True)
        return JsonResponse({"id": response_id, "object": "response", "deleted": True})


def _add_status_routes(app: FastAPI, service: Service) -> None:
    model, started = service.model, int(time.time())

    @app.get("/v1/models", summary="List the model's names and its adapters")
    async def models() -> Response:
        card = {"object": "model", "created": started, "owned_by": "octavo", "root": model.root}
        card |= {"parent": None, "max_model_len": model.max_length}
        cards = [{"id": name, **card} for name in model.names]
        for name, adapter in model.adapters.named.items():
            parent = adapter.base_model_name or model.names[0]
            cards.append({"id": name, **card, "root": adapter.lora_path, "parent": parent})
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

    @app.get("/load", summary="Count the requests that are running or waiting")
    async def load() -> Response:
        return JsonResponse({"server_load": service.dispatcher.jobs})

    @app.get("/tokenizer_info", summary="Show the tokenizer's settings and chat template")
    async def info() -> Response:
        return JsonResponse(tokenizer_info(model))

    @app.post("/reset_prefix_cache", summary="Forget all cached prefixes")
    async def reset() -> Response:
        service.dispatcher.reset_prefix_cache()
        return JsonResponse({"success": True})

    @app.get("/metrics", summary="Show metrics for Prometheus")
    async def metrics() -> Response:
        text = generate_latest(service.metrics)
        return Response(text, media_type="text/plain; version=0.0.4")


def _describe_bodies(document: dict[str, Any], names: list[str]) -> None:
    """FastAPI does not know the bodies, because they are parsed off the event loop."""
    bodies = {path: endpoint.body for path, endpoint in ENDPOINTS.items()} | updating.BODIES
    bodies = {path: body for path, body in bodies.items() if path in document["paths"]}
    references, definitions = models_json_schema(
        [(body, "validation") for body in bodies.values()],
        ref_template="#/components/schemas/{model}",
    )
    document["components"]["schemas"] |= definitions["$defs"]
    for path, body in bodies.items():
        fields = definitions["$defs"][body.__name__]["properties"]
        fields["model"] = {"type": "string", "enum": names}
        content = {"application/json": {"schema": references[body, "validation"]}}
        operation = document["paths"][path]["post"]
        operation["requestBody"] = {"required": True, "content": content}
        operation["responses"]["4XX"] = {"description": "An error whose `param` names the field"}


async def _on_error(request: Request, error: Exception) -> Response:
    traceback.clear_frames(error.__traceback__)  # which hold the request, in cycles
    trace = request.scope.get("trace")
    if isinstance(error, RequestError):
        return error_response(error, trace)
    if isinstance(error, HTTPException):
        message = f"there is no route {request.method} {shown(request.scope['path'])}. See /docs."
        response = error_response(ApiError(error.status_code, message), trace)
        response.headers.update(error.headers or {})
        return response
    return error_response(ApiError(500, "the server failed on this request. See its log."), trace)
