"""The memory for requests: one budget, on which each holds a claim for as long as it lives."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

from octavo.server.core.errors import ApiError
from octavo.spec.errors import RequestError
from octavo.spec.plan import format_bytes

_ROOM_FACTOR = 16
_PATIENCE_SECONDS = 5


class Pool(NamedTuple):
    """Memory of which only so many pieces exist at once, however many requests want one."""

    name: Hashable
    pieces: int
    most: int = 2**63  # bytes

    def size(self, wanted: Counter[int]) -> int:
        """At worst, the largest pieces exist together. `wanted` counts them by size."""
        total, left = 0, self.pieces
        for size in sorted(wanted, reverse=True):
            total += size * min(wanted[size], left)
            if (left := left - wanted[size]) <= 0:
                break
        return min(total, self.most)


class Share(NamedTuple):
    """The pieces that one request wants of a pool."""

    field: str
    pool: Pool
    size: int
    pieces: int


class Budget:
    def __init__(self, size: int) -> None:
        self.size = size
        self.used = 0
        self.stored = 0  # by responses, which lie in the room that large claims leave
        self.lock = threading.Lock()
        self._pools: dict[Pool, Counter[int]] = {}

    @property
    def most(self) -> int:
        """The largest claim."""
        return self.size - self.size // 4

    def room(self, claim: int, brief: int, admitted: bool) -> int:
        """What a claim must leave free, so that large requests cannot keep small ones out.

        Its `brief` part, and an answer that has begun, may take most of that reserve.
        """
        lasting = 0 if admitted else claim - min(brief, self.size // 5)
        least = self.stored + min(claim, self.size // 32)
        return max(min(_ROOM_FACTOR * lasting, self.size // 4), least)

    def swap(self, old: dict[Pool, Share], new: dict[Pool, Share]) -> int:
        """Replaces shares, and returns by how much their pools grow."""
        more = 0
        for pool in old | new:
            if old.get(pool) != new.get(pool):
                wanted = self._pools.pop(pool, Counter())
                more -= pool.size(wanted)
                for share, sign in ((new.get(pool), 1), (old.get(pool), -1)):
                    if share:
                        wanted[share.size] += sign * share.pieces
                        if not wanted[share.size]:
                            del wanted[share.size]
                more += pool.size(wanted)
                if wanted:
                    self._pools[pool] = wanted
        return more


class Claim:
    """Its parts are named for the fields that cause them. Threads may share one."""

    def __init__(self, budget: Budget) -> None:
        self.abandoned = False  # by its client: work on it ends where it next asks for memory
        self.admitted = False  # a refusal would now lose work
        self.pause: Callable[[], None] = lambda: None  # lets other work go first there
        self._budget = budget
        self._brief: set[str] = set()
        self._parts: dict[str, int] = {}
        self._shares: dict[Pool, Share] = {}

    def __enter__(self) -> "Claim":
        return self

    def __exit__(self, *exception: object) -> None:
        with self._budget.lock:
            self._budget.used += self._budget.swap(self._shares, {}) - sum(self._parts.values())
            self._parts, self._shares = {}, {}

    @property
    def most(self) -> int:
        return self._budget.most

    def size(self, name: str) -> int:
        return self._parts.get(name, 0)

    def reserver(self, name: str, patient: bool = False) -> Callable[[int], None]:
        """Sets a short-lived part. A patient one blocks its thread a while before it gives up."""
        self._brief.add(name)

        def reserve(size: int) -> None:
            end = time.monotonic() + _PATIENCE_SECONDS * patient
            while True:
                self.pause()
                if self.abandoned:  # even if the part does not grow
                    raise ApiError(499, "the client hung up.")
                try:
                    return self.hold({name: size})
                except ApiError as error:
                    if error.status != 429 or time.monotonic() >= end:
                        raise
                time.sleep(0.01)

        return reserve

    def hold(self, parts: dict[str, int], *shares: Share) -> None:
        """Sets the size of some parts and shares, or raises and changes nothing."""
        budget = self._budget
        with budget.lock:
            wanted = self._parts | parts
            shared = self._shares | {share.pool: share for share in shares}
            more = sum(wanted.values()) - sum(self._parts.values())
            more += budget.swap(self._shares, shared)
            try:
                if more > 0 or shares:
                    brief = sum(size for name, size in wanted.items() if name in self._brief)
                    self._check(_alone(wanted, shared), brief, more)
            except RequestError:
                budget.swap(shared, self._shares)
                raise
            self._parts, self._shares = wanted, shared
            budget.used += more

    def _check(self, parts: dict[str, int], brief: int, more: int) -> None:
        budget, total = self._budget, sum(parts.values())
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
        if more > max(budget.size - budget.used - budget.room(total, brief, self.admitted), 0):
            raise ApiError(
                429,
                f"the request needs up to {format_bytes(total)}, and others hold too much of the "
                "server's memory. Try again later.",
            )


def _alone(parts: dict[str, int], shares: dict[Pool, Share]) -> dict[str, int]:
    """What a request would take by field, if there were no other."""
    sizes = Counter(parts)
    for pool, share in shares.items():
        sizes[share.field] += pool.size(Counter({share.size: share.pieces}))
    return sizes
