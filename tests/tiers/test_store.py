"""The files: their bound, their privacy, and all that can befall them."""

import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
import zlib
from contextlib import closing, suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo import OctavoError
from octavo.kv_cache import disk as disks
from octavo.kv_cache import store as stores
from octavo.kv_cache.disk import Disk, open_store
from octavo.kv_cache.store import FILE, Entry, StoreError

MIB = 2**20
OURS, THEIRS = b"ours", b"theirs"
FIXTURE = Path(__file__).with_name("folder-v1.tar.xz")
# Writes for ever, and prints each name once it is stored.
WRITER = """
import itertools, random, sys
from octavo.kv_cache.disk import Disk, open_store
disk = Disk(open_store(sys.argv[1], 2**23), b"ours", 10**6)
for number in itertools.count(int(sys.argv[2])):
    disk.write(name := b"%d" % number, random.Random(name).randbytes(50_000), number % 10**6)
    if number % 8 == 7:
        disk.drain()
        print(number, flush=True)
"""


def content(name, size=50_000):
    return random.Random(name).randbytes(size)


def names(stop, start=0):
    return [b"%d" % number for number in range(start, stop)]


def opened(folder, size=8 * MIB, identity=OURS):
    return closing(Disk(open_store(str(folder), size), identity, 10**6))


def fill(disk, wanted, size=50_000):
    for name in wanted:
        disk.write(name, content(name, size), int(name))
    disk.drain()


def hits(disk, wanted, size=50_000):
    """Those that it gives, all of which must be right."""
    found = dict(zip(wanted, disk.read(wanted).result(30), strict=True))
    assert all(data in (None, content(name, size)) for name, data in found.items())
    assert not any(disk.has(name) for name, data in found.items() if data is None)
    return [name for name, data in found.items() if data]


def folder_bytes(folder):
    total = 0
    for path in (folder / FILE).parent.iterdir():
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def writer(folder, first):
    command = [sys.executable, "-c", WRITER, str(folder), str(first)]
    return subprocess.Popen(command, stdout=subprocess.PIPE)


def test_closing_writes_all_and_only_the_same_identity_finds_it(tmp_path):
    with opened(tmp_path) as disk:
        for name in names(20):
            disk.write(name, content(name), 0)
        assert all(map(disk.has, names(20)))
        assert hits(disk, names(21)) == names(20)
    with opened(tmp_path) as disk, opened(tmp_path, identity=THEIRS) as other:
        assert all(map(disk.has, names(20)))
        assert (hits(disk, names(21)), hits(other, names(21))) == (names(20), [])


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["write", "write", "write", "touch", "resize"]),
            st.sampled_from([OURS, THEIRS]),
            st.lists(st.integers(0, 40), min_size=1, max_size=12, unique=True),
            st.sampled_from([1, 700, 17_000, 33_000, 100_000, 250_000]),
        ),
        min_size=8,
        max_size=25,
    )
)
def test_it_is_a_bounded_dictionary_that_evicts_the_longest_unused(tmp_path_factory, script):
    folder, size, clock = tmp_path_factory.mktemp("store"), 2 * MIB, 0
    store, model = open_store(str(folder), size), {}  # the longest unused first
    for verb, identity, numbers, length in script:
        uses = {b"%d" % each: (clock := clock + 1) for each in numbers}
        if verb == "write":
            new = {name: Entry(content(used, length), used) for name, used in uses.items()}
            store.write(identity, new)
            for name, entry in new.items():
                model.pop((identity, name), None)
                model[identity, name] = entry.data
        elif verb == "touch":
            assert store.touch(identity, uses) == [n for n in uses if (identity, n) not in model]
            for key in ((identity, name) for name in uses if (identity, name) in model):
                model[key] = model.pop(key)
        else:
            store = open_store(str(folder), size := (1 + len(numbers) % 3) * MIB)
        found = {}
        for each in (OURS, THEIRS):
            listed = store.changes(each, 0).names
            datas = store.read(each, listed)
            found |= {(each, name): data for name, data in zip(listed, datas, strict=True)}
        gone = len(model) - len(found)
        model = dict(list(model.items())[gone:])
        assert found == model
        assert folder_bytes(folder) <= size
        assert found or verb != "write"


def test_a_full_folder_is_mostly_blocks_and_shrinks_to_a_lower_bound(tmp_path):
    with opened(tmp_path, 16 * MIB) as disk:
        fill(disk, names(100), 200_000)
        kept = hits(disk, names(100), 200_000)
    assert kept == names(100, 100 - len(kept))
    assert 0.7 * 16 * MIB < 200_000 * len(kept) < folder_bytes(tmp_path) <= 16 * MIB
    with opened(tmp_path, 2 * MIB) as disk:
        assert folder_bytes(tmp_path) <= 2 * MIB
        assert hits(disk, names(100, 95), 200_000) == names(100, 95)


def test_two_share_a_folder_and_see_each_other_s_blocks(tmp_path):
    with opened(tmp_path) as one, opened(tmp_path) as two:
        fill(one, names(10))
        fill(two, names(15, 5))
        one.drain()
        assert all(map(one.has, names(15)))
        assert hits(two, names(15)) == names(15)


def test_forgetting_lasts_until_a_restart(tmp_path):
    with opened(tmp_path) as disk:
        fill(disk, names(5))
        disk.forget()
        fill(disk, names(7, 4))
        assert list(filter(disk.has, names(7))) == names(7, 4)
    with opened(tmp_path) as disk:
        assert hits(disk, names(7)) == names(7)


@pytest.mark.parametrize("turns", [1, pytest.param(6, marks=pytest.mark.exhaustive)])
def test_processes_that_write_at_once_keep_the_bound_and_may_be_killed(tmp_path, caplog, turns):
    for turn in range(turns):
        firsts = [1000 * turn, 10**6 + 1000 * turn]
        processes, largest = [writer(tmp_path, first) for first in firsts], 0
        try:
            for _ in range(12):
                for each in processes:
                    assert each.stdout.readline()
                    largest = max(largest, folder_bytes(tmp_path))
        finally:
            for each in processes:
                each.send_signal(signal.SIGKILL)
                each.communicate()
        assert 4 * MIB < largest <= 8 * MIB
        with opened(tmp_path) as disk:
            listed = open_store(str(tmp_path), 8 * MIB).changes(OURS, 0).names
            assert len(listed) > 50
            assert hits(disk, listed) == listed
    assert "damaged" not in caplog.text


def test_a_kill_within_a_transaction_loses_only_that(tmp_path):
    with opened(tmp_path) as disk:
        fill(disk, names(40))
    script = f"""
import os, sqlite3
db = sqlite3.connect({str(tmp_path / FILE)!r})
db.execute("PRAGMA cache_size = 1")
db.execute("UPDATE contents SET data = zeroblob(50000)")
os.kill(os.getpid(), 9)
"""
    subprocess.run([sys.executable, "-c", script])
    assert (tmp_path / f"{FILE}-journal").stat().st_mode & 0o077 == 0
    with opened(tmp_path) as disk:
        assert hits(disk, names(40)) == names(40)


def test_a_full_disk_loses_only_new_blocks_and_warns_once(tmp_path):
    """A limit on the size of files fails a write halfway, as a full disk does."""
    with opened(tmp_path) as disk:
        fill(disk, names(10))
    script = f"""
import resource
from tiers.test_store import fill, hits, names, opened
resource.setrlimit(resource.RLIMIT_FSIZE, ({folder_bytes(tmp_path) + 10**5}, -1))
with opened({str(tmp_path)!r}) as disk:
    for start in (10, 20):
        fill(disk, names(start + 10, start))
    assert hits(disk, names(30)) == names(10)
    resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
    fill(disk, names(30, 10))
    assert hits(disk, names(30)) == names(30)
"""
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[1], capture_output=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count(b"Blocks that it lacks are computed") == 1


def test_on_a_disk_that_is_nearly_full_new_blocks_take_the_place_of_old(tmp_path, monkeypatch):
    def usage(_):
        return shutil._ntuple_diskusage(0, 0, 3 * MIB - folder_bytes(tmp_path))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    with opened(tmp_path) as disk:
        for start in range(0, 100, 5):
            fill(disk, names(start + 5, start))
        assert hits(disk, names(100))[-20:] == names(100, 80)
    assert folder_bytes(tmp_path) <= 3 * MIB


def _flip(path, places):
    data = bytearray(path.read_bytes())
    for at in places:
        data[at] ^= 0x55
    path.write_bytes(data)


DAMAGE = {
    "cut in half": lambda path: os.truncate(path, path.stat().st_size // 2),
    "cut to a header": lambda path: os.truncate(path, 100),
    "emptied": lambda path: os.truncate(path, 0),
    "noise": lambda path: path.write_bytes(content(0, path.stat().st_size)),
    "a byte of each page": lambda path: _flip(path, range(9000, path.stat().st_size, 2**15)),
    "each page's start": lambda path: _flip(path, range(2**15, path.stat().st_size, 2**15)),
    "a journal of noise": lambda path: Path(f"{path}-journal").write_bytes(content(1)),
    "deleted": lambda path: path.unlink(),
    "folder deleted": lambda path: shutil.rmtree(path.parents[1]),
}


@pytest.mark.parametrize("running", [False, True], ids=["stopped", "running"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_a_miss_and_heals(tmp_path, damage, running):
    folder = tmp_path / "kv"
    with opened(folder) as disk:
        fill(disk, names(12))
        if running:
            with disks._unforked:
                DAMAGE[damage](folder / FILE)
            _heals(disk)
    if not running:
        DAMAGE[damage](folder / FILE)
        with opened(folder) as disk:
            _heals(disk)


def _heals(disk, count=12, size=50_000):
    for _ in range(3):  # the damage may show only as it writes
        if (found := hits(disk, names(count), size)) != names(count):
            fill(disk, [name for name in names(count) if name not in found], size)
    assert hits(disk, names(count), size) == names(count)


@pytest.mark.parametrize("rounds", [30, pytest.param(600, marks=pytest.mark.exhaustive)])
def test_any_byte_of_the_structure_may_be_damaged(tmp_path, rounds):
    with opened(tmp_path) as disk:
        fill(disk, names(6), 40)
    whole, rng = (tmp_path / FILE).read_bytes(), random.Random(0)
    places = [*range(100), *(at for at, byte in enumerate(whole) if byte)]
    for at in rng.sample(places, min(rounds, len(places))):
        (tmp_path / FILE).write_bytes(whole[:at] + rng.randbytes(1) + whole[at + 1 :])
        with opened(tmp_path) as disk:
            _heals(disk, 6, 40)


def test_data_under_another_name_is_a_miss(tmp_path):
    with opened(tmp_path) as disk:
        fill(disk, names(2))
        with closing(sqlite3.connect(tmp_path / FILE)) as db, db:
            db.execute("UPDATE entries SET name = ? WHERE name = ?", (b"7", b"1"))
        assert hits(disk, names(8)) == names(1)


def test_a_process_that_holds_the_lock_holds_up_no_caller(tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "_LOCK_SECONDS", 0.01)
    with opened(tmp_path) as disk:
        fill(disk, names(2))
        with closing(sqlite3.connect(tmp_path / FILE)) as db:
            db.execute("BEGIN EXCLUSIVE")
            fill(disk, names(4, 2))
            assert hits(disk, names(1)) == []
            with pytest.raises(StoreError, match="locked"):
                open_store(str(tmp_path), MIB).read(OURS, names(1))
        assert hits(disk, names(4)) == names(2)


def test_a_fork_has_a_thread_of_its_own(tmp_path):
    with opened(tmp_path) as disk:
        disk.write(b"0", content(b"0"), 0)
        if not (child := os.fork()):
            try:
                fill(disk, names(3, 1))
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        disk.drain()
        assert hits(disk, names(3)) == names(3)


def test_its_files_are_private_and_others_are_left_alone(tmp_path):
    folder = tmp_path / "a ?#%20 é"
    others = [folder / "notes.txt", folder / "octavo-kv/v2.sqlite3", folder / "v1.sqlite3"]
    others[1].parent.mkdir(parents=True)
    for path in others:
        path.write_bytes(content(0, 2 * MIB))
    folder.chmod(0o777)
    mask = os.umask(0)
    try:
        with opened(folder, MIB) as disk:
            fill(disk, names(40))
            (folder / FILE).write_bytes(b"damaged" * 100)
            _heals(disk, 5)
    finally:
        os.umask(mask)
    modes = [path.stat().st_mode & 0o777 for path in (folder, others[1].parent, folder / FILE)]
    assert modes == [0o777, 0o700, 0o600]
    assert all(path.read_bytes() == content(0, 2 * MIB) for path in others)


def test_a_folder_that_cannot_work_is_refused(tmp_path, monkeypatch):
    (file := tmp_path / "file").write_text("mine")
    (linked := tmp_path / "linked" / FILE).parent.mkdir(parents=True)
    linked.symlink_to(file)
    causes = {
        file: "it is a file",
        file / "below": "Not a directory",
        tmp_path / "linked": "is not what Octavo has put there",
        tmp_path / ("x" * 300): "too long",
        tmp_path.joinpath(*["x" * 200] * 3): "too long",
        f"{tmp_path}/\0": "null",
        "~nobody-at-all/kv": "home directory",
    }
    for folder, cause in causes.items():
        with pytest.raises(OctavoError, match=f"--kv-cache-dir .*{cause}.* Pass a folder"):
            open_store(str(folder), MIB)
    assert file.read_text() == "mine"
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(OctavoError, match="belongs to another user"):
        open_store(str(tmp_path), MIB)


def test_version_1_opens(tmp_path, caplog):
    """The fixture has the names 0 to 3, which were used in that order. Never make it anew."""
    shutil.unpack_archive(FIXTURE, tmp_path, filter="data")
    with opened(tmp_path, MIB) as disk:
        assert all(map(disk.has, names(4)))
        assert hits(disk, names(5), 100) == names(4)
        fill(disk, names(40, 10))
        assert hits(disk, names(4), 100) == []
    assert "damaged" not in caplog.text


def test_the_format_is_as_documented(tmp_path):
    began = time.time_ns()
    with opened(tmp_path) as disk:
        disk.write(b"name", b"data", 7)
    with closing(sqlite3.connect(tmp_path / "octavo-kv/v1.sqlite3")) as db:
        assert db.execute("PRAGMA user_version").fetchall() == [(1,)]
        [(id, *rest)] = db.execute("SELECT * FROM entries JOIN contents USING (id)")
    assert id > began
    assert rest == [OURS, b"name", 7, zlib.crc32(b"oursnamedata"), b"data"]
