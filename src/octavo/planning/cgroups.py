"""The limits that Linux's control groups, v1 or v2, put on this process."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from octavo.planning import sysfs


class Memory(NamedTuple):
    limit: int
    free: int


# The files with the limit and the use, and what precedes the subtree's totals in memory.stat.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),  # past it, the kernel stalls the process
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def memory(root: Path) -> Memory | None:
    """The tightest limit of the process's group and those above it, and the least room left."""
    found = []
    for group in _groups(root, "memory"):
        for limit_file, use_file, prefix in _MEMORY_FILES:
            if (limit := sysfs.number(group / limit_file)) is not None:
                stat = sysfs.table(group / "memory.stat")
                # The kernel drops cached files before it kills.
                cached = sum(stat.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                used = max((sysfs.number(group / use_file) or 0) - cached, 0)
                found.append(Memory(limit, max(limit - used, 0)))
    return Memory(*map(min, zip(*found, strict=True))) if found else None


def cores(root: Path) -> float | None:
    """The tightest quota of processor time."""
    quotas = []
    for group in _groups(root, "cpu"):
        words = sysfs.text(group / "cpu.max").split() or [
            sysfs.text(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
            quotas.append(int(words[0]) / int(words[1]))  # `max` and -1 mean none
    return min(quotas, default=None)


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """Folders that may exist. A container often sees its own group at the top of the mount."""
    mount = root / "sys/fs/cgroup"
    yield from (mount, mount / controller)
    for line in sysfs.text(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for top in {controllers, controller} if controllers else {""}:
                yield from (mount / top / each for each in (group, *group.parents))
