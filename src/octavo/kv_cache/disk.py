"""The store as an engine sees it: an index in memory, and a thread that reads and writes."""

import errno
import os
import queue
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from octavo.console import log
from octavo.kv_cache.store import Entry, Store, StoreError
from octavo.kv_cache.tiers import QUEUE_BYTES, SAVE_BYTES
from octavo.spec.errors import OctavoError, first_line, shown

_TICK_SECONDS = 0.5  # for which writes gather, and after which other processes' are seen
_DRAIN_SECONDS = 10
_WARNING_SECONDS = 600

# A child must inherit neither SQLite's mutexes nor its record of the files that it has locked.
_unforked = threading.RLock()
os.register_at_fork(
    before=_unforked.acquire, after_in_parent=_unforked.release, after_in_child=_unforked.release
)


def open_store(folder: str, size: int) -> Store:
    """Refuses a folder that cannot work. One that is full or damaged may yet."""
    try:
        store = Store(folder, size)
        with _unforked:
            store.prepare()
    except (OSError, RuntimeError, ValueError) as error:
        if getattr(error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
            cause = getattr(error, "strerror", None) or first_line(error)
            cause = "it is a file" if getattr(error, "errno", None) == errno.EEXIST else cause
            raise OctavoError(
                f"--kv-cache-dir {shown(folder)} cannot be used: {cause}. Pass a folder of your "
                "own, which you may write to."
            ) from None
    with surviving(store):
        store.shrink()
    return store


@contextmanager
def surviving(store: Store) -> Iterator[None]:
    """All use of a store is within this."""
    try:
        with _unforked:
            yield
    except StoreError as error:
        if time.monotonic() >= store.quiet_until:
            store.quiet_until = time.monotonic() + _WARNING_SECONDS
            log.warning("%s: %s. Blocks that it lacks are computed.", store.path, error)


@dataclass
class _View:
    """Each field has one thread that adds to it, so that no step ever waits for a lock."""

    since: int | None  # the store's last id that is known. None stands for its present end.
    known: OrderedDict[bytes, None] = field(default_factory=OrderedDict)  # the oldest first
    writes: dict[bytes, Entry] = field(default_factory=dict)
    uses: dict[bytes, int] = field(default_factory=dict)
    taken: int = 0  # bytes, for writing
    written: int = 0


class Disk:
    """Only `drain` and `close` wait for the disk, and nothing raises. What goes wrong is a miss."""

    def __init__(self, store: Store, identity: bytes, most_known: int) -> None:
        self._store, self._identity, self._most_known = store, identity, most_known
        self._view = _View(since=0)
        self._closed = False
        self._refresh(self._view)
        self._start()

    @property
    def entries(self) -> int:
        return len(self._view.known)

    @property
    def room(self) -> int:
        """The bytes that it would like to be given at most."""
        return 0 if self._closed else QUEUE_BYTES - self._view.taken + self._view.written

    def has(self, name: bytes) -> bool:
        """Also true of what is being written. Once a read has failed, it is false."""
        return not self._closed and (name in self._view.writes or name in self._view.known)

    def read(self, names: list[bytes]) -> Future[list[bytes | None]]:
        future: Future[list[bytes | None]] = Future()
        self._wake()  # first too, as it drops what a fork's parent has asked for
        self._reads.append((names, future))
        self._wake()
        return future

    def write(self, name: bytes, data: bytes, used: int) -> None:
        """What has the lowest `used` is evicted first."""
        if name not in (view := self._view).writes:
            view.taken += len(data)
            view.writes[name] = Entry(data, used)
        if view.taken - view.written >= SAVE_BYTES or self._process != os.getpid():
            self._wake()

    def touch(self, name: bytes, used: int) -> None:
        self._view.uses[name] = used

    def drain(self) -> None:
        """Waits until all is written, unless the disk hangs."""
        self._wake()
        if not self._closed and threading.current_thread() is not self._thread:  # as in a finalizer
            self._drains.append(future := Future[None]())
            self._wake()
            wait([future], _DRAIN_SECONDS)

    def forget(self) -> None:
        """Finds none of what it has now. The files stay."""
        self._view = _View(since=None)

    def close(self) -> None:
        """Writes what it has taken."""
        if not self._closed:
            self.drain()
            self._closed = True
            self._wake()

    def _start(self) -> None:
        self._process = os.getpid()
        self._reads: deque[tuple[list[bytes], Future[list[bytes | None]]]] = deque()
        self._drains: deque[Future[None]] = deque()
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()  # signal handlers may ring it
        self._thread = threading.Thread(target=self._run, name="octavo-disk", daemon=True)
        self._thread.start()

    def _wake(self) -> None:
        if self._process != os.getpid():
            self._start()
        if self._bell.empty():
            self._bell.put(None)

    def _run(self) -> None:
        while not self._closed or self._view.writes:
            drains = len(self._drains)
            self._serve_reads()
            wrote = self._write(view := self._view)
            if view.writes and (drains or view.taken - view.written >= SAVE_BYTES):
                continue
            self._touch(view)
            if not wrote:
                self._refresh(view)
            for _ in range(drains):
                self._drains.popleft().set_result(None)
            if not (self._reads or self._drains):
                with suppress(queue.Empty):
                    self._bell.get(timeout=_TICK_SECONDS)

    def _serve_reads(self) -> None:
        while self._reads:
            (names, future), view = self._reads.popleft(), self._view
            found: dict[bytes, bytes | None]
            found = {name: view.writes[name].data for name in names if name in view.writes}
            rest = [name for name in names if name not in found]
            with surviving(self._store):
                found.update(zip(rest, self._store.read(self._identity, rest), strict=True))
            for name in rest:
                if found.get(name) is None:
                    view.known.pop(name, None)
            future.set_result(list(map(found.get, names)))

    def _write(self, view: _View) -> bool:
        """Only so much that a read does not wait long."""
        batch, size = {}, 0
        for name, entry in view.writes.copy().items():
            if size < SAVE_BYTES:
                batch[name], size = entry, size + len(entry.data)
        if batch:
            if view.since is None:
                self._refresh(view)
            with surviving(self._store):
                self._store.write(self._identity, batch)
            self._refresh(view)
        for name in batch:
            del view.writes[name]
        view.written += size
        return bool(batch)

    def _touch(self, view: _View) -> None:
        if uses := dict(view.uses.popitem() for _ in range(len(view.uses))):
            for name in uses.keys() & view.known.keys():
                view.known.move_to_end(name)
            with surviving(self._store):
                for name in self._store.touch(self._identity, uses):
                    view.known.pop(name, None)

    def _refresh(self, view: _View) -> None:
        """Evictions show only when an entry is wanted, or is the oldest of too many."""
        with surviving(self._store):
            since = 2**63 - 1 if view.since is None else view.since
            names, latest, whole = self._store.changes(self._identity, since)
            view.since = latest
            if whole:
                view.known.clear()
            for name in names:
                view.known[name] = None
                view.known.move_to_end(name)
                if len(view.known) > self._most_known:
                    view.known.popitem(last=False)
