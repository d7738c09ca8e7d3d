"""`/v1/completions`"""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from octavo.server.common.answer import Context, Json
from octavo.server.core import limits
from octavo.server.core.encoding import Later
from octavo.server.core.job import Growth
from octavo.server.openai import offsets
from octavo.server.openai.choices import Choices
from octavo.server.openai.schemas import CompletionBody
from octavo.spec.batch import SamplerOutput
from octavo.spec.errors import RequestError
from octavo.spec.scores import Scores, ranked

_MAX_TOKENS = 16


@dataclass
class _Scored:
    """A choice with logprobs. Those of text that may begin a stop string wait with that text."""

    counter: offsets.Offsets
    sent: int  # characters
    held: list[SamplerOutput] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)


class Completion(Choices):
    PREFIX = "cmpl"
    WHOLE = CHUNK = "text_completion"

    def __init__(self, context: Context, body: CompletionBody) -> None:
        super().__init__(context, body)
        model, claim, prompts = context.model, context.claim, _prompts(body)
        # To score a prompt alone, one token is drawn and never shown.
        self._echo_only = body.echo and body.max_tokens == 0
        settled: Json = {"logprobs": body.logprobs}
        if body.max_tokens is None or self._echo_only:
            settled["max_tokens"] = 1 if self._echo_only else max(_MAX_TOKENS, body.min_tokens or 0)
        if body.echo and body.prompt_logprobs is None:
            settled["prompt_logprobs"] = body.logprobs
        for prompt in prompts:
            context.log_prompt(prompt)
        self.job, texts = model.accept(prompts, body, model.params(body, **settled), claim)
        self._echoes = [
            text or model.input_processor.tokenizer("echo").decode(list(request.prompt))
            for text, request in zip(texts, self.job.requests, strict=True)
            if body.echo
        ]
        claim.hold({"echo": 4 * sum(map(len, self._echoes))})
        self._scored: dict[int, _Scored] = {}

    def _written(self) -> int:
        return 0 if self._echo_only else super()._written()

    def _own_fields(self, growth: Growth) -> Json | None:
        text, scores = growth.text.decode(), growth.scores
        if not (text or growth.first or growth.finish_reason or scores or self._with_ids):
            return None
        choice = self._prompt_fields(growth.prompt) if growth.first else {}
        if self._echo_only:
            text, scores = "", scores and Scores()
            choice |= {"finish_reason": "length", "stop_reason": None}
            choice |= {"token_ids": []} if self._with_ids else {}
        echo = self._echoes[growth.prompt] if growth.first and self._echoes else ""
        choice["text"] = echo + text
        choice["logprobs"] = scores and self._logprobs(growth, scores, echo, text)
        return choice

    def _logprobs(self, growth: Growth, scores: Scores, echo: str, text: str) -> Json:
        state = self._scored.pop(growth.index, None)
        state = state or _Scored(offsets.Offsets(len(echo)), len(echo))
        state.sent += len(text)
        held, shown = state.held, self.job.rules.shown
        tokens = [*(each.token for each in held), *scores.tokens]
        logprobs: list[float | None] = [*(each.logprob for each in held), *scores.logprobs]
        places = state.offsets + [state.counter.next(shown(token)) for token in scores.tokens]
        count = len(places)
        if not growth.finish_reason:
            count = bisect.bisect(places, state.sent)
            state.held, state.offsets = [*held, *scores][count:], places[count:]
            self._scored[growth.index] = state
        tokens, logprobs = tokens[:count], logprobs[:count]
        places = [min(each, state.sent) for each in places[:count]]
        rows: Iterable[SamplerOutput | None] = itertools.islice(
            itertools.chain(held, scores), count
        )
        if growth.first and self._echoes:
            prompt, scored = self.job.requests[growth.prompt].prompt, self.job.prompt_scores
            special = self._model.input_processor.tokenizer("echo").special
            tokens[:0] = prompt
            logprobs[:0] = [None, *scored[growth.prompt].logprobs]
            places[:0] = offsets.in_prompt(echo, ((self._bytes(t), t in special) for t in prompt))
            rows = itertools.chain([None], scored[growth.prompt], rows)
        return {
            "tokens": [self._label(token) for token in tokens],
            "token_logprobs": logprobs,
            "top_logprobs": Later(row and self._top(row) for row in rows),
            "text_offset": places,
        }

    def _top(self, sampled: SamplerOutput) -> dict[str, float]:
        return {self._label(token): logprob for token, (logprob, _) in ranked(sampled).items()}


def _prompts(body: CompletionBody) -> Sequence[Any]:
    if isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int):
        return [body.prompt]
    count, n = len(body.prompt), body.n or 1
    if count * n > limits.CHOICES:
        raise RequestError(
            f"{count} prompts with n={n} exceed {limits.CHOICES} choices. Split the request.",
            "prompt",
        )
    return body.prompt
