"""What a server and its engine's process say to each other, over a socket that only they hold."""

import pickle
import struct
from typing import Any, NamedTuple

from octavo.spec.adapters import Factors
from octavo.spec.request import Event, Request
from octavo.spec.speculation import Acceptance

HEADER = struct.Struct("<Q")  # the length of the pickle that follows
BUFFER_BYTES = 2**14  # of steps in transit: a new request's first token queues behind them


class Add(NamedTuple):
    """The prompts of one API request. In one pickle, what they share is sent and held once."""

    requests: list[Request]
    adapter: bytes | None = None  # the digest of one that the engine holds


class AdapterPart(NamedTuple):
    """An adapter comes a site at a time, so that requests can pass it."""

    digest: bytes
    site: str
    factors: Factors


class DropAdapter(NamedTuple):
    """No later request has it."""

    digest: bytes


class Abort(NamedTuple):
    request_ids: list[str]
    choice: int | None


class ResetPrefixCache(NamedTuple):
    """Requests that are added after it hit nothing that was cached before."""


class Ping(NamedTuple):
    """Sent to the engine, and sent back with how long its present step has taken."""

    step_seconds: float = 0.0


class Load(NamedTuple):
    running: int = 0
    waiting: int = 0
    used_blocks: int = 0
    preemptions: int = 0
    offloaded_bytes: int = 0


class StepOutput(NamedTuple):
    began: float  # on the monotonic clock, which processes share
    started: list[str]  # the requests that ran for the first time
    events: list[Event]
    load: Load
    acceptance: Acceptance


def pack(message: Any) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(data)) + data


def receive(stream: Any) -> Any:
    """The next message of a blocking stream, or None once the other side is gone."""
    try:
        (size,) = HEADER.unpack(stream.read(HEADER.size))
        return pickle.loads(stream.read(size))
    except (OSError, EOFError, struct.error, pickle.UnpicklingError):
        return None
