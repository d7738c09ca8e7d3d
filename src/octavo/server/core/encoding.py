"""Writes JSON a piece at a time, so that a large answer is never whole in memory."""

import itertools
import json
import secrets
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

_HOLE = secrets.token_hex(16)  # which no text of a client's or a model's can equal
SLICE = 2**16
_IDS_AT_ONCE = 4096


@dataclass
class Later:
    """A list whose items are made while it is written, so many at a time."""

    items: Iterable[Any]
    batch: int = 1


@dataclass
class Written:
    """A value that is JSON already."""

    text: str


def floats(vector: Any) -> Written:
    """Of a NumPy array, ten times as fast as `json` writes them."""
    return Written(msgspec.json.encode(vector.tolist()).decode())


def pieces(value: Any) -> Iterator[str]:
    """They are ASCII, so no text can break a line. An array of ids counts as a `Later`."""
    lists: list[Later | Written] = []

    def defer(items: Later | Written | array) -> str:
        lists.append(Later(items, _IDS_AT_ONCE) if isinstance(items, array) else items)
        return _HOLE

    first, *rest = json.dumps(value, separators=(",", ":"), default=defer).split(f'"{_HOLE}"')
    yield first
    for later, after in zip(lists, rest, strict=True):
        if isinstance(later, Written):
            yield later.text + after
            continue
        items, opening = iter(later.items), "["
        while batch := list(itertools.islice(items, later.batch)):
            yield opening
            yield from pieces(batch[0]) if later.batch == 1 else ["".join(pieces(batch))[1:-1]]
            opening = ","
        yield ("[]" if opening == "[" else "]") + after


def next_slice(text: Iterator[str]) -> tuple[bytes, bool]:
    """Enough pieces for one write, and whether more may follow."""
    taken, size = [], 0
    for piece in text:
        taken.append(piece)
        if (size := size + len(piece)) >= SLICE:
            break
    return "".join(taken).encode(), size >= SLICE
