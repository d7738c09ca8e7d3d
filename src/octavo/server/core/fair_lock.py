"""Lets threads work one at a time, and give way between pieces of long work."""

import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class FairLock:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._next = threading.Lock()  # without it, a thread would take the lock straight back

    def run(self, work: Callable[[], T]) -> T:
        self._take()
        try:
            return work()
        finally:
            self._lock.release()

    def pause(self) -> None:
        """For the thread that holds it."""
        self._lock.release()
        self._take()

    def _take(self) -> None:
        with self._next:
            self._lock.acquire()
