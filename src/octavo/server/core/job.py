"""The choices of one API request, from the engine's events until they are taken to be sent."""

import asyncio
import time
from array import array
from dataclasses import dataclass, field
from typing import Any

from octavo.frontend.detokenizer import Detokenizer, TextRules
from octavo.server.core import limits
from octavo.server.core.budget import Claim
from octavo.server.core.errors import ApiError
from octavo.spec.adapters import Adapter
from octavo.spec.errors import RequestError
from octavo.spec.request import Event, Request
from octavo.spec.scores import SCORE_BYTES, Scores

_ID_BYTES = 4


@dataclass(slots=True)
class Growth:
    """What a choice has gained since it was last taken. Texts are UTF-8, but for `CALL_FRAME`."""

    index: int  # choices are numbered through all the prompts
    prompt: int
    first: bool
    scores: Scores | None
    thought: bytearray = field(default_factory=bytearray)
    text: bytearray = field(default_factory=bytearray)
    tokens: array = field(default_factory=lambda: array("i"))
    finish_reason: str | None = None
    stop_reason: int | str | None = None


class Job:
    """Nothing queues here: a slow reader gets larger pieces."""

    def __init__(
        self, requests: list[Request], rules: TextRules, stream: bool, claim: Claim
    ) -> None:
        self.requests = requests
        self.rules = rules
        self.unfinished = self.choices = len(requests) * rules.params.n
        self.prompt_tokens = sum(len(each.prompt) for each in requests)
        self.written = self.cached = 0  # tokens
        self.thought = 0  # tokens up to the last thought's end, if there is one choice
        self.began: float | None = None  # when the first token came
        self.prompt_scores: dict[int, Scores] = {}
        self.unread: int | None = None  # counts tokens while the reader is held up
        self.adapter: Adapter | None = None  # of all its requests
        self.adapter_name = ""
        self._stream = stream
        self._claim = claim
        self._texts: dict[int, Detokenizer] = {}
        self._grown: dict[int, Growth] = {}
        self._held = 0  # bytes in those
        self._claimed = claim.size(self._part)
        self._errors: list[RequestError] = []
        self._changed = asyncio.Event()

    @property
    def over(self) -> bool:
        return not self.unfinished and not self._grown

    def update(self, prompt: int, event: Event) -> tuple[str | None, int]:
        """Takes a token of an unfinished choice. Raises if there is no room for it.

        Returns why the choice has ended, if it has, and how many tokens it has.
        """
        params, index = self.rules.params, prompt * self.rules.params.n + event.choice
        if first := index not in self._texts:
            self._texts[index] = Detokenizer(self.rules)
            self.began = self.began or time.monotonic()
            self.cached += 0 if event.choice else event.cached_tokens
            if event.prompt_scores is not None:
                self.prompt_scores[prompt] = event.prompt_scores
        if index not in self._grown:
            scores = None if params.logprobs is None else Scores()
            self._grown[index] = Growth(index, prompt, first, scores)
        growth, text = self._grown[index], self._texts[index]
        thought, answer = (each.encode(errors="surrogatepass") for each in text.push(event))
        growth.thought += thought
        growth.text += answer
        growth.tokens.append(event.sampled.token)
        self.written += 1
        if thought:
            self.thought = text.count
        self._held += len(thought) + len(answer) + _ID_BYTES
        if growth.scores is not None:
            growth.scores.append(event.sampled)
            self._held += SCORE_BYTES * (2 + len(event.sampled.top))
        if text.finish_reason:
            growth.finish_reason, growth.stop_reason = text.finish_reason, text.stop_reason
            del self._texts[index]
            self.unfinished -= 1
        if self._stream or not self.unfinished:
            self._changed.set()
        self._bound(1 + len(event.sampled.top))
        return text.finish_reason, text.count

    def fail(self, error: RequestError) -> None:
        self._errors.append(error)
        self._grown.clear()
        self._changed.set()

    async def take(self) -> list[Growth]:
        """The choices that grew since the last call. Unless streamed, it waits for the end."""
        await self._changed.wait()
        self._changed.clear()
        if self._errors:
            raise self._errors.pop(0)  # or its traceback would keep the job alive
        scored = self.rules.params.prompt_logprobs is not None  # which comes with choice 0
        ready = [i for i, g in self._grown.items() if not scored or g.prompt in self.prompt_scores]
        self._held = 0
        return [self._grown.pop(index) for index in sorted(ready)]

    @property
    def _part(self) -> str:
        return "max_tokens" if self.rules.params.logprobs is None else "logprobs"

    def _bound(self, entries: int) -> None:
        if self._held > self._claimed:  # the estimate assumed usual tokens, and a usual length
            self._claimed = self._held * 5 // 4
            self._claim.hold({self._part: self._claimed})
        if self.unread is not None:
            self.unread += entries
            if self.unread > limits.UNREAD_TOKENS:
                raise ApiError(408, "the client stopped reading the stream.")


class PoolingJob(Job):
    """Each request has one event, with its result."""

    def __init__(self, requests: list[Request], rules: TextRules, claim: Claim) -> None:
        super().__init__(requests, rules, False, claim)
        self.pooled: list[Any] = [None] * len(requests)

    def update(self, prompt: int, event: Event) -> tuple[str | None, int]:
        self.pooled[prompt] = event.pooled
        self.cached += event.cached_tokens
        self.unfinished -= 1
        if not self.unfinished:
            self._changed.set()
        return event.finish_reason, 0
