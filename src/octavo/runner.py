"""An engine and its text side in one process."""

import threading
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any

from octavo.console import progress
from octavo.engine.engine import Engine
from octavo.engine.start import prepare, start_engine
from octavo.frontend import Frontend
from octavo.spec.errors import RankError
from octavo.spec.options import EngineOptions
from octavo.spec.outputs import CompletionOutput
from octavo.spec.sampling import SamplingParams
from octavo.text.reply import Reply


class Runner:
    """Accepts requests once it is made, and runs them once it is started."""

    engine: Engine

    def __init__(self, options: EngineOptions) -> None:
        self._options = options
        self._source, self.plan = prepare(options)
        self.frontend = Frontend(options, self._source, self.plan)
        self.lock = threading.RLock()  # held while the engine has work

    def start(self) -> None:
        self.engine = start_engine(self._options, self._source, self.plan)
        self.plan = self.engine.plan

    def accept(
        self, prompt: Any, params: SamplingParams, priority: int = 0, templated: bool = False
    ) -> Reply:
        """Checks a request without queuing it. A templated prompt has its special tokens."""
        intake = self.frontend.intake
        text, tokens = intake.tokenize(prompt, add_special_tokens=not templated)
        salt = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None
        request = intake.request(tokens, params, priority, salt or "")
        return Reply(request, text, self.frontend.tokenizer)

    def run(self, replies: list[Reply]) -> Generator[tuple[Reply, CompletionOutput], None, None]:
        """Yields each choice as it grows by a token. Close it if you stop early."""
        by_id = {reply.request.id: reply for reply in replies}
        with self.lock:
            try:
                for reply in replies:
                    self.engine.add(reply.request)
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
