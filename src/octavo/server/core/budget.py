"""The memory for requests: one budget, on which each holds a claim for as long as it lives."""

import threading
import time
from collections.abc import Callable

from octavo.server.core.errors import ApiError
from octavo.spec.errors import RequestError
from octavo.spec.plan import format_bytes

_ROOM_FACTOR = 16
_PATIENCE_SECONDS = 5


class Budget:
    def __init__(self, size: int) -> None:
        self.size = size
        self.used = 0
        self.lock = threading.Lock()

    @property
    def most(self) -> int:
        """The largest claim."""
        return self.size - self.size // 4

    def grants(self, claim: int, more: int) -> bool:
        """A claim must leave room for many of its size, or else a quarter of the budget. So large
        requests cannot keep small ones out."""
        return self.size - self.used - more >= min(_ROOM_FACTOR * claim, self.size // 4)


class Claim:
    """Its parts are named for the fields that cause them. Threads may share one."""

    def __init__(self, budget: Budget) -> None:
        self.abandoned = False  # by its client: work on it ends where it next asks for memory
        self._budget = budget
        self._parts: dict[str, int] = {}

    def __enter__(self) -> "Claim":
        return self

    def __exit__(self, *exception: object) -> None:
        self.hold(dict.fromkeys(self._parts, 0))

    def size(self, name: str) -> int:
        return self._parts.get(name, 0)

    def reserver(self, name: str, patient: bool = False) -> Callable[[int], None]:
        """Sets one part. A patient one blocks its thread for a while before it gives up."""

        def reserve(size: int) -> None:
            end = time.monotonic() + _PATIENCE_SECONDS * patient
            while True:
                try:
                    return self.hold({name: size})
                except ApiError as error:
                    if error.status != 429 or time.monotonic() >= end:
                        raise
                time.sleep(0.01)

        return reserve

    def hold(self, parts: dict[str, int]) -> None:
        """Sets the size of some parts, or raises and changes nothing."""
        budget = self._budget
        with budget.lock:
            wanted = self._parts | parts
            total = sum(wanted.values())
            if (more := total - sum(self._parts.values())) > 0:
                self._check(wanted, total, more)
            self._parts = wanted
            budget.used += more

    def _check(self, parts: dict[str, int], total: int, more: int) -> None:
        budget = self._budget
        if self.abandoned:
            raise ApiError(499, "the client hung up.")
        if total > budget.most:
            name = max(parts, key=parts.__getitem__)
            raise RequestError(
                f"the request needs up to {format_bytes(total)}, most of it for {name}, and one "
                f"may take {format_bytes(budget.most)}. Split the request or ask for less, or "
                "raise --request-memory-bytes.",
                name if name.isidentifier() else None,
            )
        if not budget.grants(total, more):
            raise ApiError(
                429,
                f"the request needs up to {format_bytes(total)}, and others hold too much of the "
                "server's memory. Try again later.",
            )
