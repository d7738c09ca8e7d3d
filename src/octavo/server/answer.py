"""What completions and chats have in common. A whole answer is a stream that is read only once,
at its end, so the two cannot differ."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

from octavo.server import schemas
from octavo.server.model import ServedModel
from octavo.spec.errors import RequestError
from octavo.spec.outputs import Logprob
from octavo.text.reply import Reply

Json = dict[str, Any]


class Growth(NamedTuple):
    """What a choice has gained since it was last read."""

    reply: Reply
    first: bool
    text: str
    tokens: list[int]
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None


class Answer(ABC):
    """Choices are numbered through all the prompts."""

    PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    replies: list[Reply]

    def __init__(self, model: ServedModel, body: schemas.Generation) -> None:
        if body.stream_options and not body.stream:
            raise RequestError("stream_options needs stream to be true.", "stream_options")
        self.stream = body.stream
        self._model = model
        self._usage = body.stream_options or schemas.StreamOptions()
        self._with_ids = body.return_token_ids
        self._with_prompt_scores = body.prompt_logprobs is not None
        self._head = {
            "id": f"{self.PREFIX}-{uuid.uuid4().hex}",
            "object": self.CHUNK if body.stream else self.WHOLE,
            "created": int(time.time()),
            "model": model.name_for(body),
        }
        self._read: dict[int, tuple[int, int]] = {}  # characters and tokens of each choice

    def whole(self) -> Json:
        count = sum(reply.request.params.n for reply in self.replies)
        choices = [self._take(index) for index in range(count)]
        return self._head | {"choices": choices, "usage": self.usage()} | self._extras()

    def chunks(self, grown: Iterable[int]) -> list[Json]:
        chunks = []
        for index in grown:
            extras = {} if self._read else self._extras()
            if self._usage.include_usage:
                extras["usage"] = self.usage() if self._usage.continuous_usage_stats else None
            if choice := self._take(index):
                chunks.append({**self._head, "choices": [choice], **extras})
        return chunks

    def last_chunks(self) -> list[Json]:
        wanted = self._usage.include_usage
        return [self._head | {"choices": [], "usage": self.usage()}] if wanted else []

    def usage(self) -> Json:
        prompt, written = sum(len(reply.request.prompt) for reply in self.replies), self._written()
        usage: Json = {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
        }
        if self._model.options.enable_prompt_tokens_details:
            cached = sum(reply.output.num_cached_tokens for reply in self.replies)
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        return usage

    @abstractmethod
    def _choice(self, index: int, growth: Growth) -> Json | None:
        """A choice's own fields, or None if a stream has nothing to say yet."""

    def _extras(self) -> Json:
        """Fields beside the choices, in a whole answer or its first chunk."""
        return {}

    def _written(self) -> int:
        return sum(len(each.token_ids) for reply in self.replies for each in reply.output.outputs)

    def _take(self, index: int) -> Json | None:
        n = self.replies[0].request.params.n
        reply = self.replies[index // n]
        output = reply.output.outputs[index % n]
        characters, tokens = self._read.get(index, (0, 0))
        self._read[index] = len(output.text), len(output.token_ids)
        logprobs = output.logprobs
        if logprobs is not None:
            output.logprobs = []  # a long stream need not keep them
        text, new = output.text[characters:], output.token_ids[tokens:]
        own = self._choice(
            index, Growth(reply, not tokens, text, new, logprobs, output.finish_reason)
        )
        if own is None:
            return None
        common = {"finish_reason": output.finish_reason, "stop_reason": output.stop_reason}
        return {"index": index, **common, **({"token_ids": new} if self._with_ids else {}), **own}

    def _prompt_fields(self, reply: Reply) -> Json:
        fields: Json = {"prompt_token_ids": reply.request.prompt} if self._with_ids else {}
        if self._with_prompt_scores:
            fields["prompt_logprobs"] = [
                scores and {token: _as_json(score) for token, score in scores.items()}
                for scores in reply.output.prompt_logprobs or ()
            ]
        return fields

    def _bytes(self, token: int) -> bytes:
        tokenizer = self._model.frontend.tokenizer
        return tokenizer.token_bytes(token) if tokenizer else b"token_id:%d" % token

    def _label(self, token: int) -> str:
        """A token's text. Part of a character is spelt as OpenAI does, so that labels differ."""
        data = self._bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _as_json(score: Logprob) -> Json:
    return {"logprob": score.logprob, "rank": score.rank, "decoded_token": score.decoded_token}
