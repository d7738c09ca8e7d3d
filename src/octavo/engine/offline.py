"""An engine and its text side in one process."""

import os
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from octavo.checkpoint.adapters import Adapters
from octavo.console import progress
from octavo.engine.ending import at_end
from octavo.engine.engine import Engine
from octavo.engine.start import start_engine
from octavo.frontend.detokenizer import TextRules
from octavo.frontend.frontend import Frontend
from octavo.frontend.output_processor import OutputProcessor
from octavo.planning.prepare import prepare
from octavo.spec.adapters import Adapter
from octavo.spec.errors import OctavoError, RankError
from octavo.spec.options import EngineOptions
from octavo.spec.outputs import CompletionOutput
from octavo.spec.sampling import SamplingParams

Asked = tuple[Any, int, Adapter | None]  # a prompt, its priority and its adapter


def accept_prompts(
    frontend: Frontend,
    prompts: Iterable[Asked],
    params: SamplingParams,
    templated: bool = False,
) -> list[OutputProcessor]:
    """Their parameters are checked and held once."""
    frontend.check("generate")
    input_processor, processors = frontend.input_processor, []
    blank = input_processor.blank(params)
    rules = TextRules(blank.params, frontend.tokenizer)
    for prompt, priority, adapter in prompts:
        text, tokens = input_processor.tokenize(prompt, add_special_tokens=not templated)
        extras = prompt if isinstance(prompt, Mapping) else {}
        request = input_processor.request(blank, tokens, priority, extras.get("cache_salt") or "")
        if (expected := extras.get("prediction")) is not None:
            request = replace(request, prediction=input_processor.prediction(expected))
        if adapter:
            request = replace(request, adapter=adapter)
        processors.append(OutputProcessor(request, text, rules))
    return processors


class _EngineLock:
    """Gives an engine to one thread at a time."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}  # by process: a fork may inherit one held
        self._user: int | None = None  # the process in which the engine has work

    @contextmanager
    def take(self) -> Iterator[None]:
        process = os.getpid()
        with self._locks.setdefault(process, threading.RLock()):
            if self._user not in (None, process):
                raise OctavoError(
                    "this process was forked while its parent was generating, so its LLM is in "
                    "mid-step. Fork between calls, or make a new LLM here."
                )
            outer = self._user
            try:
                self._user = process
                yield
            finally:
                self._user = outer

    def close(self, engine: Engine) -> None:
        """It never waits for the lock. An engine that is at work copies no more for the disk."""
        try:
            if self._user is None:
                with self.take():
                    engine.save()
        finally:
            engine.close()


class OfflineEngine:
    """Accepts requests once it is made, and runs them once it is started."""

    engine: Engine

    def __init__(self, options: EngineOptions) -> None:
        self._options = options
        self._source, self.plan = prepare(options)
        self.frontend = Frontend(options, self._source, self.plan)
        self.adapters = Adapters(options, self._source, self.plan)
        self._lock = _EngineLock()

    def start(self) -> None:
        self.engine = start_engine(self._options, self._source, self.plan)
        self.plan = self.engine.plan
        close = partial(self._lock.close, self.engine)
        self._close = at_end(self, close) if self.plan.disk_bytes else close

    def close(self) -> None:
        self._close()

    def accept(
        self,
        prompt: Any,
        params: SamplingParams,
        priority: int = 0,
        templated: bool = False,
        adapter: Adapter | None = None,
    ) -> OutputProcessor:
        """Checks a request without queuing it. A templated prompt has its special tokens."""
        return self.accept_all([(prompt, priority, adapter)], params, templated)[0]

    def accept_all(
        self, prompts: Iterable[Asked], params: SamplingParams, templated: bool
    ) -> list[OutputProcessor]:
        with self.exclusive():  # compiling and tokenizing take locks that a fork would inherit
            return accept_prompts(self.frontend, prompts, params, templated)

    def exclusive(self) -> AbstractContextManager[None]:
        """Gives this thread the engine."""
        return self._lock.take()

    @contextmanager
    def stepping(self) -> Iterator[Engine]:
        """After any failure within, the engine has no work left."""
        with self.exclusive():
            try:
                yield self.engine
            except RankError:
                self.engine.close()  # waits until the other ranks have ended
                self.engine.reset()
                raise
            except BaseException:
                # Ctrl-C may come between publishing a block and writing it.
                self.engine.reset()
                raise

    def run(
        self, processors: list[OutputProcessor]
    ) -> Generator[tuple[OutputProcessor, CompletionOutput], None, None]:
        """Yields each choice as it grows by a token. Close it if you stop early."""
        by_id = {processor.request.id: processor for processor in processors}
        with self.stepping() as engine:
            engine.add(*(processor.request for processor in processors))
            while engine.busy:
                for event in engine.step():
                    processor = by_id[event.request_id]
                    choice = processor.output.outputs[event.choice]
                    if choice.finished():  # by a stop string, earlier in this step
                        continue
                    processor.update(event)
                    if choice.finished():
                        engine.abort(event.request_id, event.choice)
                    yield processor, choice

    def complete(self, processors: list[OutputProcessor], show_progress: bool) -> None:
        total = sum(each.request.params.n * each.request.max_tokens for each in processors)
        with (
            progress("Generating", total, show_progress) as advance,
            closing(self.run(processors)) as growing,
        ):
            for processor, choice in growing:
                unused = processor.request.max_tokens - len(choice.token_ids)
                advance(1 + unused if choice.finished() else 1)
