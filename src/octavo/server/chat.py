"""`/v1/chat/completions`"""

from octavo.server.answer import Answer, Growth, Json
from octavo.server.calling import Calling, Calls
from octavo.server.model import ServedModel
from octavo.server.schemas import ChatBody
from octavo.spec.errors import RequestError
from octavo.spec.outputs import Logprob
from octavo.spec.request import Thinking
from octavo.text.reasoning import find_thought


class Chat(Answer):
    PREFIX = "chatcmpl"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def __init__(self, model: ServedModel, body: ChatBody) -> None:
        super().__init__(model, body)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if body.max_completion_tokens is not None:
            body.max_tokens = body.max_completion_tokens
        self._top = body.top_logprobs or 0
        calling = Calling(body, model.options)
        forced = {"structured_outputs": calling.structure} if calling.structure else {}
        params = model.params(body, logprobs=self._top if body.logprobs else None, **forced)
        prompt = model.render(body.messages, body)

        tokenizer = model.intake.tokenizer("messages")
        markers = list(calling.format.markers) if calling.format else []
        thought = find_thought(model.options.reasoning_parser, prompt, calling.format)
        thinking = None
        if thought:
            markers += thought.tags
            start, end = map(tokenizer.added_token, thought.tags)
            if start is not None and end is not None:
                thinking = Thinking(start, end, thought.begun)
        ids = [token for token in map(tokenizer.added_token, markers) if token is not None]
        self.replies = [model.accept(prompt, body, params, thinking, ids)]

        choices = range(params.n)
        self._thoughts = [thought.parser() for _ in choices] if thought else []
        self._calls = [Calls(calling, calling.format) for _ in choices] if calling.format else []
        self._forced = bool(forced)
        self._echo = _last_answer(body) if body.echo else ""

    def _extras(self) -> Json:
        return self._prompt_fields(self.replies[0])

    def _choice(self, index: int, growth: Growth) -> Json | None:
        content, reason = growth.text, growth.finish_reason
        message: Json = {"role": "assistant"} if growth.first else {}
        if self._thoughts:
            thought, content = self._thoughts[index].push(content, final=bool(reason))
            if thought:  # clients know it by either name
                message["reasoning"] = message["reasoning_content"] = thought
        if self._calls:
            content, calls = self._calls[index].push(content, final=bool(reason))
            reason = reason and self._calls[index].finish_reason(reason)
            if calls:
                message["tool_calls"] = calls
                for call in () if self.stream else calls:
                    del call["index"]
        if growth.first:
            content = self._echo + content
            message["content"] = content or (None if len(message) > 1 or self._forced else "")
        elif content:
            message["content"] = content
        if not (message or reason or growth.logprobs or self._with_ids):
            return None
        logprobs = None
        if growth.logprobs is not None:
            logprobs = {"content": list(map(self._logprobs, growth.tokens, growth.logprobs))}
        key = "delta" if self.stream else "message"
        return {key: message, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, token: int, scores: dict[int, Logprob]) -> Json:
        likeliest = sorted(scores, key=lambda each: scores[each].rank or 0)
        top = [
            self._score(each, scores) for each in likeliest[: self._top if self._top >= 0 else None]
        ]
        return self._score(token, scores) | {"top_logprobs": top}

    def _score(self, token: int, scores: dict[int, Logprob]) -> Json:
        logprob = scores[token].logprob
        return {"token": self._label(token), "logprob": logprob, "bytes": list(self._bytes(token))}


def _last_answer(body: ChatBody) -> str:
    """The last message's text, if the assistant wrote it."""
    last = body.messages[-1]
    if last.role != "assistant" or not last.content:
        return ""
    parts = [last.content] if isinstance(last.content, str) else last.content
    return "\n".join(part if isinstance(part, str) else part.text for part in parts)
