"""Copies blocks and recurrent slots to the host and back, for the tiers.

A small program between two steps moves a batch of them within the device. The way to or from the
host overlaps the steps.
"""

import functools
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.sharding import NamedSharding, PartitionSpec

from octavo.backends.sizes import STAGING_BYTES
from octavo.spec.devices import MIB

_BATCH_BYTES = 8 * MIB  # on each chip
_MOST_ITEMS = 32


@dataclass(frozen=True)
class Extent:
    """What an item has of an array's first axis: as many consecutive rows for each layer."""

    rows: int
    layers: int = 1
    items: int = 0  # that a layer has, if there are several


class Shelf:
    """The arrays that hold blocks, or those that hold slots. A batch has a piece for each, which
    is [item and layer, row, ...]."""

    def __init__(self, arrays: list[ShapeDtypeStruct], extents: list[Extent]) -> None:
        self._extents = extents
        pairs = list(zip(arrays, extents, strict=True))
        self._sizes = [
            own.layers * own.rows * math.prod(x.shape[1:]) * x.dtype.itemsize for x, own in pairs
        ]
        size = sum(self._sizes) // arrays[0].sharding.num_devices
        self.count = min(max(_BATCH_BYTES // size, 1), _MOST_ITEMS)
        self.batch_bytes = self.count * size
        self.pieces = [
            ShapeDtypeStruct(
                (self.count * own.layers, own.rows, *x.shape[1:]),
                x.dtype,
                sharding=NamedSharding(x.sharding.mesh, PartitionSpec(None, *x.sharding.spec)),
            )
            for x, own in pairs
        ]

    def batches(self, items: Sequence[int]) -> Iterator[Sequence[int]]:
        return (items[at : at + self.count] for at in range(0, len(items), self.count))

    def starts(self, batch: Sequence[int]) -> list[np.ndarray]:
        """The first row of each run. A short batch repeats its items."""
        items = np.resize(np.array(batch, np.int32), (self.count, 1))
        return [
            (own.rows * (items + np.arange(own.layers, dtype=np.int32) * own.items)).ravel()
            for own in self._extents
        ]

    def take(self, arrays: list[Array], starts: list[Array]) -> list[Array]:
        """By slices, as `put` goes by updates: XLA may copy a whole array for a gather."""
        return [
            lax.map(functools.partial(lax.dynamic_slice_in_dim, x, slice_size=extent.rows), own)
            for x, own, extent in zip(arrays, starts, self._extents, strict=True)
        ]

    def put(self, arrays: list[Array], starts: list[Array], pieces: list[Array]) -> list[Array]:
        def update(x: Array, run: tuple[Array, Array]) -> tuple[Array, None]:
            return lax.dynamic_update_slice_in_dim(x, *run, 0), None

        runs = zip(pieces, starts, strict=True)
        return [lax.scan(update, x, own)[0] for x, own in zip(arrays, runs, strict=True)]

    def to_bytes(self, pieces: list[Array], count: int) -> list[bytes]:
        flat = [np.ascontiguousarray(x).reshape(self.count, -1).view(np.uint8) for x in pieces]
        return [b"".join(x[item].data for x in flat) for item in range(count)]

    def from_bytes(self, copies: list[bytes]) -> list[np.ndarray]:
        padded = [np.frombuffer(copies[at % len(copies)], np.uint8) for at in range(self.count)]
        parts = zip(*(np.split(each, np.cumsum(self._sizes[:-1])) for each in padded), strict=True)
        return [
            np.concatenate(own).view(like.dtype).reshape(like.shape)
            for own, like in zip(parts, self.pieces, strict=True)
        ]


class _Arrival:
    def __init__(self, shelf: Shelf, pieces: list[Array], count: int) -> None:
        self._shelf, self.pieces, self._count = shelf, pieces, count
        self._copies: list[bytes] = []
        for each in pieces:
            each.copy_to_host_async()

    def __call__(self) -> list[bytes]:
        """Waits for the copies, and frees the device's."""
        if self.pieces:
            self._copies, self.pieces = self._shelf.to_bytes(self.pieces, self._count), []
        return self._copies


class _Pending(NamedTuple):
    size: int
    wait: Callable[[], Any]
    done: Callable[[], bool]


class Transfers:
    """Once the batches on their way fill their room on the device, the next waits for the first."""

    def __init__(self) -> None:
        self._pending: deque[_Pending] = deque()

    def read(
        self, shelf: Shelf, items: Sequence[int], take: Callable[[Any], list[Array]]
    ) -> list[Callable[[], list[bytes]]]:
        def start(batch: Sequence[int]) -> _Arrival:
            self._make_room(shelf.batch_bytes)
            arrival = _Arrival(shelf, take(shelf.starts(batch)), len(batch))
            self._pending.append(_Pending(shelf.batch_bytes, arrival, lambda: not arrival.pieces))
            return arrival

        return [start(each) for each in shelf.batches(items)]

    def write(
        self, shelf: Shelf, copies: Mapping[int, bytes], put: Callable[[Any, Any], Array]
    ) -> None:
        """`put` gives something to wait for."""
        for batch in shelf.batches(list(copies)):
            pieces = shelf.from_bytes([copies[item] for item in batch])
            self._make_room(shelf.batch_bytes)
            done = put(shelf.starts(batch), pieces)
            self._pending.append(_Pending(shelf.batch_bytes, done.block_until_ready, done.is_ready))

    def _make_room(self, size: int) -> None:
        self._pending = pending = deque(each for each in self._pending if not each.done())
        while pending and size + sum(each.size for each in pending) > STAGING_BYTES:
            pending.popleft().wait()
