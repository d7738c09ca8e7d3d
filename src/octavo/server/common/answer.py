"""What the server needs of any dialect's answer."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from octavo.console import log
from octavo.server.common.model import ServedModel
from octavo.server.core import limits
from octavo.server.core.budget import Claim
from octavo.server.core.encoding import pieces
from octavo.server.core.job import Growth, Job
from octavo.server.core.store import Store
from octavo.server.core.trace import Trace
from octavo.spec.errors import RequestError

Json = dict[str, Any]

LIGHT = 2**14  # characters, or about a millisecond


class Context(NamedTuple):
    """What a route has, besides the body."""

    model: ServedModel
    store: Store
    claim: Claim
    trace: Trace

    def log_prompt(self, prompt: str | list[int]) -> None:
        if (options := self.model.options).enable_log_requests:
            most = min(options.max_log_len, limits.LOGGED_PROMPT)
            cut = "..." * (len(prompt) > most)
            log.info("Request %s: prompt %r%s", self.trace.id, prompt[:most], cut)


class Answer(ABC):
    job: Job

    @abstractmethod
    def whole(self, grown: list[Growth]) -> Json: ...

    @abstractmethod
    def heavy(self, grown: list[Growth]) -> bool:
        """Whether these take too long to write on the event loop."""


class Streamable(Answer):
    """A whole answer is a stream that is read only once, at its end, so the two cannot differ."""

    stream: bool

    @abstractmethod
    def events(self, grown: list[Growth], last: bool) -> Iterator[str]:
        """The stream's text for what has grown."""

    @abstractmethod
    def failure(self, error: RequestError) -> Iterator[str]:
        """The end of a stream that cannot go on."""


def server_sent(events: Iterable[Json], named: bool = False) -> Iterator[str]:
    for event in events:
        yield f"event: {event['type']}\ndata: " if named else "data: "
        yield from pieces(event)
        yield "\n\n"
