"""The Python API for event loops: an engine in a process of its own, as in the server."""

import asyncio
import threading
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

from octavo import grammars
from octavo.checkpoint.adapters import Adapters
from octavo.engine.arg_utils import EngineArgs
from octavo.engine.client import EngineClient
from octavo.engine.offline import accept_prompts
from octavo.engine.offline_pooling import Pooled
from octavo.engine.relay import Relay
from octavo.engine.stream import AnyStream, PoolingStream, Stream
from octavo.frontend.frontend import Frontend
from octavo.frontend.output_processor import OutputProcessor
from octavo.frontend.pooling import Order
from octavo.inputs import PromptType
from octavo.lora.request import LoRARequest
from octavo.planning.prepare import prepare
from octavo.spec.errors import OctavoError, shown
from octavo.spec.options import EngineOptions
from octavo.spec.outputs import RequestOutput
from octavo.spec.pooling_params import PoolingParams, settled
from octavo.spec.sampling import SamplingParams, valid_text


@dataclass(eq=False)
class _Call:
    """A call of `generate` or `encode`, which may be aborted before it has a stream."""

    stream: AnyStream | None = None
    aborted: bool = False


class AsyncLLM:
    """A model that is loaded and ready. Making one blocks until it is."""

    def __init__(self, engine_args: EngineArgs) -> None:
        if not isinstance(engine_args, EngineArgs):
            raise OctavoError(f"expected AsyncEngineArgs, not {shown(engine_args)}.")
        options = EngineOptions.from_keywords(vars(engine_args))
        source, plan = prepare(options)
        self._frontend = frontend = Frontend(options, source, plan)
        self._adapters = Adapters(options, source, plan)
        vocabulary = frontend.vocabulary()
        with ExitStack() as on_failure:
            client = EngineClient(options, source, plan, vocabulary)
            on_failure.callback(client.close)
            if vocabulary:  # slow, and it holds the GIL, so no request should meet it
                frontend.input_processor.compiler = grammars.Compiler(vocabulary)
            self._relay = Relay(client)
            on_failure.pop_all()
        self._close = weakref.finalize(self, self._relay.close)
        # One thread keeps the order of requests, and so their seeds. Grammars are slower.
        self._threads = {False: ThreadPoolExecutor(1), True: _thread_for_grammars()}
        self._calls: dict[_Call, str] = {}

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, start_engine_loop: bool = True) -> Self:
        """The engine's loop starts in any case."""
        return cls(engine_args)

    def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        priority: int = 0,
        lora_request: LoRARequest | None = None,
        trace_headers: Mapping[str, str] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields outputs as `sampling_params.output_kind` says, until one is `finished`.

        `trace_headers` have no effect. To close the generator, or to cancel the task that waits
        on it, aborts the request.
        """

        async def accept() -> Stream:
            processor = await self._accept(prompt, sampling_params, priority)
            processor.output.request_id = request_id
            return Stream(processor)

        return self._run(accept, request_id, lora_request)

    def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams | None,
        request_id: str,
        *,
        priority: int = 0,
        lora_request: LoRARequest | None = None,
        trace_headers: Mapping[str, str] | None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[Pooled, None]:
        """Yields a pooling model's one output. If it is aborted, it raises `OctavoError`."""

        async def accept() -> PoolingStream:
            pooling = self._frontend.pooling("encode")
            keep = {"truncate_prompt_tokens": truncate_prompt_tokens}
            order = Order(settled(pooling_params, tokenization_kwargs, **keep), None, priority)
            work = self._threads[False].submit(next, pooling.requests([prompt], order))
            return PoolingStream(await asyncio.wrap_future(work), request_id)

        return self._run(accept, request_id, lora_request)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each request with such an id ends with the `finish_reason` "abort"."""
        several = isinstance(request_id, Iterable) and not isinstance(request_id, str)
        ids = {valid_text("request_id", each) for each in (request_id if several else [request_id])}
        for call, name in self._calls.copy().items():
            if name in ids:
                call.aborted = True
                if call.stream:
                    call.stream.abort()
                    self._relay.drop(call.stream)

    async def check_health(self) -> None:
        """Raises `OctavoError` if the engine is gone or stuck."""
        self._relay.check()
        if not await self._relay.responds():
            self._relay.check()
            raise OctavoError("the engine does not answer. Shut it down, and make a new AsyncLLM.")

    async def reset_prefix_cache(self) -> bool:
        """Later requests hit nothing that is cached now."""
        self._relay.check()
        self._relay.reset_prefix_cache()
        return True

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, from Transformers."""
        return self._frontend.input_processor.tokenizer("get_tokenizer").hf

    def get_num_unfinished_requests(self) -> int:
        return sum(not (call.stream and call.stream.over) for call in self._calls.copy())

    def shutdown(self, timeout: float | None = None) -> None:
        """Ends the engine's process, once `kv_cache_dir` is written. Open requests raise."""
        self._close()

    @property
    def tokenizer(self) -> Any:
        return self._frontend.tokenizer and self._frontend.tokenizer.hf

    @property
    def is_running(self) -> bool:
        return not self.errored

    @property
    def errored(self) -> bool:
        return self._relay.failure is not None

    is_stopped = errored

    async def _run(
        self, accept: Callable[[], Awaitable[AnyStream]], request_id: str, lora: LoRARequest | None
    ) -> AsyncGenerator[Any, None]:
        self._relay.check()
        call, adapter = _Call(), None
        self._calls[call] = valid_text("request_id", request_id)
        try:
            stream = await accept()
            if lora is not None:
                adapter = await asyncio.to_thread(self._adapters.get, lora, follow=True)
                adapter = await self._relay.hold(adapter)
            call.stream = stream
            if call.aborted:
                stream.abort()
            else:
                self._relay.add(stream, adapter)
            while not (output := await stream.take()).finished:
                yield output
        finally:
            del self._calls[call]
            if call.stream:
                self._relay.drop(call.stream)
        yield output

    async def _accept(self, prompt: Any, params: SamplingParams, priority: int) -> OutputProcessor:
        if isinstance(params, SamplingParams):
            params = params.clone()  # the caller may change them while the thread reads them
        thread = self._threads[bool(getattr(params, "structured_outputs", None))]
        work = thread.submit(accept_prompts, self._frontend, [(prompt, priority, None)], params)
        return (await asyncio.wrap_future(work))[0]


def _thread_for_grammars() -> ThreadPoolExecutor:
    """The size of a stack is the process's setting, so it is changed only to start this thread."""
    usual = threading.stack_size(grammars.STACK_BYTES)
    try:
        executor = ThreadPoolExecutor(1)
        executor.submit(lambda: None)
    finally:
        threading.stack_size(usual)
    return executor
