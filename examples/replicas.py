"""Copies of `octavo serve` behind Ray Serve, for more traffic than one can take.

serve run examples.replicas:build model=MODEL replicas=4 cpus=16 flags="--kv-cache-dtype fp8"
"""

import asyncio
import shlex
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator

import aiohttp
from ray import serve
from starlette.requests import Request
from starlette.responses import StreamingResponse


@serve.deployment(max_ongoing_requests=256)  # the server batches them itself
class Replica:
    async def __init__(self, flags: list[str]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        path = f"{self._folder.name}/socket"
        self._server = subprocess.Popen(
            [sys.executable, "-m", "octavo", "serve", *flags, "--uds", path]
        )
        self._client = aiohttp.ClientSession(
            "http://octavo",
            connector=aiohttp.UnixConnector(path, limit=0),
            timeout=aiohttp.ClientTimeout(),
        )
        while self._server.poll() is None:
            try:
                return await self.check_health()
            except aiohttp.ClientError:
                await asyncio.sleep(0.5)
        raise RuntimeError("octavo serve did not start. The replica's log says why.")

    async def __call__(self, request: Request) -> StreamingResponse:
        answer = await self._client.request(
            request.method,
            request.url.path,
            data=await request.body(),
            headers={"Authorization": request.headers.get("authorization", "")},
        )

        async def body() -> AsyncIterator[bytes]:
            async with answer:  # closing it early aborts the request
                async for chunk in answer.content.iter_any():
                    yield chunk

        return StreamingResponse(body(), answer.status, media_type=answer.content_type)

    async def check_health(self) -> None:
        """Ray Serve replaces a replica that fails this."""
        async with self._client.get("/health") as answer:
            answer.raise_for_status()

    def __del__(self) -> None:
        self._server.kill()  # its engine and ranks follow
        self._folder.cleanup()


def build(arguments: dict[str, str]) -> serve.Application:
    cpus, gpus = int(arguments.get("cpus", 1)), int(arguments.get("gpus", 0))
    flags = [arguments["model"], "--cpu-threads", str(cpus)]
    return Replica.options(
        num_replicas=int(arguments.get("replicas", 2)),
        ray_actor_options={"num_cpus": cpus, "num_gpus": gpus},
    ).bind(flags + shlex.split(arguments.get("flags", "")))
