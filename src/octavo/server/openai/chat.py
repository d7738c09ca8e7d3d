"""`/v1/chat/completions`"""

from octavo.server.common.answer import Context, Json
from octavo.server.common.calling import Call
from octavo.server.common.reply import Reply
from octavo.server.core.encoding import Later
from octavo.server.core.job import Growth
from octavo.server.openai.choices import Choices
from octavo.server.openai.schemas import ChatBody
from octavo.spec.batch import SamplerOutput
from octavo.spec.errors import RequestError


class Chat(Choices):
    PREFIX = "chatcmpl"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def __init__(self, context: Context, body: ChatBody) -> None:
        super().__init__(context, body)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if body.max_completion_tokens is not None:
            body.max_tokens = body.max_completion_tokens
        self._reply = Reply(context, body, (body.top_logprobs or 0) if body.logprobs else None)
        self.job = self._reply.job
        self._echo = _last_answer(body) if body.echo else ""
        context.claim.hold({"echo": 4 * self.job.choices * len(self._echo)})

    def _extras(self) -> Json:
        return self._prompt_fields(0)

    def _own_fields(self, growth: Growth) -> Json | None:
        thought, content, calls, reason = self._reply.read(growth)
        calling = self._reply.calling
        message: Json = {"role": "assistant"} if growth.first else {}
        if thought:  # clients know it by either name
            message["reasoning"] = message["reasoning_content"] = thought
        if calls:
            message["tool_calls"] = list(map(self._call, calls))
        if growth.first:
            content = self._echo + content
            message["content"] = content or (None if len(message) > 1 or calling.forced else "")
        elif content:
            message["content"] = content
        if not (message or reason or growth.scores or self._with_ids):
            return None
        if calling.named and reason == "tool_calls":
            reason = "stop"
        logprobs = growth.scores and {"content": Later(map(self._logprobs, growth.scores))}
        key = "delta" if self.stream else "message"
        return {key: message, "logprobs": logprobs, "finish_reason": reason}

    def _call(self, call: Call) -> Json:
        fields: Json = {"index": call.number} if self.stream else {}
        if call.name is None:
            return fields | {"function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return fields | {"id": call.id, "type": "function", "function": function}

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
