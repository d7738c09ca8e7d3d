"""An adapter's tensors. They are read, not mapped, since a trainer may rewrite the file."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from octavo.checkpoint.files import FLOATS, TYPES
from octavo.checkpoint.header import Entry, read_header
from octavo.spec.errors import OctavoError, shown

_FLOATS = (*FLOATS, "F8_E4M3", "F8_E5M2")
_LONGEST_NAME = 512


def read_entries(path: Path) -> dict[str, Entry]:
    with _reading(path):
        entries, size = read_header(path), path.stat().st_size
        for key, each in entries.items():
            if len(key) > _LONGEST_NAME or not key.isprintable():
                raise ValueError(key)
            if each.dtype not in _FLOATS:
                raise OctavoError(
                    f"{key} is of the type {shown(each.dtype)}. Save the adapter in floating point."
                )
            wanted = math.prod(map(int.__abs__, each.shape)) * np.dtype(TYPES[each.dtype]).itemsize
            if not 0 < each.start <= each.start + wanted == each.stop <= size:
                raise ValueError(key)
    return entries


def read_rows(entry: Entry, start: int = 0, stop: int | None = None) -> np.ndarray:
    """As float32."""
    rows, *rest = entry.shape
    count, dtype = min(stop or rows, rows) - start, np.dtype(TYPES[entry.dtype])
    size = math.prod(rest) * dtype.itemsize
    with _reading(entry.file), entry.file.open("rb") as file, np.errstate(over="ignore"):
        file.seek(entry.start + start * size)
        return np.frombuffer(file.read(count * size), dtype).reshape(count, *rest).astype("f")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OctavoError:
        raise
    except OSError as error:
        raise OctavoError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise OctavoError(f"{path} is truncated or damaged. Save or download it again.") from None
