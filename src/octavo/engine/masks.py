"""Computes the masks of grammars in threads, so that a slow grammar delays only its own choices."""

import functools
import os
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from octavo.engine.grammar_state import GrammarState
from octavo.scheduling.sequence import Sequence

_SLICE_SECONDS = 0.1  # that a grammar has of a thread at a time, and that a step waits for masks
_SLOW_SECONDS = 0.02  # for one mask, with those of its draft
_DRAFT_SECONDS = _SLOW_SECONDS / 2  # after which none is begun, so that no draft makes it slow

LookAhead = Callable[[Sequence, GrammarState, float], None]  # until that time of the thread


@dataclass
class _Queue:
    """The choices that wait for one grammar."""

    pending: deque[tuple[Sequence, GrammarState]] = field(default_factory=deque)
    task: Future[list[Sequence]] | None = None
    served: list[Sequence] = field(default_factory=list)  # in the last task
    slow: bool = False  # in the last task

    def compute(self, look_ahead: LookAhead | None) -> list[Sequence]:
        done, end = [], time.monotonic() + _SLICE_SECONDS
        was_slow, self.slow = self.slow, False
        while self.pending and time.monotonic() < end:
            sequence, grammar_state = self.pending.popleft()
            began = time.thread_time()
            if not sequence.finished:
                grammar_state.mask()
                if look_ahead and not was_slow:
                    look_ahead(sequence, grammar_state, began + _DRAFT_SECONDS)
            self.slow |= time.thread_time() - began > _SLOW_SECONDS
            done.append(sequence)
        return done


class Masks:
    def __init__(self, look_ahead: LookAhead | None = None) -> None:
        self._look_ahead = look_ahead
        self._queues: defaultdict[object, _Queue] = defaultdict(_Queue)

    def ask(self, sequence: Sequence, grammar_state: GrammarState) -> None:
        """The scheduler leaves the sequence out until its mask is there."""
        sequence.num_pending_tokens += 1
        self._queues[grammar_state.compiled].pending.append((sequence, grammar_state))

    def collect(self, idle: bool) -> None:
        """Waits a little for the quick grammars or, if there is nothing else to do, for any."""
        if not self._queues:
            return
        quick = []
        for queue in self._queues.values():
            if queue.pending and not queue.task:
                slow = queue.slow
                queue.task = _threads(os.getpid(), slow).submit(queue.compute, self._look_ahead)
                quick += [] if slow else [queue.task]
        if quick:
            wait(quick, _SLICE_SECONDS)
        elif idle:
            tasks = [queue.task for queue in self._queues.values() if queue.task]
            wait(tasks, _SLICE_SECONDS, FIRST_COMPLETED)
        for grammar, queue in list(self._queues.items()):
            if queue.task and queue.task.done():
                queue.served, queue.task = queue.task.result(), None
                for sequence in queue.served:
                    sequence.num_pending_tokens -= 1
            if not (queue.task or queue.pending) and all(each.finished for each in queue.served):
                del self._queues[grammar]


@functools.cache
def _threads(process: int, slow: bool) -> ThreadPoolExecutor:
    """Slow grammars share one thread. A fork has none of its parent's."""
    return ThreadPoolExecutor(1 if slow else 4)
