"""An engine and its text side in one process."""

import os
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from octavo.console import progress
from octavo.engine.engine import Engine
from octavo.engine.start import start_engine
from octavo.frontend.detokenizer import TextRules
from octavo.frontend.frontend import Frontend
from octavo.frontend.output_processor import Reply
from octavo.planning.prepare import prepare
from octavo.spec.errors import OctavoError, RankError
from octavo.spec.options import EngineOptions
from octavo.spec.outputs import CompletionOutput
from octavo.spec.sampling import SamplingParams


class Runner:
    """Accepts requests once it is made, and runs them once it is started."""

    engine: Engine

    def __init__(self, options: EngineOptions) -> None:
        self._options = options
        self._source, self.plan = prepare(options)
        self.frontend = Frontend(options, self._source, self.plan)
        self._locks: dict[int, threading.RLock] = {}  # by process: a fork may inherit one held
        self._user: int | None = None  # the process in which the engine has work

    def start(self) -> None:
        self.engine = start_engine(self._options, self._source, self.plan)
        self.plan = self.engine.plan

    def accept(
        self, prompt: Any, params: SamplingParams, priority: int = 0, templated: bool = False
    ) -> Reply:
        """Checks a request without queuing it. A templated prompt has its special tokens."""
        return self.accept_all([(prompt, priority)], params, templated)[0]

    def accept_all(
        self, prompts: Iterable[tuple[Any, int]], params: SamplingParams, templated: bool
    ) -> list[Reply]:
        """Takes prompts with their priorities. Their parameters are checked and held once."""
        intake, replies = self.frontend.intake, []
        blank = intake.blank(params)
        rules = TextRules(blank.params, self.frontend.tokenizer)
        for prompt, priority in prompts:
            text, tokens = intake.tokenize(prompt, add_special_tokens=not templated)
            salt = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None
            replies.append(Reply(intake.request(blank, tokens, priority, salt or ""), text, rules))
        return replies

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Gives this thread the engine."""
        process = os.getpid()
        with self._locks.setdefault(process, threading.RLock()):
            if self._user not in (None, process):
                raise OctavoError(
                    "this process was forked while its parent was generating, so its LLM is in "
                    "mid-step. Fork between calls, or make a new LLM here."
                )
            try:
                self._user = process
                yield
            finally:
                self._user = None

    def run(self, replies: list[Reply]) -> Generator[tuple[Reply, CompletionOutput], None, None]:
        """Yields each choice as it grows by a token. Close it if you stop early."""
        by_id = {reply.request.id: reply for reply in replies}
        with self.turn():
            try:
                self.engine.add(*(reply.request for reply in replies))
                while self.engine.busy:
                    for event in self.engine.step():
                        reply = by_id[event.request_id]
                        reply.update(event)
                        choice = reply.output.outputs[event.choice]
                        if choice.finished():
                            self.engine.abort(event.request_id, event.choice)
                        yield reply, choice
            except RankError:
                self.engine.close()  # waits until the other ranks have ended
                self.engine.reset()
                raise
            except BaseException:
                # Ctrl-C may come between publishing a block and writing it.
                self.engine.reset()
                raise

    def complete(self, replies: list[Reply], show_progress: bool) -> None:
        total = sum(reply.request.params.n * reply.request.max_tokens for reply in replies)
        with (
            progress("Generating", total, show_progress) as advance,
            closing(self.run(replies)) as growing,
        ):
            for reply, choice in growing:
                unused = reply.request.max_tokens - len(choice.token_ids)
                advance(1 + unused if choice.finished() else 1)
