"""Lets threads work one at a time, and pass the turn between pieces of long work."""

import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Turns:
    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._next = threading.Lock()  # without it, a thread would take back the turn that it left

    def run(self, work: Callable[[], T]) -> T:
        self._take()
        try:
            return work()
        finally:
            self._turn.release()

    def pause(self) -> None:
        """For the thread whose turn it is."""
        self._turn.release()
        self._take()

    def _take(self) -> None:
        with self._next:
            self._turn.acquire()
