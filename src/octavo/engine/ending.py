"""Has an engine in the caller's process write its blocks, however the program ends."""

import atexit
import os
import signal
import threading
import weakref
from collections.abc import Callable

_pending: list[weakref.finalize] = []


def at_end(owner: object, close: Callable[[], None]) -> Callable[[], None]:
    """Calls `close` once: through what this returns, when the owner is freed, at exit, or on a
    SIGTERM that nothing else handles."""
    finalizer = weakref.finalize(owner, _end, close)
    atexit.register(finalizer)  # after that of the ranks, so that it runs while they are there
    _pending[:] = [*(each for each in _pending if each.alive), finalizer]
    _swap_handler(signal.SIG_DFL, _terminate)
    return finalizer


def _end(close: Callable[[], None]) -> None:
    try:
        close()
    finally:
        if not any(each.alive for each in _pending):
            _swap_handler(_terminate, signal.SIG_DFL)


def _swap_handler(old: object, new: Callable[[int, object], None] | int) -> None:
    in_main = threading.current_thread() is threading.main_thread()
    if in_main and signal.getsignal(signal.SIGTERM) is old:
        signal.signal(signal.SIGTERM, new)


def _terminate(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_DFL)  # a second one does not wait
    try:
        for finalizer in _pending:
            finalizer()
    finally:
        signal.raise_signal(number)
        os._exit(128 + number)  # a container's first process survives that


def _after_fork() -> None:
    """A pool ends its workers with SIGTERM. A handler would wait for their native code."""
    _pending.clear()
    _swap_handler(_terminate, signal.SIG_DFL)


os.register_at_fork(after_in_child=_after_fork)
