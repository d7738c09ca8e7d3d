"""Answers a file in OpenAI's batch format."""

import asyncio
import codecs
import hashlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from octavo.console import log, progress
from octavo.server import bodies
from octavo.server.answer import Answer
from octavo.server.dispatch import Job
from octavo.server.errors import ApiError, describe
from octavo.server.service import ENDPOINTS, Service
from octavo.spec.errors import OctavoError, RequestError, shown, suggest
from octavo.spec.files import read_text

_IN_FLIGHT = 512


class Line(NamedTuple):
    number: int
    id: str  # the same in every run of this line on this model
    data: bytes


def read_lines(path: str, model: str) -> list[Line]:
    """Lines stay bytes, so that one in another encoding fails alone."""
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise OctavoError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = read_text(path).encode()
    if _is_array(data):
        raise OctavoError(
            f"{path} is a JSON array. Write one request on each line, with no commas."
        )
    lines = []
    for number, line in enumerate(data.splitlines(), 1):
        if line := line.removeprefix(codecs.BOM_UTF8).strip(b" \t\x1a"):
            digest = hashlib.sha256(f"{model!a} {number} ".encode() + line).hexdigest()
            lines.append(Line(number, f"batch_req_{digest[:32]}", line))
    if not lines:
        raise OctavoError(f"{path} holds no requests. Write one JSON object on each line.")
    return lines


def _is_array(data: bytes) -> bool:
    try:
        return isinstance(json.loads(data), list)
    except (ValueError, RecursionError):
        return False


class Results:
    """The output file. A result is in it as soon as it is finished."""

    def __init__(self, path: str, lines: list[Line]) -> None:
        self._path = Path(path).resolve() if os.path.isfile(path) else Path(path)
        self._ids = [line.id for line in lines]
        self.done = dict(self._left_by_last_run())
        self.failed = 0

    def start(self) -> None:
        self._rewrite()

    def add(self, result: dict[str, Any]) -> None:
        self.failed += result["error"] is not None
        self.done[result["id"]] = text = json.dumps(result).encode() + b"\n"
        with self._path.open("ab") as file:
            file.write(text)

    def finish(self) -> None:
        """Puts the results in the order of the input."""
        self._rewrite()

    def _rewrite(self) -> None:
        if self._path.is_file():  # as opposed to a pipe or a terminal
            draft = self._path.with_name(f".{self._path.name}.{os.getpid()}")
            draft.touch(self._path.stat().st_mode)
            draft.write_bytes(b"".join(self.done.get(each, b"") for each in self._ids))
            draft.replace(self._path)

    def _left_by_last_run(self) -> Iterator[tuple[str, bytes]]:
        """The answers of an interrupted run on these lines. One that got to its end is redone."""
        results = {}
        for text in self._path.read_bytes().splitlines() if self._path.is_file() else ():
            try:
                result = json.loads(text)
                results[result["id"]] = result["error"], text + b"\n"
            except (ValueError, LookupError, TypeError):  # cut off, or not ours
                continue
        known = [each for each in self._ids if each in results]
        if len(known) < len(self._ids):
            yield from ((each, results[each][1]) for each in known if not results[each][0])


async def run_batch(service: Service, lines: list[Line], results: Results) -> None:
    """Stops early if the engine dies."""
    first_use: dict[str, int] = {}
    for line in reversed(lines):
        if (custom_id := _custom_id(line)) is not None:
            first_use[repr(custom_id)] = line.number
    pending = iter([line for line in lines if line.id not in results.done])

    async def work() -> None:
        for line in pending:
            custom_id = _custom_id(line)
            try:
                if (first := first_use.get(repr(custom_id), line.number)) != line.number:
                    raise RequestError(f"line {first} has the same custom_id.", "custom_id")
                status, body = 200, await _answer(service, line)
            except RequestError as error:
                if service.dispatcher.failure:
                    return
                status, body = describe(error)
                body["error"]["message"] = f"line {line.number}: {error}"
                log.warning("%s", body["error"]["message"])
            response = {"status_code": status, "request_id": line.id, "body": body}
            result = {"id": line.id, "custom_id": custom_id, "response": response}
            results.add(result | {"error": body.get("error")})
            advance(1)

    results.start()
    with progress("Answering", len(lines) - len(results.done)) as advance:
        await asyncio.gather(*(work() for _ in range(_IN_FLIGHT)))
    results.finish()


def _custom_id(line: Line) -> str | int | None:
    try:
        custom_id = bodies.read_object(line.data).get("custom_id")
    except RequestError:
        return None
    return custom_id if isinstance(custom_id, str | int) else None


async def _answer(service: Service, line: Line) -> Any:
    path, data = _request(line)
    while True:
        try:
            answer = await service.prepare(path, data)
            if not isinstance(answer, Answer):
                return answer
            job = Job(answer.replies, False, time.monotonic())
            with service.dispatcher.running(job):
                await job.wait()
            return answer.whole()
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
