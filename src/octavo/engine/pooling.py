"""The engine of a model that pools: a prompt runs as any other, and ends in one result."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from octavo.engine.engine import Engine
from octavo.engine.pooler import Head
from octavo.scheduling.scheduler import Work
from octavo.scheduling.sequence import Sequence
from octavo.spec.batch import NO_OUTPUT, Backend, Batch
from octavo.spec.errors import OctavoError
from octavo.spec.plan import Plan
from octavo.spec.pooling import TOKEN_CLASSIFY, TOKEN_EMBED, Pooling, PoolingType
from octavo.spec.request import Event, Request
from octavo.spec.weights import Role

if TYPE_CHECKING:
    from octavo.kv_cache.disk import Disk


class _Pool:
    """What has been gathered of one prompt's hidden states."""

    def __init__(self, pooling: Pooling, type: PoolingType, length: int) -> None:
        self.pooling = pooling
        self.type = PoolingType.ALL if pooling.task in (TOKEN_EMBED, TOKEN_CLASSIFY) else type
        # The positions that no step has been asked for yet.
        self.start = length - 1 if self.type is PoolingType.LAST else 0
        self.stop = 1 if self.type is PoolingType.CLS else length
        self._rows: list[np.ndarray] = []

    def add(self, rows: np.ndarray) -> None:
        if self.type is PoolingType.MEAN:
            # Row after row onto the sum so far, so that chunks change no bit.
            rows = np.concatenate([*self._rows, rows]) if self._rows else np.ascontiguousarray(rows)
            self._rows = [np.add.reduce(rows, axis=0, keepdims=True)]
        else:
            self._rows.append(rows.copy())  # or it would keep the whole step's

    def result(self, head: Head) -> np.ndarray | None:
        rows = np.concatenate(self._rows)
        result = head(rows / self.stop if self.type is PoolingType.MEAN else rows, self.pooling)
        return result if result is None or self.type is PoolingType.ALL else result[0]


class _Share(NamedTuple):
    """A sequence's part in a step."""

    sequence: Sequence
    rows: slice  # of the hidden states
    last: bool


class PoolingEngine(Engine):
    def __init__(
        self, plan: Plan, backend: Backend, head: Head, disk: "Disk | None" = None
    ) -> None:
        super().__init__(plan, backend, disk=disk)
        self._head = head
        tables = (each for each in plan.config.graph.weights if each.role is Role.TOKEN_TYPES)
        self._typed = any(each.rows > 1 for each in tables)

    def reset(self) -> None:
        super().reset()
        self._pools: dict[Sequence, _Pool] = {}

    def add(self, *requests: Request) -> None:
        poolings = [request.pooling for request in requests if request.pooling]
        if len(poolings) < len(requests):
            raise OctavoError("this model pools, and cannot generate.")
        super().add(*requests)
        for request, pooling in zip(requests, poolings, strict=True):
            [sequence] = self._open[request.id].values()
            self._pools[sequence] = _Pool(pooling, self._head.pooler.type, len(request.prompt))
            sequence.hit_limit = self._pools[sequence].start

    def _submit(self, step: list[Work], batch: Batch) -> Callable[[], list[Event]]:
        shares, wanted, row = [], batch.hidden_rows, 0
        for sequence, start, stop in step:
            pool, before = self._pools[sequence], len(wanted)
            # After a preemption, the rows that it already has come again, or are hit.
            if pool.start < (end := min(stop, pool.stop)):
                wanted += range(row + pool.start - start, row + end - start)
                pool.start = sequence.hit_limit = end
            shares.append(
                _Share(sequence, slice(before, len(wanted)), stop == len(sequence.tokens))
            )
            if self._typed and (second := pool.pooling.second) is not None and second < stop:
                types = batch.token_types = batch.token_types or [0] * len(batch.tokens)
                types[row + second : row + stop] = [1] * (stop - second)  # encoders start at 0
            row += stop - start
        handle = self.backend.encode(batch)
        return lambda: self._gather(shares, handle().hidden)

    def _gather(self, shares: list[_Share], hidden: np.ndarray) -> list[Event]:
        events = []
        with np.errstate(all="ignore"):  # what is not finite becomes an event
            for sequence, rows, last in shares:
                if sequence.finished:  # since the step was submitted
                    continue
                if rows.start < rows.stop:
                    self._pools[sequence].add(hidden[rows])
                if last:
                    events.append(self._conclude(sequence))
        return events

    def _conclude(self, sequence: Sequence) -> Event:
        result = self._pools[sequence].result(self._head)
        self._finish(sequence)
        return Event(
            sequence.request.id,
            sequence.choice,
            NO_OUTPUT,
            "error" if result is None else "stop",
            cached_tokens=sequence.cached_tokens or 0,
            not_finite=result is None,
            pooled=result,
            restored_tokens=sequence.restored_tokens,
        )

    def _finish(self, sequence: Sequence) -> None:
        super()._finish(sequence)
        self._pools.pop(sequence, None)
