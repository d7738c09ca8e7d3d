"""Keeps blocks and snapshots beyond the cache: evicted ones in host memory, and others on disk.

What a prompt could hit there is put back into the cache first, so admission sees one kind of hit.
Copies take their turn among the back end's steps, and so need no locks on blocks.
"""

import itertools
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import NamedTuple, Protocol

from octavo.kv_cache.block_pool import BlockPool
from octavo.kv_cache.slot_pool import SlotPool
from octavo.spec.batch import NULL_BLOCK, Backend
from octavo.spec.plan import Plan

FETCH_BYTES = 2**26  # that are read from the disk at a time
_SAVE_BYTES = 2**24  # that are copied for it after a step
_PATIENCE = 5.0  # seconds for which prompts wait for one read
_IDLE_SECONDS = 0.05


class Key(NamedTuple):
    block_hash: bytes  # as its pool knows it
    snapshot: bool = False

    @property
    def name(self) -> bytes:
        return self.block_hash + b"s" * self.snapshot


class Disk(Protocol):
    """Only `drain` and `close` wait for the disk, and nothing raises. What goes wrong is a miss."""

    @property
    def room(self) -> int:
        """The bytes that `write` takes now."""

    def has(self, name: bytes) -> bool:
        """Also true of what is being written. Once a read has failed, it is false."""

    def read(self, names: list[bytes]) -> Future[list[bytes | None]]: ...

    def write(self, name: bytes, data: bytes) -> None: ...

    def drain(self) -> None:
        """Waits until all is written."""

    def forget(self) -> None:
        """Finds none of what it has now. The files stay."""

    def close(self) -> None:
        """Writes what it has taken."""


class _Copy(NamedTuple):
    """On its way from the back end."""

    keys: list[Key]
    handle: Callable[[], list[bytes]]
    evicted: bool


class Tiers:
    def __init__(self, plan: Plan, backend: Backend, disk: Disk | None) -> None:
        self.queries = self.hits = 0  # tokens that the cache itself lacked, and that were found
        self._backend, self._disk, self._room = backend, disk, plan.offload_bytes
        slot = plan.states.slot_bytes if plan.states else 0
        self._sizes = plan.block_bytes * plan.ranks, slot * plan.ranks  # at most
        self._host: OrderedDict[Key, bytes] = OrderedDict()  # the longest unused first
        self._offloads, self._held = plan.offload_bytes > 0, 0

    def attach(self, blocks: BlockPool, slots: SlotPool | None) -> None:
        """To an empty cache."""
        self._blocks, self._slots = blocks, slots
        self._unsaved: dict[Key, None] = {}  # in the cache, and yet to be copied for the disk
        self._evicted: dict[Key, int] = {}  # and where each still lies
        self._copies: list[_Copy] = []
        self._fetch: tuple[list[Key], Future[list[bytes | None]], float] | None = None
        blocks.on_evict = lambda block_hash, block: self._evict(Key(block_hash), block)
        blocks.on_release = lambda block_hash: self.mark(Key(block_hash))
        if slots:
            slots.on_evict = lambda block_hash, slot: self._evict(Key(block_hash, True), slot)

    @property
    def busy(self) -> bool:
        """Whether `save` has work that it can do now."""
        return bool(self._copies or (self._unsaved and self._spare() >= max(self._sizes)))

    def has(self, key: Key) -> bool:
        return key in self._host or bool(self._disk and self._disk.has(key.name))

    def mark(self, key: Key) -> None:
        """For the disk."""
        if self._disk and not self._disk.has(key.name):
            self._unsaved[key] = None

    def restore(self, keys: list[Key]) -> bool:
        """Puts some of them back into the cache, or starts to read them. False if that is not to
        be waited for."""
        if near := {key: self._host[key] for key in keys if key in self._host}:
            for key in near:
                self._host.move_to_end(key)
            self._install(near)
        elif self._disk and not self._fetch:
            keys = self._within(keys, FETCH_BYTES)
            self._fetch = keys, self._disk.read([key.name for key in keys]), time.monotonic()
        return bool(near or (self._fetch and time.monotonic() < self._fetch[2] + _PATIENCE))

    def receive(self, idle: bool) -> None:
        """Before a step is scheduled. It waits a little if there is nothing else to do."""
        if self._fetch and not wait([self._fetch[1]], _IDLE_SECONDS * idle).not_done:
            (keys, future, _), self._fetch = self._fetch, None
            self._install({k: data for k, data in zip(keys, future.result(), strict=True) if data})

    def flush(self) -> None:
        """Before anything is written where the evicted ones lie."""
        evicted, self._evicted = self._evicted, {}
        self._copy(evicted, evicted=True)

    def save(self) -> None:
        """After a step. The copies that were asked for before it have arrived by then."""
        copies, self._copies = self._copies, []
        for keys, handle, evicted in copies:
            for key, data in zip(keys, handle(), strict=True):
                if evicted and self._offloads:
                    self._keep(key, data)
                if self._disk and (not evicted or key in self._unsaved):
                    self._unsaved.pop(key, None)
                    self._disk.write(key.name, data)
        if self._unsaved and (spare := self._spare()) >= max(self._sizes):
            places = {}
            for key in self._within(self._unsaved, min(spare, _SAVE_BYTES)):
                del self._unsaved[key]
                if (place := self._place(key)) is not None:
                    places[key] = place
            self._copy(places, evicted=False)

    def forget(self) -> None:
        self._host.clear()
        self._held = 0
        self.attach(self._blocks, self._slots)
        if self._disk:
            self._disk.forget()

    def close(self) -> None:
        if not self._disk:
            return
        try:
            self.flush()
            while self._copies or self._unsaved:
                if not self.busy:
                    self._disk.drain()
                if not self.busy:
                    break
                self.save()
        finally:
            self._disk.close()

    def _spare(self) -> int:
        return self._disk.room if self._disk else 0

    def _evict(self, key: Key, place: int) -> None:
        wanted = self._offloads and key not in self._host
        if wanted or (key in self._unsaved and self._spare() > len(self._evicted) * self._sizes[0]):
            self._evicted[key] = place
        else:
            self._unsaved.pop(key, None)

    def _copy(self, places: dict[Key, int], evicted: bool) -> None:
        if keys := sorted(places, key=lambda key: key.snapshot):
            blocks, slots = ([places[k] for k in keys if k.snapshot == of] for of in (False, True))
            self._copies.append(_Copy(keys, self._backend.read_cache(blocks, slots), evicted))

    def _keep(self, key: Key, data: bytes) -> None:
        self._held += len(data) - len(self._host.get(key, b""))
        self._host[key] = data
        while self._held > self._room:
            self._held -= len(self._host.popitem(last=False)[1])

    def _install(self, found: dict[Key, bytes]) -> None:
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
                self._slots.publish(slot, key.block_hash, saves=0, branch=False)
        self.flush()
        self._backend.write_cache(blocks, slots)
        self._blocks.release(list(blocks), keep=True)
        if self._slots:
            for slot in slots:
                self._slots.release(slot)

    def _place(self, key: Key) -> int | None:
        if key.snapshot:
            return self._slots.lookup(key.block_hash) if self._slots else None
        block = self._blocks.lookup(key.block_hash)
        return None if block == NULL_BLOCK else block

    def _within(self, keys: Iterable[Key], size: int) -> list[Key]:
        """The first of them, and at least one."""
        first = list(itertools.islice(keys, size // self._sizes[0] + 1))
        ends = itertools.accumulate(self._sizes[key.snapshot] for key in first)
        return first[: max(sum(end <= size for end in ends), 1)]
