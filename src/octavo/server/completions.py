"""`/v1/completions`"""

import codecs
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from octavo.server import limits
from octavo.server.answer import Answer, Growth, Json
from octavo.server.model import ServedModel
from octavo.server.schemas import CompletionBody
from octavo.spec.errors import RequestError
from octavo.spec.outputs import Logprob

_MAX_TOKENS = 16


class _Offsets:
    """Counts the characters before each token, of which several may share one."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._characters = 0

    def next(self, data: bytes) -> int:
        offset = self._characters
        self._characters += len(self._decoder.decode(data))
        return offset


class Completion(Answer):
    PREFIX = "cmpl"
    WHOLE = CHUNK = "text_completion"

    def __init__(self, model: ServedModel, body: CompletionBody) -> None:
        super().__init__(model, body)
        # To score a prompt alone, one token is drawn and never shown.
        self._echo_only = body.echo and body.max_tokens == 0
        settled: Json = {"logprobs": body.logprobs}
        if body.max_tokens is None or self._echo_only:
            settled["max_tokens"] = 1 if self._echo_only else max(_MAX_TOKENS, body.min_tokens or 0)
        if body.echo and body.prompt_logprobs is None:
            settled["prompt_logprobs"] = body.logprobs
        params = model.params(body, **settled)
        self.replies = [model.accept(prompt, body, params) for prompt in _prompts(body)]
        self._echoes = {
            reply.request.id: reply.output.prompt
            or model.intake.tokenizer("echo").decode(reply.request.prompt)
            for reply in (self.replies if body.echo else ())
        }
        self._offsets: defaultdict[int, _Offsets] = defaultdict(_Offsets)

    def _written(self) -> int:
        return 0 if self._echo_only else super()._written()

    def _choice(self, index: int, growth: Growth) -> Json | None:
        reply, first, text, tokens, logprobs, finish_reason = growth
        if not (text or first or finish_reason or logprobs or self._with_ids):
            return None
        choice = self._prompt_fields(reply) if first else {}
        scores: list[dict[int, Logprob] | None] = list(logprobs or ())
        if self._echo_only:
            text, tokens, scores = "", [], []
            choice |= {"finish_reason": "length", "stop_reason": None}
            choice |= {"token_ids": []} if self._with_ids else {}
        if first and self._echoes:
            text, tokens = self._echoes[reply.request.id] + text, reply.request.prompt + tokens
            scores = [*(reply.output.prompt_logprobs or ()), *scores]
        choice["text"] = text
        choice["logprobs"] = None if logprobs is None else self._logprobs(index, tokens, scores)
        return choice

    def _logprobs(
        self, index: int, tokens: list[int], scores: list[dict[int, Logprob] | None]
    ) -> Json:
        return {
            "tokens": [self._label(token) for token in tokens],
            "token_logprobs": [
                each[token].logprob if each else None
                for token, each in zip(tokens, scores, strict=True)
            ],
            "top_logprobs": [
                each and {self._label(token): score.logprob for token, score in each.items()}
                for each in scores
            ],
            "text_offset": [self._offsets[index].next(self._bytes(token)) for token in tokens],
        }


def _prompts(body: CompletionBody) -> Sequence[Any]:
    if isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int):
        return [body.prompt]
    count, n = len(body.prompt), body.n or 1
    if count * n > limits.CHOICES:
        raise RequestError(
            f"{count} prompts with n={n} exceed {limits.CHOICES} choices. Split the request.",
            "prompt",
        )
    # Each prompt takes a copy of the other fields to the engine.
    if (
        count * len(repr(body.model_dump(exclude={"prompt"}, exclude_none=True)))
        > limits.BODY_BYTES
    ):
        raise RequestError(
            f"the parameters, once for each of {count} prompts, exceed {limits.BODY_BYTES} bytes. "
            "Split the request.",
            "prompt",
        )
    return body.prompt
