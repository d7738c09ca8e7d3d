"""What completions and chats have in common: a list of choices."""

import itertools
import time
from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from octavo.server.common.answer import LIGHT, Context, Json, Streamable, server_sent
from octavo.server.core.encoding import Later
from octavo.server.core.job import Growth
from octavo.server.openai.schemas import ChoicesBody, StreamOptions
from octavo.spec.batch import SamplerOutput
from octavo.spec.errors import RequestError
from octavo.spec.scores import ranked

_DONE = "data: [DONE]\n\n"


class Choices(Streamable):
    PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(self, context: Context, body: ChoicesBody) -> None:
        if body.stream_options and not body.stream:
            raise RequestError("stream_options needs stream to be true.", "stream_options")
        self.stream = body.stream
        self._model = model = context.model
        self._trace = context.trace
        self._usage = body.stream_options or StreamOptions()
        self._usage.include_usage |= model.options.enable_force_include_usage
        self._by_id = body.return_tokens_as_token_ids
        if self._by_id is None:
            self._by_id = model.options.return_tokens_as_token_ids
        self._listed = len(body.logprob_token_ids or ())
        self._with_ids = body.return_token_ids
        self._with_prompt_scores = body.prompt_logprobs is not None
        self._with_prompt = body.echo or self._with_ids or self._with_prompt_scores
        self._head = {
            "id": f"{self.PREFIX}-{context.trace.id}",
            "object": self.CHUNK if body.stream else self.WHOLE,
            "created": int(time.time()),
            "model": model.name_for(body),
        }
        self._begun = False

    def whole(self, grown: list[Growth]) -> Json:
        choices = Later(map(self._choice, grown))
        return self._head | {"choices": choices, "usage": self.usage()} | self._extras()

    def events(self, grown: list[Growth], last: bool) -> Iterator[str]:
        yield from server_sent(self._chunks(grown, last))
        yield _DONE * last

    def failure(self, error: RequestError) -> Iterator[str]:
        yield from server_sent([self._trace.refusal(error)[1]])
        yield _DONE

    def _chunks(self, grown: list[Growth], last: bool) -> Iterator[Json]:
        wanted = self._usage.include_usage
        usage = {"usage": self.usage() if self._usage.continuous_usage_stats else None}
        for choice in filter(None, map(self._choice, grown)):
            extras, self._begun = {} if self._begun else self._extras(), True
            yield {**self._head, "choices": [choice], **extras, **(usage if wanted else {})}
        if last and wanted:
            yield self._head | {"choices": [], "usage": self.usage()}

    def heavy(self, grown: list[Growth]) -> bool:
        top = self._listed or self.job.rules.params.logprobs
        per_token = 8 if top is None else 64 * (1 + top) if top >= 0 else LIGHT
        return (self._with_prompt and any(each.first for each in grown)) or sum(
            64 + len(each.thought) + len(each.text) + per_token * len(each.tokens) for each in grown
        ) > LIGHT

    def usage(self) -> Json:
        prompt, written = self.job.prompt_tokens, self._written()
        usage: Json = {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
        }
        if self._model.options.enable_prompt_tokens_details:
            usage["prompt_tokens_details"] = {"cached_tokens": self.job.cached}
        return usage

    @abstractmethod
    def _own_fields(self, growth: Growth) -> Json | None:
        """A choice's, or None if a stream has nothing to say yet."""

    def _extras(self) -> Json:
        """Fields beside the choices, in a whole answer or its first chunk."""
        return {}

    def _written(self) -> int:
        return self.job.written

    def _choice(self, growth: Growth) -> Json | None:
        if (own := self._own_fields(growth)) is None:
            return None
        common = {"finish_reason": growth.finish_reason, "stop_reason": growth.stop_reason}
        ids: Json = {} if self.stream else {"token_ids": None}
        ids |= {"token_ids": growth.tokens} if self._with_ids else {}
        return {"index": growth.index, **common, **ids, **own}

    def _prompt_fields(self, prompt: int) -> Json:
        fields: Json = {} if self.stream else dict.fromkeys(("prompt_token_ids", "prompt_logprobs"))
        if self._with_ids:
            fields["prompt_token_ids"] = self.job.requests[prompt].prompt
        if self._with_prompt_scores:
            scores = map(self._ranks, self.job.prompt_scores[prompt])
            fields["prompt_logprobs"] = Later(itertools.chain([None], scores))
        return fields

    def _ranks(self, sampled: SamplerOutput) -> dict[int, Json]:
        decoded = self.job.rules.decoded
        return {
            token: {"logprob": logprob, "rank": rank, "decoded_token": decoded(token)}
            for token, (logprob, rank) in ranked(sampled).items()
        }

    def _bytes(self, token: int) -> bytes:
        tokenizer = self._model.frontend.tokenizer
        return tokenizer.token_bytes(token) if tokenizer else b"token_id:%d" % token

    def _label(self, token: int) -> str:
        """A token's text. Part of a character is spelt as OpenAI does, so that labels differ."""
        if self._by_id:
            return f"token_id:{token}"
        data = self._bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
