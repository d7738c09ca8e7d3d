"""Answers a file in OpenAI's batch format."""

import asyncio
import json
import time
from typing import Any

from octavo.console import log, progress
from octavo.server.batch.requests import Line
from octavo.server.batch.results import Results
from octavo.server.common import bodies
from octavo.server.common.answer import Answer
from octavo.server.core.budget import Claim
from octavo.server.core.encoding import pieces
from octavo.server.core.errors import ApiError, describe
from octavo.server.core.trace import Trace
from octavo.server.endpoints import ENDPOINTS, refusal, serves
from octavo.server.service import Service
from octavo.spec.errors import RequestError, shown, suggest

_IN_FLIGHT = 512


async def run_batch(service: Service, lines: list[Line], results: Results) -> None:
    """Stops early if the engine dies."""
    first_use = {
        repr(line.custom_id): line.number for line in reversed(lines) if line.custom_id is not None
    }
    pending = iter([line for line in lines if line.id not in results.done])

    async def work() -> None:
        for line in pending:
            try:
                if (first := first_use.get(repr(line.custom_id), line.number)) != line.number:
                    raise RequestError(f"line {first} has the same custom_id.", "custom_id")
                status, body = 200, await _answer(service, line)
            except RequestError as error:
                if service.dispatcher.failure:
                    return
                status, body = describe(error)
                body["error"]["message"] = f"line {line.number}: {error}"
                log.warning("%s", body["error"]["message"])
            results.add(line, status, body)
            advance(1)

    results.start()
    with progress("Answering", len(lines) - len(results.done)) as advance:
        workers = [asyncio.create_task(work()) for _ in range(_IN_FLIGHT)]
        try:
            await asyncio.gather(*workers)
        finally:  # if one cannot write, the others end while the engine is still there
            for worker in workers:
                worker.cancel()
            await asyncio.wait(workers)


async def _answer(service: Service, line: Line) -> Any:
    path, data = _request(line)
    if path != "/invocations" and not serves(service.model.frontend, path):
        raise RequestError(refusal(service.model.frontend, path), "url")
    while True:
        try:
            with Claim(service.budget) as claim:
                result = await service.prepare(path, data, claim, Trace())
                if isinstance(result, Answer):
                    with service.dispatcher.running(result.job, time.monotonic()):
                        result = result.whole(await result.job.take())
                return json.loads("".join(pieces(result)))
        except ApiError as error:
            if error.status != 429:
                raise
            await asyncio.sleep(1)


def _request(line: Line) -> tuple[str, bytes]:
    fields = bodies.read_object(line.data)
    path, body = str(fields.get("url")).strip().lower().rstrip("/"), fields.get("body")
    if not isinstance(fields.get("custom_id"), str | int):
        raise RequestError("custom_id is missing. Give each line its own.", "custom_id")
    if str(fields.get("method") or "POST").strip().upper() != "POST":
        raise RequestError(f"method must be POST, not {shown(fields['method'])}.", "method")
    if path not in ENDPOINTS:
        hint = suggest(path, ENDPOINTS)
        raise RequestError(f"url cannot be {shown(fields.get('url'))}; {hint}", "url")
    if not isinstance(body, dict):
        raise RequestError("body must be a JSON object.", "body")
    if body.pop("stream", None):
        raise RequestError("a batch cannot stream. Leave stream out.", "stream")
    return path, json.dumps(body).encode()
