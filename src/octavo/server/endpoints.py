"""The routes that take a body."""

from collections.abc import Callable
from typing import Any, NamedTuple

from octavo.server.anthropic import messages
from octavo.server.anthropic.schemas import CountBody, MessagesBody
from octavo.server.common.answer import Context
from octavo.server.common.schemas import Body
from octavo.server.core.errors import Describe, describe
from octavo.server.openai.chat import Chat
from octavo.server.openai.completions import Completion
from octavo.server.openai.items import ResponsesBody
from octavo.server.openai.responses import Response
from octavo.server.openai.schemas import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from octavo.server.openai.tokenizing import detokenize, tokenize


class Endpoint(NamedTuple):
    summary: str
    body: type[Body]
    handle: Callable[[Context, Any], Any]  # gives an `Answer` to run, or JSON


ENDPOINTS = {
    "/v1/completions": Endpoint("Complete prompts", CompletionBody, Completion),
    "/v1/chat/completions": Endpoint("Answer a conversation", ChatBody, Chat),
    "/v1/responses": Endpoint("Answer a conversation, and store it", ResponsesBody, Response),
    "/v1/messages": Endpoint("Answer in Anthropic's form", MessagesBody, messages.Message),
    "/v1/messages/count_tokens": Endpoint("Count a prompt", CountBody, messages.count_tokens),
    "/invocations": Endpoint("A chat or, with a prompt, a completion", ChatBody, Chat),
    "/tokenize": Endpoint("Turn text into ids", TokenizeBody, tokenize),
    "/detokenize": Endpoint("Turn ids into text", DetokenizeBody, detokenize),
}


def endpoint_for(path: str, fields: dict[str, Any]) -> Endpoint:
    """SageMaker has one route for every kind of body."""
    completes = path == "/invocations" and "prompt" in fields and not fields.get("messages")
    return ENDPOINTS["/v1/completions" if completes else path]


def error_form(path: str) -> Describe:
    return messages.describe if "/v1/messages" in path else describe
