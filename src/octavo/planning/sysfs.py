"""Reads the kernel's small files. One that is missing or forbidden reads as empty."""

from pathlib import Path


def text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def number(path: Path) -> int | None:
    word = text(path)
    return int(word) if word.isdecimal() else None


def table(path: Path) -> dict[str, int]:
    """The lines of the form `name 123` or `name: 123 kB`."""
    rows = (line.split() for line in text(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if row[1:] and row[1].isdecimal()}
