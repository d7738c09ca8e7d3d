"""`/v1/responses`"""

import itertools
import json
import time
from collections.abc import Iterator
from typing import Any

from octavo.server.common import costs
from octavo.server.common.answer import Context, Json, server_sent
from octavo.server.common.blocks import Block, BlockAnswer, Step
from octavo.server.common.reply import drop_oldest
from octavo.server.common.transcript import Transcript
from octavo.server.core.store import Stored
from octavo.server.openai import history
from octavo.server.openai.items import ITEM, ResponsesBody, transcribe, translate
from octavo.spec.errors import RequestError

_PREFIXES = {"thought": "rs", "text": "msg", "call": "fc"}
_STREAMS = {"thought": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"}
_ECHOED |= {"previous_response_id", "text", "tool_choice", "tools", "truncation"}
_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}
_COPIES = 4  # of what is echoed or stored: as values, as text, as bytes and in transit


class Response(BlockAnswer):
    def __init__(self, context: Context, body: ResponsesBody) -> None:
        messages = history.messages(context, body)
        conversation = translate(body, messages)
        if body.truncation == "auto":
            drop_oldest(context, conversation)
            kept = conversation.messages[bool(body.instructions) :]
            messages = [each.model_dump(exclude_none=True) for each in kept]
        echoed = body.model_dump(include=_ECHOED, by_alias=True, exclude_none=True)
        self._stores = body.store and bool(context.store.size)
        self._history = _encode(messages) if self._stores else b""
        echo = _encode_echo(echoed)
        size = len(self._history) + len(echo)
        if self._stores and size > context.store.size // 2:
            raise RequestError(
                f"the conversation has {size} bytes, too many to store. Set store to false, or "
                "raise --request-memory-bytes.",
                "store",
            )
        held = _COPIES * size + costs.of_values(echo)
        context.claim.hold({"store" if self._stores else "instructions": held})
        super().__init__(context, conversation)
        context.claim.hold({"previous_response_id": 0})
        self._repeated = size
        self._id = f"resp_{context.trace.nonce}"  # a client's id may come twice, or be guessed
        params = self.job.rules.params
        self._head = dict.fromkeys(sorted(_ECHOED)) | echoed
        self._head |= {"temperature": params.temperature, "top_p": params.top_p}
        self._head |= {"id": self._id, "object": "response", "created_at": int(time.time())}
        self._head |= {"model": self._name, "background": False}
        self._numbers = itertools.count()
        self._begun = False

    def failure(self, error: RequestError) -> Iterator[str]:
        status, body = self._context.trace.refusal(error)
        self._stores = False
        problem = {"code": _CODES.get(status, "server_error"), "message": str(error)}
        failed = self._response("failed") | {"error": problem}
        events = [] if self._begun else list(self._begin())
        events.append(self._event("response.failed", response=failed))
        # With the key `error`, OpenAI's clients raise.
        events.append(self._event("error", **problem, param=error.param, **body))
        return server_sent(events, named=True)

    def _begin(self) -> Iterator[Json]:
        self._begun = True
        for name in ("response.created", "response.in_progress"):
            yield self._event(name, response=self._response("in_progress"))

    def _step(self, step: Step, block: Block, text: str) -> Iterator[Json]:
        stream, is_call = f"response.{_STREAMS[block.kind]}", block.kind == "call"
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        place |= {} if is_call else {"content_index": 0}
        scores: Json = {"logprobs": []} if block.kind == "text" else {}
        if step == "grow":
            yield self._event(f"{stream}.delta", **place, delta=text, **scores)
        elif step == "open":
            item = self._item(block, "in_progress")
            item |= {} if is_call else {"content": []}
            yield self._event("response.output_item.added", output_index=block.index, item=item)
            if not is_call:
                yield self._event("response.content_part.added", **place, part=_part(block))
        else:
            if is_call:
                yield self._event(f"{stream}.done", **place, name=block.name, arguments=block.text)
            else:
                yield self._event(f"{stream}.done", **place, text=block.text, **scores)
                yield self._event("response.content_part.done", **place, part=_part(block))
            item = self._item(block, self._status(block))
            yield self._event("response.output_item.done", output_index=block.index, item=item)

    def _end(self) -> Iterator[Json]:
        response = self._finished()
        yield self._event(f"response.{response['status']}", response=response)

    def _finished(self) -> Json:
        job, cut = self.job, self._finish_reason == "length"
        response = self._response("incomplete" if cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "completed_at": None if cut else int(time.time()),
            "output": [self._item(block, self._status(block)) for block in self._blocks],
            "usage": {
                "input_tokens": job.prompt_tokens,
                "input_tokens_details": {"cached_tokens": job.cached, "cache_write_tokens": 0},
                "output_tokens": job.written,
                "output_tokens_details": {"reasoning_tokens": job.thought},
                "total_tokens": job.prompt_tokens + job.written,
            },
        }
        return response | {"store": self._stores and self._keep(response)}

    def _keep(self, response: Json) -> bool:
        items, turn = tuple(map(_encode, response["output"])), Transcript()
        for item in items:
            transcribe(ITEM.validate_json(item), turn)
        if not items:  # roles must still alternate
            turn.say("assistant", "")
        # The history is not parsed again: its last bracket makes way for the new turn.
        added = b"".join(b"," + _encode(message) for message in turn.messages())
        stored = Stored(_encode(response), self._history[:-1] + added + b"]", items)
        return self._context.store.put(self._context.trace.owner, self._id, stored)

    def _response(self, status: str) -> Json:
        blank = dict.fromkeys(("error", "incomplete_details", "usage"))
        return self._head | blank | {"status": status, "output": [], "store": self._stores}

    def _status(self, block: Block) -> str:
        cut = self._finish_reason == "length" and block is self._blocks[-1]
        return "incomplete" if cut else "completed"

    def _item_id(self, block: Block) -> str:
        return history.item_id(_PREFIXES[block.kind], self._id, block.index)

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            call = {"call_id": block.id, "name": block.name, "arguments": block.text}
            return {"type": "function_call", **item, **call}
        if block.kind == "thought":
            return {"type": "reasoning", **item, "summary": [], "content": [_part(block)]}
        return {"type": "message", **item, "role": "assistant", "content": [_part(block)]}

    def _event(self, kind: str, /, **fields: Any) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}


def _part(block: Block) -> Json:
    if block.kind == "thought":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _encode(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()


def _encode_echo(echoed: Json) -> bytes:
    texts = []
    for name, value in echoed.items():
        try:
            texts.append(_encode(value))
        except ValueError:
            raise RequestError(f"{name} holds NaN or infinity. Leave that out.", name) from None
    return b",".join(texts)
