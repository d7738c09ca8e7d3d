"""Keeps blocks and snapshots beyond the cache: evicted ones in host memory, and others on disk.

What a prompt could hit there is put back into the cache first, so admission sees one kind of hit.
Copies take their turn among the back end's steps, and so need no locks on blocks.

A prefix is of use only from its start. So its blocks are marked from its end, which the disk then
evicts first, and the last to be marked are written first.
"""

import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, NamedTuple

from octavo.kv_cache.block_pool import BlockPool
from octavo.kv_cache.slot_pool import SlotPool
from octavo.spec.batch import NULL_BLOCK, Backend
from octavo.spec.plan import Plan

if TYPE_CHECKING:
    from octavo.kv_cache.disk import Disk

# Each of these may be exceeded by one block or snapshot.
FETCH_BYTES = 2**26  # that are read from the disk at a time
QUEUE_BYTES = 2**26  # that wait to be written
SAVE_BYTES = 2**22  # that are copied for the disk after a step; more would touch new memory

_PATIENCE = 5.0  # seconds for which prompts wait for one read
_IDLE_SECONDS = 0.05


class Key(NamedTuple):
    block_hash: bytes  # as its pool knows it
    snapshot: bool = False

    @property
    def name(self) -> bytes:
        return self.block_hash + b"s" * self.snapshot


class _Trip(NamedTuple):
    """Of a block or a snapshot, out of the cache."""

    place: int
    to_host: bool
    used: int | None  # when it was marked, if it goes to the disk


class _Copy(NamedTuple):
    trips: dict[Key, _Trip]
    handle: Callable[[], list[bytes]]
    due: int  # the step by whose end it has arrived


class _Fetch(NamedTuple):
    keys: list[Key]
    tokens: int  # of the hit
    future: Future[list[bytes | None]]
    began: float


def entry_sizes(plan: Plan) -> tuple[int, int]:
    """About the bytes of a block and of a snapshot, with the shares of all ranks."""
    slot = plan.states.slot_bytes if plan.states else 0
    return max(plan.block_bytes, 1) * plan.ranks, max(slot, 1) * plan.ranks


class Tiers:
    def __init__(self, plan: Plan, backend: Backend, disk: "Disk | None") -> None:
        self.disk = disk
        self._backend, self._room, self._sizes = backend, plan.offload_bytes, entry_sizes(plan)
        self._lag = plan.pipeline_parallel - 1  # to wait for a copy sooner would stall the stages
        self._host: OrderedDict[Key, bytes] = OrderedDict()  # the longest unused first
        self._steps = self._clock = 0

    def attach(self, blocks: BlockPool, slots: SlotPool | None) -> None:
        """To an empty cache."""
        self._blocks, self._slots = blocks, slots
        self.host_bytes = sum(map(len, self._host.values()))
        self._unsaved: dict[Key, int] = {}  # in the cache but not on disk, as they were marked
        self._evicted: dict[Key, _Trip] = {}
        self._copies: deque[_Copy] = deque()
        self._promised = 0  # bytes of those two, for the disk
        self._fetch: _Fetch | None = None
        blocks.on_evict = lambda block_hash, at, likely: self._evict(Key(block_hash), at, likely)
        blocks.on_use = lambda block_hash: self.mark(Key(block_hash))
        if slots:
            slots.on_evict = lambda block_hash, at: self._evict(Key(block_hash, True), at, True)

    @property
    def busy(self) -> bool:
        """Whether `save` has work that it can do now."""
        return bool(self._copies or (self._unsaved and self._spare() > 0))

    @property
    def behind(self) -> bool:
        """Whether it will have more once the disk has caught up."""
        return bool(self._unsaved)

    @property
    def reading(self) -> bool:
        """One prompt at a time is restored, or two could go on evicting each other's blocks."""
        return self._fetch is not None and time.monotonic() < self._fetch.began + _PATIENCE

    def has(self, key: Key) -> bool:
        return key in self._host or (self.disk is not None and self.disk.has(key.name))

    def mark(self, key: Key) -> None:
        """It has just been used, and the disk should have it."""
        if self.disk:
            self._clock = max(self._clock + 1, time.time_ns())
            self._unsaved.pop(key, None)
            if self.disk.has(key.name):
                self.disk.touch(key.name, self._clock)
            else:
                self._unsaved[key] = self._clock

    def restore(self, keys: list[Key], tokens: int) -> bool:
        """Puts the host's back into the cache and starts to read the rest, for a hit of so many
        tokens. False if there is nothing to wait for."""
        if near := {key: self._host[key] for key in keys if key in self._host}:
            self._install(near, tokens)
        if self.disk and not self._fetch and len(near) < len(keys):
            keys = self._within((key for key in keys if key not in near), FETCH_BYTES)
            future = self.disk.read([key.name for key in keys])
            self._fetch = _Fetch(keys, tokens, future, time.monotonic())
        return bool(near) or self.reading

    def receive(self, idle: bool) -> None:
        """Before a step is scheduled. It waits a little if there is nothing else to do."""
        if (fetch := self._fetch) and wait([fetch.future], _IDLE_SECONDS * idle).done:
            self._fetch, found = None, zip(fetch.keys, fetch.future.result(), strict=True)
            self._install({key: data for key, data in found if data}, fetch.tokens)

    def flush(self) -> None:
        """Before anything is written where the evicted ones lie."""
        evicted, self._evicted = self._evicted, {}
        self._copy(evicted)

    def save(self) -> None:
        """After a step."""
        while self._copies and self._copies[0].due <= self._steps:
            trips, handle, _ = self._copies.popleft()
            for (key, trip), data in zip(trips.items(), handle(), strict=True):
                if trip.to_host:
                    self._keep(key, data)
                if self.disk and trip.used is not None:
                    self._promised -= self._sizes[key.snapshot]
                    self.disk.write(key.name, data, trip.used)
        if self.disk and self._unsaved:
            trips = {}
            for key in self._within(reversed(self._unsaved), min(self._spare(), SAVE_BYTES)):
                if self.disk.has(key.name):  # it was on its way when it was marked
                    self.disk.touch(key.name, self._unsaved.pop(key))
                elif (place := self._place(key)) is None:
                    del self._unsaved[key]
                else:
                    trips[key] = _Trip(place, False, self._promise(key))
            self._copy(trips)
        self._steps += 1

    def save_all(self) -> None:
        """It waits for the disk, and gives up if that takes no more."""
        self.flush()
        while self.disk and (self._copies or self._unsaved):
            if not self.busy:
                self.disk.drain()
            if not self.busy:
                break
            self.save()

    def forget(self) -> None:
        self._host.clear()
        self.attach(self._blocks, self._slots)
        if self.disk:
            self.disk.forget()

    def _spare(self) -> int:
        return self.disk.room - self._promised if self.disk else 0

    def _promise(self, key: Key) -> int | None:
        """Takes it off the unsaved ones. Gives when it was marked, if the disk has room for it."""
        used = self._unsaved.pop(key, None)
        if used is None or self._spare() <= 0:
            return None
        self._promised += self._sizes[key.snapshot]
        return used

    def _evict(self, key: Key, place: int, likely: bool) -> None:
        if kept := key in self._host:
            self._host.move_to_end(key)
        trip = _Trip(place, likely and self._room > 0 and not kept, self._promise(key))
        if trip.to_host or trip.used is not None:
            self._evicted[key] = trip

    def _copy(self, trips: dict[Key, _Trip]) -> None:
        if trips:
            blocks = {key: trip for key, trip in trips.items() if not key.snapshot}
            slots = {key: trip for key, trip in trips.items() if key.snapshot}
            places = ([trip.place for trip in each.values()] for each in (blocks, slots))
            handle = self._backend.read_cache(*places)
            self._copies.append(_Copy(blocks | slots, handle, self._steps + self._lag))

    def _keep(self, key: Key, data: bytes) -> None:
        self.host_bytes += len(data) - len(self._host.get(key, b""))
        self._host[key] = data
        while self.host_bytes > self._room:
            self.host_bytes -= len(self._host.popitem(last=False)[1])

    def _install(self, found: dict[Key, bytes], tokens: int) -> None:
        """As far as there is room. They count as cached, and as used last."""
        blocks: dict[int, bytes] = {}
        slots: dict[int, bytes] = {}
        for key, data in found.items():
            if self._place(key) is not None:
                continue
            if not key.snapshot and self._blocks.free:
                blocks[block := self._blocks.allocate()] = data
                self._blocks.publish(block, key.block_hash)
            elif key.snapshot and self._slots and self._slots.free:
                slots[slot := self._slots.allocate()] = data
                self._slots.publish(slot, key.block_hash, saves=tokens, branch=False)
        if blocks or slots:
            self.flush()
            self._backend.write_cache(blocks, slots)
        self._blocks.release(list(blocks)[::-1], keep=True)
        if self._slots:
            for slot in slots:
                self._slots.release(slot)

    def _place(self, key: Key) -> int | None:
        if key.snapshot:
            return self._slots.lookup(key.block_hash) if self._slots else None
        block = self._blocks.lookup(key.block_hash)
        return None if block == NULL_BLOCK else block

    def _within(self, keys: Iterable[Key], size: int) -> list[Key]:
        """The first of them, up to the one that reaches so many bytes."""
        first = []
        for key in keys:
            if size <= 0:
                break
            first.append(key)
            size -= self._sizes[key.snapshot]
        return first
