"""Has an engine in the caller's process write its blocks, however the program ends."""

import atexit
import os
import signal
import threading
import weakref
from collections.abc import Callable

_pending: list[weakref.finalize] = []


def at_end(owner: object, close: Callable[[], None]) -> None:
    """Calls `close` when the owner is freed, at exit, or on a SIGTERM that nothing else handles."""
    finalizer = weakref.finalize(owner, close)
    atexit.register(finalizer)  # after that of the ranks, so that it runs while they are there
    _pending[:] = [*(each for each in _pending if each.alive), finalizer]
    in_main = threading.current_thread() is threading.main_thread()
    if in_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _terminate)


def _terminate(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_DFL)  # a second one does not wait
    try:
        for finalizer in _pending:
            finalizer()
    finally:
        signal.raise_signal(number)
        os._exit(128 + number)  # a container's first process survives that
