"""Computes the masks of grammars in threads, so that a slow grammar delays only its own choices."""

import functools
import os
import time
from collections import defaultdict, deque
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from octavo.engine.grammar_state import GrammarState
from octavo.scheduling.sequence import Sequence

_TURN_SECONDS = 0.1  # that a grammar has of a thread at a time, and that a step waits for masks
_SLOW_SECONDS = 0.02  # for one mask


@dataclass
class _Queue:
    """The choices that wait for one grammar."""

    pending: deque[tuple[Sequence, GrammarState]] = field(default_factory=deque)
    turn: Future[list[Sequence]] | None = None
    served: list[Sequence] = field(default_factory=list)  # in the last turn
    slow: bool = False  # in the last turn

    def take_turn(self) -> list[Sequence]:
        done, end = [], time.monotonic() + _TURN_SECONDS
        self.slow = False
        while self.pending and time.monotonic() < end:
            sequence, grammar_state = self.pending.popleft()
            began = time.thread_time()
            if not sequence.finished:
                grammar_state.mask()
            self.slow |= time.thread_time() - began > _SLOW_SECONDS
            done.append(sequence)
        return done


class Masks:
    def __init__(self) -> None:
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
            if queue.pending and not queue.turn:
                slow = queue.slow
                queue.turn = _threads(os.getpid(), slow).submit(queue.take_turn)
                quick += [] if slow else [queue.turn]
        if quick:
            wait(quick, _TURN_SECONDS)
        elif idle:
            turns = [queue.turn for queue in self._queues.values() if queue.turn]
            wait(turns, _TURN_SECONDS, FIRST_COMPLETED)
        for grammar, queue in list(self._queues.items()):
            if queue.turn and queue.turn.done():
                queue.served, queue.turn = queue.turn.result(), None
                for sequence in queue.served:
                    sequence.num_pending_tokens -= 1
            if not (queue.turn or queue.pending) and all(each.finished for each in queue.served):
                del self._queues[grammar]


@functools.cache
def _threads(process: int, slow: bool) -> ThreadPoolExecutor:
    """Slow grammars share one thread. A fork has none of its parent's."""
    return ThreadPoolExecutor(1 if slow else 4)
