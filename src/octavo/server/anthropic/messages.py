"""`/v1/messages` and `/v1/messages/count_tokens`"""

import json
from collections.abc import Iterator

from pydantic_core import from_json

from octavo.server.anthropic.schemas import CountBody, MessagesBody, translate
from octavo.server.common.answer import Context, Json, server_sent
from octavo.server.common.blocks import Block, BlockAnswer, Step
from octavo.server.common.reply import render
from octavo.server.core import errors
from octavo.spec.errors import RequestError

_ERRORS = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_DELTAS = {"thought": ("thinking_delta", "thinking"), "text": ("text_delta", "text")}


def describe(error: RequestError) -> tuple[int, Json]:
    status, _ = errors.describe(error)
    kind = _ERRORS.get(status, "invalid_request_error")
    fields: Json = {"type": kind, "message": str(error), "param": error.param}
    if error.param == "thread":  # on this code, the client's tool runner sends whole histories
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return status, {"type": "error", "error": fields}


def count_tokens(context: Context, body: CountBody) -> Json:
    prompt = render(context, translate(body, parses_thoughts=False))
    return {"input_tokens": len(context.model.encode(prompt, False, context.claim, "messages"))}


class Message(BlockAnswer):
    def __init__(self, context: Context, body: MessagesBody) -> None:
        super().__init__(context, translate(body, bool(context.model.options.reasoning_parser)))

    def failure(self, error: RequestError) -> Iterator[str]:
        return server_sent([self._context.trace.refusal(error)[1]], named=True)

    def _begin(self) -> Iterator[Json]:
        blank: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = self._usage() | {"output_tokens": 0, "output_tokens_details": None}
        yield {"type": "message_start", "message": self._head() | blank | {"usage": usage}}

    def _step(self, step: Step, block: Block, text: str) -> Iterator[Json]:
        def delta(kind: str, key: str, value: str) -> Json:
            fields = {"type": kind, key: value}
            return {"type": "content_block_delta", "index": block.index, "delta": fields}

        if step == "open":
            content = self._content(block) | ({"signature": ""} if block.kind == "thought" else {})
            yield {"type": "content_block_start", "index": block.index, "content_block": content}
        elif step == "grow" and block.kind != "call":
            yield delta(*_DELTAS[block.kind], text)
        elif step == "grow":  # clients fail on arguments that are not JSON, so these wait
            yield delta("input_json_delta", "partial_json", "")
        else:
            if block.kind == "call":
                yield delta("input_json_delta", "partial_json", _input(block))
            elif block.kind == "thought":
                yield delta("signature_delta", "signature", self._context.trace.nonce)
            yield {"type": "content_block_stop", "index": block.index}

    def _end(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _finished(self) -> Json:
        content = list(map(self._content, self._blocks))
        return self._head() | {"content": content} | self._stop() | {"usage": self._usage()}

    def _head(self) -> Json:
        name = f"msg_{self._context.trace.id}"
        return {"id": name, "type": "message", "role": "assistant", "model": self._name}

    def _content(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "thought":  # clients drop a thought that has no signature
            signature = self._context.trace.nonce
            return {"type": "thinking", "thinking": block.text, "signature": signature}
        arguments = json.loads(_input(block))
        return {"type": "tool_use", "id": block.id, "name": block.name, "input": arguments}

    def _stop(self) -> Json:
        reason, sequence = "end_turn", None
        if self._finish_reason == "length":
            full = self.job.written < (self.job.rules.params.max_tokens or 0)
            reason = "model_context_window_exceeded" if full else "max_tokens"
        elif self._finish_reason == "tool_calls":
            reason = "tool_use"
        elif isinstance(self._stop_reason, str):
            reason, sequence = "stop_sequence", self._stop_reason
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        job = self.job
        return {
            "input_tokens": job.prompt_tokens - job.cached,
            "cache_read_input_tokens": job.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": job.written,
            "output_tokens_details": {"thinking_tokens": job.thought},
        }


def _input(block: Block) -> str:
    """The JSON of an object: what there is of arguments that were cut off, or else an empty one."""
    try:
        value = from_json(block.data, allow_partial="trailing-strings")
        return json.dumps(value if isinstance(value, dict) else {}, allow_nan=False)
    except ValueError:
        return "{}"
