"""A safetensors file's table of contents, read without NumPy so that planning can."""

import json
from pathlib import Path
from typing import Any, NamedTuple

_LARGEST = 10**8  # that safetensors reads


class Entry(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: str
    start: int
    stop: int


def read_header(path: Path) -> dict[str, Entry]:
    """Checks nothing: a damaged file may raise anything."""
    header, size = _parse(path)
    return {
        key: Entry(
            path, tuple(each["shape"]), each["dtype"], *(8 + size + n for n in each["data_offsets"])
        )
        for key, each in header.items()
    }


def read_names(path: Path) -> list[str]:
    return list(_parse(path)[0])


def _parse(path: Path) -> tuple[dict[str, Any], int]:
    with path.open("rb") as file:
        size = min(int.from_bytes(file.read(8), "little"), _LARGEST)
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    return header, size
