"""The blocks on disk: one SQLite database of bounded size, which processes may share.

SQLite has a rollback journal here. A write-ahead log would write each block twice, and its mapped
index kills the process if the file is cut short. Nothing is synced: all that a power cut can do is
damage, and each entry has a checksum.
"""

import os
import shutil
import sqlite3
import stat
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

FILE = "octavo-kv/v1.sqlite3"  # within the user's folder. Another format takes another name.

_PAGE = 2**15
_JOURNAL_BYTES = 2**24  # of the size, or an eighth if that is less
_MOST_ROWS = 128  # in a transaction, which bounds its journal and others' wait
_LOCK_SECONDS = 4
_LONGEST_PATH = 500
_SETTINGS = "PRAGMA synchronous = OFF; PRAGMA secure_delete = OFF; PRAGMA cache_size = 24"
# An id is the time of writing, so that ids also rise from one database to its replacement.
_SCHEMA = f"""
PRAGMA page_size = {_PAGE};
PRAGMA auto_vacuum = INCREMENTAL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS entries (
    id INTEGER PRIMARY KEY, identity BLOB, name BLOB, used INTEGER, UNIQUE (identity, name));
CREATE INDEX IF NOT EXISTS by_use ON entries (used);
CREATE TABLE IF NOT EXISTS contents (id INTEGER PRIMARY KEY, checksum INTEGER, data BLOB);
CREATE TRIGGER IF NOT EXISTS eviction AFTER DELETE ON entries
    BEGIN DELETE FROM contents WHERE id = old.id; END;
PRAGMA user_version = 1;
COMMIT;
"""
_NO_DAMAGE = {
    *(sqlite3.SQLITE_BUSY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_FULL),
    *(sqlite3.SQLITE_IOERR, sqlite3.SQLITE_PERM),
}


class StoreError(Exception):
    """The work was not done. A damaged database is gone by then."""


class Entry(NamedTuple):
    data: bytes
    used: int  # the lowest is evicted first


class Changes(NamedTuple):
    names: list[bytes]  # the longest unused first
    latest: int  # the id to ask from next time
    whole: bool  # nothing from before is left


class Store:
    """Each call opens the database anew, so its files may be deleted or replaced at any time."""

    def __init__(self, folder: str, size: int) -> None:
        self.path = Path(folder).expanduser().absolute() / FILE
        self.quiet_until = 0.0  # before which no failure is logged
        self._size = size

    @property
    def largest(self) -> int:
        """The bytes of the largest entry that it takes."""
        return min(self._size // 4, 2**29)

    def prepare(self) -> None:
        """Makes the files, for this user alone. It raises `OSError`."""
        if len(os.fsencode(os.path.realpath(self.path))) > _LONGEST_PATH:
            raise OSError(0, "its path is too long for SQLite")
        self.path.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            self.path.parent.mkdir(0o700)
        _make_private(self.path.parent, stat.S_IFDIR | 0o700)
        with suppress(FileExistsError):  # to close one that exists would drop SQLite's locks
            self.path.touch(0o600, exist_ok=False)
        _make_private(self.path, stat.S_IFREG | 0o600)
        if not os.access(self.path.parent, os.W_OK):
            raise PermissionError(0, "it is read-only")

    def changes(self, identity: bytes, since: int) -> Changes:
        """What any process has written after an id."""
        if not os.path.exists(self.path):
            return Changes([], 0, True)
        with self._open() as db:
            db.execute("BEGIN")
            ends = "SELECT (SELECT min(id) FROM entries), (SELECT max(id) FROM entries)"
            first, last = db.execute(ends).fetchone()
            # The plus keeps SQLite from walking all of the identity's entries.
            query = "SELECT name FROM entries WHERE id > ? AND +identity = ? ORDER BY +used"
            names = [name for (name,) in db.execute(query, (since, identity))]
            return Changes(names, last or 0, first is None or first > since)

    def read(self, identity: bytes, names: list[bytes]) -> list[bytes | None]:
        query = (
            "SELECT checksum, data FROM entries JOIN contents USING (id) "
            "WHERE identity = ? AND name = ?"
        )
        found: list[bytes | None] = []
        with self._open() as db:
            db.execute("BEGIN")
            for name in names:
                checksum, data = db.execute(query, (identity, name)).fetchone() or (None, b"")
                found.append(data if checksum == _checksum(identity, name, data) else None)
        return found

    def write(self, identity: bytes, entries: Mapping[bytes, Entry]) -> None:
        """In the place of any with those names, and of the longest unused."""
        insert = "INSERT INTO contents VALUES (?, ?, zeroblob(?))"
        for batch in self._batches(entries):
            sums = [_checksum(identity, name, data) for name, (data, _) in batch]
            with self._open() as db:
                self._make_room(db, sum(_footprint(data) for _, (data, _) in batch))
                db.execute("BEGIN IMMEDIATE")
                (last,) = db.execute("SELECT max(id) FROM entries").fetchone()
                id = max(last or 0, time.time_ns())
                for (name, (data, used)), checksum in zip(batch, sums, strict=True):
                    id, key = id + 1, (identity, name)
                    db.execute("DELETE FROM entries WHERE identity = ? AND name = ?", key)
                    db.execute("INSERT INTO entries VALUES (?, ?, ?, ?)", (id, *key, used))
                    db.execute(insert, (id, checksum, len(data)))
                    with db.blobopen("contents", "data", id) as blob:
                        blob.write(data)  # as a parameter it would be copied twice more
                db.execute("COMMIT")

    def touch(self, identity: bytes, uses: Mapping[bytes, int]) -> list[bytes]:
        """Sets when entries were used. Returns the names that it does not have."""
        update = "UPDATE entries SET used = ? WHERE identity = ? AND name = ?"
        names, absent = list(uses), []
        with self._open() as db:
            for start in range(0, len(names), _MOST_ROWS):
                db.execute("BEGIN IMMEDIATE")
                for name in names[start : start + _MOST_ROWS]:
                    if not db.execute(update, (uses[name], identity, name)).rowcount:
                        absent.append(name)
                db.execute("COMMIT")
        return absent

    def shrink(self) -> None:
        """To its size, which may have been larger before."""
        with self._open() as db:
            self._make_room(db, 0)

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            self.prepare()
            inode = self.path.stat().st_ino
        except OSError as error:
            raise StoreError(error.strerror) from error
        try:
            uri = f"{self.path.as_uri()}?mode=rw"
            with closing(sqlite3.connect(uri, _LOCK_SECONDS, isolation_level=None, uri=True)) as db:
                db.executescript(_SETTINGS)
                if not _pragma(db, "user_version"):
                    db.executescript(_SCHEMA)
                yield db
        except Exception as error:  # damage can also give values of any type and size
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in _NO_DAMAGE or isinstance(error, OSError | MemoryError):
                raise StoreError(str(error)) from error
            with suppress(OSError):
                if self.path.stat().st_ino == inode:  # else another process has been quicker
                    self.path.unlink()
            raise StoreError("it was damaged, and is emptied") from error

    def _make_room(self, db: sqlite3.Connection, needed: int) -> None:
        """Not in the transaction that writes, whose journal would then hold the evicted data."""
        size = min(self._size, self.path.stat().st_size + shutil.disk_usage(self.path).free)
        most = max((size - min(size // 8, _JOURNAL_BYTES)) // _PAGE, 1)
        evict = "DELETE FROM entries WHERE id IN (SELECT id FROM entries ORDER BY used LIMIT ?)"
        spare = -(-needed // _PAGE) + 4 * bool(needed)  # for the trees' splits
        count = 1
        while _pragma(db, "page_count") - _pragma(db, "freelist_count") + spare > most:
            if not db.execute(evict, (-(-count // 8),)).rowcount:
                break
            count = min(count + -(-count // 8), 8 * _MOST_ROWS)  # few more than it takes
        while (excess := min(_pragma(db, "page_count") - most, _pragma(db, "freelist_count"))) > 0:
            db.executescript(f"PRAGMA incremental_vacuum({min(excess, _MOST_ROWS)})")
        db.execute(f"PRAGMA max_page_count = {most}")

    def _batches(self, entries: Mapping[bytes, Entry]) -> Iterator[list[tuple[bytes, Entry]]]:
        batch: list[tuple[bytes, Entry]] = []
        size = 0
        for name, entry in entries.items():
            if len(entry.data) <= self.largest:
                batch.append((name, entry))
                size += len(entry.data)
            if len(batch) == _MOST_ROWS or size >= min(self._size // 32, 2**24):
                yield batch
                batch, size = [], 0
        if batch:
            yield batch


def _make_private(path: Path, mode: int) -> None:
    found = path.lstat()
    if found.st_uid != os.geteuid():
        raise PermissionError(0, f"{path} belongs to another user")
    if stat.S_IFMT(found.st_mode) != stat.S_IFMT(mode):
        raise FileExistsError(0, f"{path} is not what Octavo has put there")
    if found.st_mode & 0o777 != mode & 0o777:
        path.chmod(mode & 0o777)
        if path.stat().st_mode & 0o077:
            raise PermissionError(0, "its file system cannot keep files private")


def _pragma(db: sqlite3.Connection, name: str) -> int:
    return db.execute(f"PRAGMA {name}").fetchone()[0]


def _checksum(identity: bytes, name: bytes, data: bytes) -> int:
    return zlib.crc32(data, zlib.crc32(identity + name))


def _footprint(data: bytes) -> int:
    """At most, with the part of a page that it leaves empty, and its rows in the indexes."""
    return len(data) + min(len(data), _PAGE) + 512
