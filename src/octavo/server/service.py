"""The API without HTTP: a model's text side in this process, and its engine in another."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from typing import Any, NamedTuple, TypeVar

from octavo import grammars
from octavo.engine.client import EngineClient
from octavo.engine.start import prepare
from octavo.frontend import Frontend
from octavo.server import bodies, schemas
from octavo.server.chat import Chat
from octavo.server.completions import Completion
from octavo.server.dispatch import Dispatcher
from octavo.server.metrics import Metrics
from octavo.server.model import ServedModel
from octavo.server.options import ApiOptions, ServedEngineOptions
from octavo.spec.errors import RequestError

T = TypeVar("T")

_LOG_SECONDS = 5
_LARGE_BYTES = 2**20


class Endpoint(NamedTuple):
    summary: str
    body: type[schemas.Body]
    handle: Callable[[ServedModel, Any], Any]  # gives an `Answer` to run, or JSON


ENDPOINTS = {
    "/v1/completions": Endpoint("Complete prompts", schemas.CompletionBody, Completion),
    "/v1/chat/completions": Endpoint("Answer a conversation", schemas.ChatBody, Chat),
    "/tokenize": Endpoint("Turn text into ids", schemas.TokenizeBody, ServedModel.tokenize),
    "/detokenize": Endpoint("Turn ids into text", schemas.DetokenizeBody, ServedModel.detokenize),
}


class Service:
    def __init__(self, model: ServedModel, engine: EngineClient, metrics: Metrics) -> None:
        self.model = model
        self.metrics = metrics
        self.dispatcher = Dispatcher(engine, metrics)
        self.dispatching = asyncio.create_task(self.dispatcher.run())
        # Slow kinds of work have threads of their own, and hold up neither the loop nor the rest.
        self._plain = ThreadPoolExecutor(4)
        self._compiling = ThreadPoolExecutor(4)
        self._large = ThreadPoolExecutor(1)
        self._preparing = 0

    async def prepare(self, path: str, data: bytes) -> Any:
        """Checks a request in full. The engine hears nothing of it yet."""
        self.dispatcher.check_room(self._preparing)
        endpoint, large = ENDPOINTS[path], len(data) > _LARGE_BYTES
        threads = self._large if large else self._plain
        self._preparing += 1
        try:
            body = await _run(
                threads, lambda: bodies.validate(bodies.read_object(data), endpoint.body)
            )
            if not large and _grammar_field(body):
                threads = self._compiling
            return await _run(threads, lambda: self._handle(endpoint, body))
        finally:
            self._preparing -= 1

    def _handle(self, endpoint: Endpoint, body: schemas.Body) -> Any:
        self.model.name_for(body)
        try:
            return endpoint.handle(self.model, body)
        except RequestError as error:
            if own := _own_names(body).get(error.param or ""):
                error.param = own
            raise


@asynccontextmanager
async def open_service(api: ApiOptions, options: ServedEngineOptions) -> AsyncIterator[Service]:
    """Refuses what it can before the weights load, and ends the engine's process afterwards."""
    threading.stack_size(grammars.STACK_BYTES)
    template = api.read_template()
    source, plan = prepare(options)
    frontend = Frontend(options, source, plan)
    if template:
        frontend.intake.tokenizer("--chat-template").use_template(template)
    vocabulary = frontend.intake.vocabulary() if frontend.tokenizer else None
    await asyncio.sleep(0)  # takes a Ctrl-C that came meanwhile
    with closing(EngineClient(options, source, plan, vocabulary)) as engine:
        if vocabulary:  # slow, and it holds the GIL, so no request should meet it
            frontend.intake.compiler = grammars.Compiler(vocabulary)
        plan = await engine.connect()
        model = ServedModel(options.model, plan, frontend, api)
        service = Service(model, engine, Metrics(model.names[0], plan))
        tasks = [service.dispatching]
        if not options.disable_log_stats:
            tasks.append(asyncio.create_task(_log_load(service.metrics)))
        try:
            yield service
        finally:
            for task in tasks:
                task.cancel()


async def _run(threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(threads, work)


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
