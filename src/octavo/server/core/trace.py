"""A request's id, which is in its answer, its errors and its line in the log."""

import logging
import re
import time
import uuid
from typing import Any

from octavo.server.core import limits
from octavo.server.core.errors import Describe, describe
from octavo.server.core.job import Job
from octavo.spec.errors import RequestError

_ID = re.compile(rf"[!-~](?:[ -~]{{,{limits.REQUEST_ID - 2}}}[!-~])?")
_log = logging.getLogger("uvicorn.access")  # so that the flags for that line rule this one too


class Trace:
    def __init__(self, form: Describe = describe, owner: int = 0) -> None:
        """`form` is that of the route's errors, and `owner` is the place of the request's key."""
        self.id = self.nonce = uuid.uuid4().hex  # which stays, whatever the client calls it
        self.owner = owner
        self.arrived = time.monotonic()
        self._form = form

    @property
    def headers(self) -> list[tuple[bytes, bytes]]:
        """OpenAI's clients read the first, and Anthropic's the second."""
        return [(name, self.id.encode()) for name in (b"x-request-id", b"request-id")]

    def rename(self, given: str) -> bool:
        """Returns whether it is fit for a header and the log. The first that is holds."""
        fit = bool(_ID.fullmatch(given))
        if fit and self.id == self.nonce:
            self.id = given
        return fit

    def refusal(self, error: RequestError) -> tuple[int, dict[str, Any]]:
        status, body = self._form(error)
        return status, body | {"request_id": self.id}

    def log(self, path: str, status: int, job: Job | None = None) -> None:
        """An error's message may quote a prompt, so only its status is given."""
        counts = first = ""
        if job:
            counts = f", {job.prompt_tokens} prompt tokens ({job.cached} cached), "
            counts += f"{job.written} generated"
            first = f", first token at {job.began - self.arrived:.3f} s" if job.began else ""
        seconds = time.monotonic() - self.arrived
        _log.info("Request %s: %s %d%s%s, %.3f s", self.id, path, status, counts, first, seconds)
