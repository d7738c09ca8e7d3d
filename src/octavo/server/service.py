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
from typing import Any, TypeVar

from octavo import grammars
from octavo.checkpoint.adapters import Adapters
from octavo.engine.client import EngineClient
from octavo.frontend import pretrained
from octavo.frontend.frontend import Frontend
from octavo.planning.prepare import prepare
from octavo.server.common import bodies, costs
from octavo.server.common.answer import Answer, Context
from octavo.server.common.model import ServedModel
from octavo.server.common.parsers import settle_parsers
from octavo.server.common.schemas import Body
from octavo.server.core import limits
from octavo.server.core.adapters import ServedAdapters
from octavo.server.core.budget import Budget, Claim
from octavo.server.core.dispatch import Dispatcher
from octavo.server.core.errors import ApiError
from octavo.server.core.fair_lock import FairLock
from octavo.server.core.metrics import Metrics
from octavo.server.core.options import ApiOptions, ServedEngineOptions
from octavo.server.core.store import Store
from octavo.server.core.trace import Trace
from octavo.server.endpoints import ENDPOINTS, Endpoint, refusal, route_of, serves
from octavo.server.openai.history import recall
from octavo.server.openai.items import ResponsesBody
from octavo.spec.errors import RequestError

T = TypeVar("T")

_LOG_SECONDS = 5
_SIZES = (2**15, 2**20)  # of bodies, between their classes
_LARGE = len(_SIZES)
_GIL_SECONDS = 0.001  # that a thread keeps it from the event loop, which asks often


class Service:
    def __init__(self, model: ServedModel, engine: EngineClient) -> None:
        self.model = model
        self._engine = engine
        self.budget = Budget(model.plan.request_bytes)
        self.store = Store(self.budget, model.options.response_store_seconds)
        self.metrics = Metrics(model.names[0], model.plan, self.budget)
        self.dispatcher = Dispatcher(engine, self.metrics)
        self.dispatching = asyncio.create_task(self.dispatcher.run())
        # Each class of body has threads of its own, with a grammar and without. So slow work holds
        # up neither the event loop nor quicker work.
        self._threads: defaultdict[tuple[int, bool], ThreadPoolExecutor]
        self._threads = defaultdict(lambda: ThreadPoolExecutor(2))
        # The largest take one core between them, a window of the tokenizer at a time.
        self._threads[_LARGE, False] = self._threads[_LARGE, True] = ThreadPoolExecutor(4)
        self._large_work = FairLock()

    async def prepare(self, path: str, data: bytes | bytearray, claim: Claim, trace: Trace) -> Any:
        """Checks a request in full, and claims its memory. The engine gets only its adapter."""
        context = Context(self.model, self.store, claim, trace)
        parse = partial(_parse, context, path, data)
        endpoint, body, size = await self._run(len(data), False, claim, parse)
        handle = partial(_handle, context, endpoint, body)
        result = await self._run(size, bool(body.grammar_field()), claim, handle)
        if not getattr(body, "tools", None):  # whose schemas the parser of calls keeps
            claim.hold({costs.BODY: costs.REQUEST_BYTES + len(data)})
        claim.hold({costs.TEMPLATE: 0, costs.TOKENIZER: 0})
        if isinstance(result, Answer) and body.model and body.model not in self.model.names:
            adapter = await self.model.adapters.take(body.model, claim)
            result.job.adapter, result.job.adapter_name = (
                await self._engine.hold(adapter),
                body.model,
            )
        claim.admitted = True
        return result

    async def _run(self, size: int, grammar: bool, claim: Claim, work: Callable[[], T]) -> T:
        """Work that has begun keeps its memory until it notices that it is cancelled."""
        if (size := bisect.bisect(_SIZES, size)) == _LARGE:
            claim.pause, work = self._large_work.pause, partial(self._large_work.run, work)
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


def _parse(context: Context, path: str, data: bytes | bytearray) -> tuple[Endpoint, Body, int]:
    """Also gives the body's size, with the stored responses that it names."""
    context.claim.hold({costs.BODY: (text := costs.of_text(data))})
    context.claim.hold({costs.BODY: text + costs.of_values(data)})
    fields = bodies.read_object(data)
    given = fields.get("request_id")
    if given and isinstance(given, str) and not context.trace.rename(given):
        most = f"at most {limits.REQUEST_ID} printable ASCII characters"
        raise RequestError(f"request_id must be {most}, with no space at its ends.", "request_id")
    frontend = context.model.frontend
    if not serves(frontend, path := route_of(frontend, path, fields)):
        raise ApiError(404, refusal(frontend, path))
    endpoint = ENDPOINTS[path]
    body, size = bodies.validate(fields, endpoint.body), len(data)
    context.model.name_for(body)
    if isinstance(body, ResponsesBody):
        size += sum(map(len, recall(context.store, context.trace.owner, body)))
    return endpoint, body, size


def _handle(context: Context, endpoint: Endpoint, body: Body) -> Any:
    try:
        return endpoint.handle(context, body)
    except RequestError as error:
        if own := body.own_names().get(error.param or ""):
            error.param = own
        raise


@asynccontextmanager
async def open_service(api: ApiOptions, options: ServedEngineOptions) -> AsyncIterator[Service]:
    """Refuses what it can before the weights load, and ends the engine's process afterwards."""
    threading.stack_size(grammars.STACK_BYTES)
    sys.setswitchinterval(_GIL_SECONDS)
    template = api.read_template()
    source, plan = prepare(options := api.with_room(options))
    frontend = Frontend(options, source, plan)
    if frontend.tokenizer and (template or frontend.tokenizer.templates()):
        pretrained.renderer()  # so that the first chat does not wait for its import
    if template:
        frontend.use_template(template, "--chat-template")
    if frontend.tokenizer:
        frontend.tokenizer.content_format = api.chat_template_content_format
    api = settle_parsers(api, frontend)
    vocabulary = frontend.vocabulary()
    names = api.served_model_name or [options.model]
    adapters = ServedAdapters(Adapters(options, source, plan), names)
    for module in api.lora_modules or ():
        await adapters.load(module["name"], module["path"], module.get("base_model_name"))
    await asyncio.sleep(0)  # takes a Ctrl-C that came meanwhile
    with closing(EngineClient(options, source, plan, vocabulary)) as engine:
        if vocabulary:  # slow, and it holds the GIL, so no request should meet it
            frontend.input_processor.compiler = grammars.Compiler(vocabulary)
        plan = await engine.connect()
        model = ServedModel(options.model, plan, frontend, api, adapters)
        service = Service(model, engine)
        tidying = asyncio.create_task(_now_and_then(service, not options.disable_log_stats))
        try:
            yield service
        finally:
            for task in (service.dispatching, tidying):
                task.cancel()


async def _now_and_then(service: Service, logs: bool) -> None:
    while True:
        await asyncio.sleep(_LOG_SECONDS)
        service.store.expire()
        if logs:
            service.metrics.log()
