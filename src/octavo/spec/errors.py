"""Errors whose message is meant for the user: each names the cause and the fix."""

import difflib
import signal
from collections.abc import Iterable


class OctavoError(ValueError):
    """Input that Octavo refuses. Commands print the message and exit with status 2."""


class RequestError(OctavoError):
    """A bad request. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class RankError(OctavoError):
    """A rank could not start, died or hung. The others have been ended."""


def describe_exit(status: int) -> str:
    """How a child process ended."""
    if status == -signal.SIGKILL:
        return "was killed (SIGKILL, often for lack of memory)"
    return f"died of signal {-status}" if status < 0 else f"exited with status {status}"


def suggest(word: str, choices: Iterable[str]) -> str:
    """A hint for a word that is not among the choices: the nearest one, or all of them."""
    valid = list(choices)
    if nearest := difflib.get_close_matches(word, valid, n=1):
        return f"did you mean {nearest[0]}?"
    return f"choose from {', '.join(valid)}" if len(valid) <= 16 else "see --help"


def shown(value: object) -> str:
    """A user's value, escaped and cut short for a message."""
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge integer"
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def first_line(error: BaseException) -> str:
    """The gist of a library's exception, for quoting in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(". ") if lines else type(error).__name__
