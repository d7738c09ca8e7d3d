"""Finds the kernels that this processor runs, and gives them memory."""

import contextlib
import importlib
import mmap
from typing import Any

import numpy as np

from octavo.spec.errors import OctavoError
from octavo.spec.plan import format_bytes

_HUGE_PAGE = 2 * 2**20


def supported() -> list[str]:
    """This processor's instruction sets, the fastest first."""
    return list(load("portable").supported())


def load(isa: str) -> Any:
    if isa != "portable" and isa not in (available := supported()):
        raise OctavoError(
            f"this processor cannot run --cpu-isa {isa}. Choose from auto, {', '.join(available)}."
        )
    try:
        return importlib.import_module(f"octavo.backends.cpu._{isa}")
    except ImportError as error:
        raise OctavoError(
            f"the CPU kernels are not built ({error}). Install Octavo with pip, which builds them."
        ) from None


def allocate(size: int) -> np.ndarray:
    """Zeroed bytes that take memory only once touched, on huge pages where the system has them."""
    slack = _HUGE_PAGE if size >= _HUGE_PAGE else 0
    try:
        memory = mmap.mmap(-1, max(size + slack, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise OctavoError(
            f"cannot allocate {format_bytes(size)}: {error.strerror}. "
            "Lower --kv-cache-memory-bytes or --max-num-batched-tokens."
        ) from None
    array = np.frombuffer(memory, np.uint8)
    if not slack:
        return array[:size]
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    start = -array.ctypes.data % _HUGE_PAGE
    return array[start : start + size]
