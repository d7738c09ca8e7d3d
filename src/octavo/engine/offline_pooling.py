"""Runs a pooling model's requests in this process, while a thread tokenizes those to come."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from octavo.console import progress
from octavo.engine.offline import OfflineEngine
from octavo.frontend.pooling import Order
from octavo.spec.errors import OctavoError
from octavo.spec.outputs import PoolingOutput, PoolingRequestOutput
from octavo.spec.request import Event, Request

Make = Callable[[Sequence[Any], Order, int], Iterable[Request]]  # with the first's index
Pooled = PoolingRequestOutput[PoolingOutput]

_FIRST_CHUNK, _CHUNK = 32, 256  # inputs; the model waits for the first


def pool_all(
    offline: OfflineEngine, inputs: Sequence[Any], orders: Sequence[Order], make: Make, show: bool
) -> list[Pooled]:
    """Each input has its order. A bad one raises, and ends the others."""
    requests: dict[str, Request] = {}
    outputs: dict[str, Pooled] = {}

    def accept(start: int, stop: int) -> list[Request]:
        return list(make(inputs[start:stop], orders[start], start))

    def add(chunk: list[Request]) -> None:
        requests.update((each.id, each) for each in chunk)
        engine.add(*chunk)

    with offline.stepping() as engine, progress("Pooling", len(inputs), show) as advance:
        thread, chunks = ThreadPoolExecutor(1), _chunks(orders)
        try:
            first = accept(*next(chunks))
            coming: deque[Future[list[Request]]] = deque(thread.submit(accept, *c) for c in chunks)
            add(first)
            while coming or engine.busy:
                while coming and (coming[0].done() or not engine.busy):
                    add(coming.popleft().result())
                for event in (events := engine.step()):
                    outputs[event.request_id] = output_of(requests[event.request_id], event)
                advance(len(events))
        finally:
            thread.shutdown(cancel_futures=True)
    return [outputs[name] for name in requests]


def output_of(request: Request, event: Event) -> Pooled:
    if event.pooled is None:
        raise OctavoError("the model's results are not finite. Load it with dtype float32.")
    data = PoolingOutput(event.pooled)
    return PoolingRequestOutput(request.id, data, list(request.prompt), event.cached_tokens)


def _chunks(orders: Sequence[Order]) -> Iterator[tuple[int, int]]:
    """Runs of inputs that have one order."""
    start = 0
    for _, run in itertools.groupby(orders, id):
        end = start + len(list(run))
        while start < end:
            yield start, (start := min(start + (_CHUNK if start else _FIRST_CHUNK), end))
