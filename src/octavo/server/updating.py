"""`/v1/load_lora_adapter` and `/v1/unload_lora_adapter`"""

from typing import TypeVar

from fastapi import FastAPI, Request, Response
from starlette.responses import PlainTextResponse

from octavo.console import log
from octavo.server.common import bodies
from octavo.server.common.schemas import Body
from octavo.server.core import limits
from octavo.server.core.budget import Claim
from octavo.server.core.errors import ApiError
from octavo.server.core.options import UPDATING, HttpOptions
from octavo.server.exchange import upload
from octavo.server.service import Service

B = TypeVar("B", bound=Body)


class UnloadBody(Body):
    LABELS = ("lora_int_id",)

    lora_name: str


class LoadBody(UnloadBody):
    lora_path: str
    load_inplace: bool = False


BODIES: dict[str, type[Body]] = {
    "/v1/load_lora_adapter": LoadBody,
    "/v1/unload_lora_adapter": UnloadBody,
}


def add_routes(app: FastAPI, service: Service, options: HttpOptions) -> None:
    allowed = options.updates_adapters and bool(service.model.plan.config.adapter_slots)
    if allowed and not options.keys:
        log.warning("Any client may load adapters from this machine's files. Pass --api-key.")

    async def read(request: Request, kind: type[B], claim: Claim) -> B:
        if not allowed:
            fix = f"Start the server with --enable-lora and {UPDATING}=true."
            raise ApiError(404, f"adapters cannot be loaded or unloaded at run time. {fix}")
        data = await upload(request, claim, limits.ADAPTER_BODY_BYTES)
        return bodies.validate(bodies.read_object(data), kind)

    @app.post("/v1/load_lora_adapter", summary="Load an adapter", include_in_schema=allowed)
    async def load(request: Request) -> Response:
        with Claim(service.budget) as claim:
            body = await read(request, LoadBody, claim)
            await service.model.adapters.load(
                body.lora_name, body.lora_path, None, body.load_inplace
            )
        return _success(body.lora_name, "added")

    @app.post("/v1/unload_lora_adapter", summary="Unload an adapter", include_in_schema=allowed)
    async def unload(request: Request) -> Response:
        with Claim(service.budget) as claim:
            body = await read(request, UnloadBody, claim)
            await service.model.adapters.unload(body.lora_name)
        return _success(body.lora_name, "removed")


def _success(name: str, done: str) -> Response:
    return PlainTextResponse(f"Success: LoRA adapter '{name}' {done} successfully.")
