"""The routes that take a body."""

from collections.abc import Callable
from typing import Any, NamedTuple

from octavo.frontend.frontend import Frontend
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
from octavo.server.pooling import answers
from octavo.server.pooling.schemas import (
    QUERIES,
    ClassifyBody,
    EmbeddingBody,
    PoolingBody,
    RerankBody,
    ScoreBody,
)


class Endpoint(NamedTuple):
    summary: str
    body: type[Body]
    handle: Callable[[Context, Any], Any]  # gives an `Answer` to run, or JSON
    needs: str | None = "generate"  # one of a frontend's abilities


_SCORE = Endpoint("Score pairs of texts", ScoreBody, answers.Scores, "score")
_RERANK = Endpoint("Rank documents for a query", RerankBody, answers.Ranking, "score")
ENDPOINTS = {
    "/v1/completions": Endpoint("Complete prompts", CompletionBody, Completion),
    "/v1/chat/completions": Endpoint("Answer a conversation", ChatBody, Chat),
    "/v1/responses": Endpoint("Answer a conversation, and store it", ResponsesBody, Response),
    "/v1/messages": Endpoint("Answer in Anthropic's form", MessagesBody, messages.Message),
    "/v1/messages/count_tokens": Endpoint("Count a prompt", CountBody, messages.count_tokens),
    "/invocations": Endpoint("A chat or, with a prompt, a completion", ChatBody, Chat),
    "/v1/embeddings": Endpoint("Embed texts", EmbeddingBody, answers.Embeddings, "embed"),
    "/pooling": Endpoint("Pool texts for any task", PoolingBody, answers.Raw, "encode"),
    "/classify": Endpoint("Classify texts", ClassifyBody, answers.Classes, "classify"),
    **dict.fromkeys(("/score", "/v1/score"), _SCORE),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), _RERANK),
    "/tokenize": Endpoint("Turn text into ids", TokenizeBody, tokenize, None),
    "/detokenize": Endpoint("Turn ids into text", DetokenizeBody, detokenize, None),
}
_ROUTES = {
    "generate": "/v1/completions, /v1/chat/completions, /v1/responses, /v1/messages",
    "embed": "/v1/embeddings",
    "classify": "/classify",
    "score": "/score, /rerank",
    "encode": "/pooling",
}


def serves(frontend: Frontend, path: str) -> bool:
    return ENDPOINTS[path].needs in (None, *frontend.abilities)


def refusal(frontend: Frontend, path: str) -> str:
    return frontend.refusal(ENDPOINTS[path].needs or "", path, _ROUTES.__getitem__)


def route_of(frontend: Frontend, path: str, fields: dict[str, Any]) -> str:
    """SageMaker has one route for every kind of body."""
    if path != "/invocations":
        return path
    if serves(frontend, path):
        return "/v1/completions" if "prompt" in fields and not fields.get("messages") else path
    if "query" in fields or fields.keys() & QUERIES:
        return "/rerank" if "query" in fields else "/score"
    return next(
        each for each in ("/v1/embeddings", "/classify", "/pooling") if serves(frontend, each)
    )


def error_form(path: str) -> Describe:
    return messages.describe if "/v1/messages" in path else describe
