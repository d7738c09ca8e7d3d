"""The API without HTTP: a model's text side in this process, and its engine in another."""

import asyncio
import bisect
import sys
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from octavo import grammars
from octavo.engine.client import EngineClient
from octavo.frontend.frontend import Frontend
from octavo.planning.prepare import prepare
from octavo.server.core.budget import Budget, Claim
from octavo.server.core.dispatch import Dispatcher
from octavo.server.core.metrics import Metrics
from octavo.server.core.options import ApiOptions, ServedEngineOptions
from octavo.server.core.turns import Turns
from octavo.server.openai import bodies, costs, schemas
from octavo.server.openai.chat import Chat
from octavo.server.openai.completions import Completion
from octavo.server.openai.model import ServedModel
from octavo.server.openai.parsers import settle_parsers
from octavo.spec.errors import RequestError

T = TypeVar("T")

_LOG_SECONDS = 5
_SIZES = (2**15, 2**20)  # of bodies, between their classes
_LARGE = len(_SIZES)
_GIL_SECONDS = 0.001  # that a thread keeps it from the event loop, which asks often


class Endpoint(NamedTuple):
    summary: str
    body: type[schemas.Body]
    handle: Callable[[ServedModel, Any, Claim], Any]  # gives an `Answer` to run, or JSON


ENDPOINTS = {
    "/v1/completions": Endpoint("Complete prompts", schemas.CompletionBody, Completion),
    "/v1/chat/completions": Endpoint("Answer a conversation", schemas.ChatBody, Chat),
    "/tokenize": Endpoint("Turn text into ids", schemas.TokenizeBody, ServedModel.tokenize),
    "/detokenize": Endpoint("Turn ids into text", schemas.DetokenizeBody, ServedModel.detokenize),
}


class Service:
    def __init__(self, model: ServedModel, engine: EngineClient) -> None:
        self.model = model
        self.budget = Budget(model.plan.request_bytes)
        self.metrics = Metrics(model.names[0], model.plan, self.budget)
        self.dispatcher = Dispatcher(engine, self.metrics)
        self.dispatching = asyncio.create_task(self.dispatcher.run())
        # Each class of body has threads of its own, with a grammar and without. So slow work holds
        # up neither the event loop nor quicker work.
        self._threads: defaultdict[tuple[int, bool], ThreadPoolExecutor]
        self._threads = defaultdict(lambda: ThreadPoolExecutor(2))
        # The largest take one core between them, a window of the tokenizer at a time.
        self._threads[_LARGE, False] = self._threads[_LARGE, True] = ThreadPoolExecutor(4)
        self._turns = Turns()

    async def prepare(self, path: str, data: bytes | bytearray, claim: Claim) -> Any:
        """Checks a request in full, and claims its memory. The engine hears nothing of it yet."""
        endpoint, size = ENDPOINTS[path], bisect.bisect(_SIZES, len(data))
        body = await self._run(size, False, claim, lambda: _parse(endpoint, data, claim))
        grammar = bool(_grammar_field(body))
        result = await self._run(size, grammar, claim, lambda: self._handle(endpoint, body, claim))
        if not getattr(body, "tools", None):  # whose schemas the parser of calls keeps
            claim.hold({costs.BODY: costs.REQUEST_BYTES + len(data)})
        claim.hold({costs.TEMPLATE: 0, costs.TOKENIZER: 0})
        claim.admitted = True
        return result

    async def _run(self, size: int, grammar: bool, claim: Claim, work: Callable[[], T]) -> T:
        """Work that has begun keeps its memory until it notices that it is cancelled."""
        if size == _LARGE:
            claim.pause, work = self._turns.pause, partial(self._turns.run, work)
        future = self._threads[size, grammar].submit(work)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            claim.abandoned = True
            with suppress(Exception):
                await asyncio.wrap_future(future)
            raise
        finally:
            del future  # which holds the error whose traceback holds this frame

    def _handle(self, endpoint: Endpoint, body: schemas.Body, claim: Claim) -> Any:
        self.model.name_for(body)
        try:
            return endpoint.handle(self.model, body, claim)
        except RequestError as error:
            if own := _own_names(body).get(error.param or ""):
                error.param = own
            raise


@asynccontextmanager
async def open_service(api: ApiOptions, options: ServedEngineOptions) -> AsyncIterator[Service]:
    """Refuses what it can before the weights load, and ends the engine's process afterwards."""
    threading.stack_size(grammars.STACK_BYTES)
    sys.setswitchinterval(_GIL_SECONDS)
    template = api.read_template()
    source, plan = prepare(options)
    frontend = Frontend(options, source, plan)
    if template:
        frontend.input_processor.tokenizer("--chat-template").use_template(template)
    api = settle_parsers(api, frontend)
    vocabulary = frontend.input_processor.vocabulary() if frontend.tokenizer else None
    await asyncio.sleep(0)  # takes a Ctrl-C that came meanwhile
    with closing(EngineClient(options, source, plan, vocabulary)) as engine:
        if vocabulary:  # slow, and it holds the GIL, so no request should meet it
            frontend.input_processor.compiler = grammars.Compiler(vocabulary)
        plan = await engine.connect()
        model = ServedModel(options.model, plan, frontend, api)
        service = Service(model, engine)
        tasks = [service.dispatching]
        if not options.disable_log_stats:
            tasks.append(asyncio.create_task(_log_load(service.metrics)))
        try:
            yield service
        finally:
            for task in tasks:
                task.cancel()


def _parse(endpoint: Endpoint, data: bytes | bytearray, claim: Claim) -> schemas.Body:
    claim.hold({costs.BODY: (text := costs.of_text(data))})
    claim.hold({costs.BODY: text + costs.of_values(data)})
    return bodies.validate(bodies.read_object(data), endpoint.body)


async def _log_load(metrics: Metrics) -> None:
    while True:
        await asyncio.sleep(_LOG_SECONDS)
        metrics.log()


def _grammar_field(body: schemas.Body) -> str | None:
    if isinstance(body, schemas.ChatBody) and body.tool_choice not in (None, "none", "auto"):
        return "tools"
    if isinstance(body, schemas.Generation) and body.structured_outputs:
        return "structured_outputs"
    return "response_format" if getattr(body, "response_format", None) else None


def _own_names(body: schemas.Body) -> dict[str, str | None]:
    """The body's field behind each parameter of the Python API that it spells differently."""
    names = {"structured_outputs": _grammar_field(body)}
    if isinstance(body, schemas.ChatBody):
        names |= {"prompt": "messages", "logprobs": "top_logprobs"}
        if body.max_completion_tokens is not None:
            names["max_tokens"] = "max_completion_tokens"
    return names
