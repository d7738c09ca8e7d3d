"""`/v1/chat/completions`"""

from octavo.frontend.reasoning import find_thought
from octavo.server.core.budget import Claim
from octavo.server.core.encoding import Later
from octavo.server.core.job import Growth
from octavo.server.openai.answer import Answer, Json
from octavo.server.openai.calling import Calling, Calls
from octavo.server.openai.model import ServedModel
from octavo.server.openai.schemas import ChatBody
from octavo.spec.batch import SamplerOutput
from octavo.spec.errors import RequestError


class Chat(Answer):
    PREFIX = "chatcmpl"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def __init__(self, model: ServedModel, body: ChatBody, claim: Claim) -> None:
        super().__init__(model, body)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if body.max_completion_tokens is not None:
            body.max_tokens = body.max_completion_tokens
        self._calling = calling = Calling(body, model.options)
        self._calls: dict[int, Calls] = {}
        forced = {"structured_outputs": calling.structure} if calling.structure else {}
        top = (body.top_logprobs or 0) if body.logprobs else None
        params = model.params(body, logprobs=top, **forced)
        self._echo = _last_answer(body) if body.echo else ""
        claim.hold({"echo": 4 * params.n * len(self._echo)})
        prompt = model.render(body.messages, body, claim)

        thought = find_thought(model.options.reasoning_parser, prompt, calling.format)
        tags = list(calling.format.markers) if calling.format else []
        tags += thought.format.markers if thought else ()
        added = map(model.input_processor.tokenizer("messages").added_token, tags)
        markers = [token for token in added if token is not None]
        self.job, _ = model.accept([prompt], body, params, claim, markers, thought)

    def _extras(self) -> Json:
        return self._prompt_fields(0)

    def _own_fields(self, growth: Growth) -> Json | None:
        content = growth.text.decode(errors="surrogatepass")  # for the frames of Harmony's calls
        reason, calling = growth.finish_reason, self._calling
        message: Json = {"role": "assistant"} if growth.first else {}
        if growth.thought:  # clients know it by either name
            message["reasoning"] = message["reasoning_content"] = growth.thought.decode()
        if calling.format:
            reader = self._calls.pop(growth.index, None) or Calls(calling, calling.format)
            content, calls = reader.push(content, final=bool(reason))
            if reason:
                reason = reader.finish_reason(reason)
            else:
                self._calls[growth.index] = reader
            if calls:
                message["tool_calls"] = calls
                for call in () if self.stream else calls:
                    del call["index"]
        if growth.first:
            content = self._echo + content
            message["content"] = content or (None if len(message) > 1 or calling.structure else "")
        elif content:
            message["content"] = content
        if not (message or reason or growth.scores or self._with_ids):
            return None
        logprobs = growth.scores and {"content": Later(map(self._logprobs, growth.scores))}
        key = "delta" if self.stream else "message"
        return {key: message, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, sampled: SamplerOutput) -> Json:
        top = [self._score(*each) for each in sampled.top]
        return self._score(sampled.token, sampled.logprob) | {"top_logprobs": top}

    def _score(self, token: int, logprob: float) -> Json:
        return {"token": self._label(token), "logprob": logprob, "bytes": list(self._bytes(token))}


def _last_answer(body: ChatBody) -> str:
    """The last message's text, if the assistant wrote it."""
    last = body.messages[-1]
    if last.role != "assistant" or not last.content:
        return ""
    parts = [last.content] if isinstance(last.content, str) else last.content
    return "\n".join(part if isinstance(part, str) else part.text or "" for part in parts)
