"""A client of an OpenAI-compatible server, for `chat` and `bench serve`."""

import asyncio
import json
import os
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
import msgspec

from octavo.spec.errors import OctavoError, RequestError, first_line
from octavo.spec.speculation import Acceptance

_RETRY_SECONDS = 0.5
_DRAFTS = "vllm:spec_decode_num_"


class ApiClient:
    """Make it within an event loop, and close it. A refusal is a `RequestError`."""

    def __init__(
        self, url: str, api_key: str | None = None, headers: dict[str, str] | None = None
    ) -> None:
        url = url if "://" in url else f"http://{url}"
        self._url = url.rstrip("/").removesuffix("/v1")
        key = api_key or os.environ.get("OPENAI_API_KEY")
        self._session = aiohttp.ClientSession(
            headers=({"authorization": f"Bearer {key}"} if key else {}) | (headers or {}),
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=30),
            read_bufsize=2**20,  # which also bounds a line
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def models(self, patience: float = 0) -> list[dict[str, Any]]:
        """Asks again for `patience` seconds, while a server starts."""
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            with suppress(OctavoError, TimeoutError):
                return await asyncio.wait_for(self.models(), deadline - time.monotonic())
            await asyncio.sleep(_RETRY_SECONDS)
        async with self._ask("GET", "/v1/models") as response:
            match await response.json():
                case {"data": [{"id": str()}, *_] as cards}:
                    return cards
        raise OctavoError(f"{self._url} lists no model. Check the address.")

    async def acceptance(self) -> Acceptance:
        """The server's counts of drafts so far. They are zero if it shows none."""
        from prometheus_client.parser import text_string_to_metric_families as parse

        totals, places = Counter[str](), Counter[int]()
        with suppress(OctavoError, ValueError):
            async with self._ask("GET", "/metrics") as response:
                lines = [line for line in (await response.text()).splitlines() if _DRAFTS in line]
            for sample in (each for family in parse("\n".join(lines)) for each in family.samples):
                if (name := sample.name.removeprefix(_DRAFTS)) == "accepted_tokens_per_pos_total":
                    places[int(sample.labels.get("position", 0))] += int(sample.value)
                else:
                    totals[name.removesuffix("_total")] += int(sample.value)
        counts = totals["drafts"], totals["draft_tokens"], totals["accepted_tokens"]
        return Acceptance(*counts, [places[at] for at in sorted(places)])

    async def post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        async with self._ask("POST", path, body) as response:
            return msgspec.json.decode(await response.read(), type=dict)

    async def stream(self, path: str, body: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        async with self._ask("POST", path, body | {"stream": True}) as response:
            done = False
            async for line in response.content:
                data = line.removeprefix(b"data:").strip() if line.startswith(b"data:") else b""
                if data == b"[DONE]":
                    done = True
                elif data:
                    if "error" in (chunk := json.loads(data)):
                        raise RequestError(_message(data))
                    yield chunk
            if not done:
                raise OctavoError(f"the stream from {self._url} broke off.")

    @asynccontextmanager
    async def _ask(
        self, method: str, path: str, body: Any = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(method, self._url + path, json=body) as response:
                if response.status != 200:
                    problem = _message(await response.read())
                    raise RequestError(f"the server answered {response.status}: {problem}")
                yield response
        except (
            aiohttp.ClientError,
            TimeoutError,
            json.JSONDecodeError,
            msgspec.DecodeError,
        ) as error:
            raise OctavoError(
                f"no answer from {self._url} ({first_line(error)}). "
                "Start `octavo serve`, or check the address."
            ) from None


def _message(data: bytes) -> str:
    try:
        return str(json.loads(data)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return repr(data[:200].decode(errors="replace"))
