"""Errors with a status, and their usual form, which is OpenAI's."""

from collections.abc import Callable
from typing import Any

from octavo.spec.errors import RequestError

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class ApiError(RequestError):
    """A failure with a status of its own. Any other `RequestError` is a 400."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message, param)
        self.status = status


Describe = Callable[[RequestError], tuple[int, dict[str, Any]]]


def describe(error: RequestError) -> tuple[int, dict[str, Any]]:
    """The status and the body."""
    status = error.status if isinstance(error, ApiError) else 400
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    fields = {"message": str(error), "type": kind, "param": error.param, "code": status}
    return status, {"error": fields}
