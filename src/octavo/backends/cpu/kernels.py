"""Finds the kernels that this processor runs, and gives them memory."""

import contextlib
import importlib
import importlib.util
import mmap
from typing import Any

import numpy as np

from octavo.spec.errors import OctavoError
from octavo.spec.plan import format_bytes

_HUGE_PAGE = 2 * 2**20


def supported() -> list[str]:
    """The instruction sets that are built and that this processor runs, the fastest first."""
    return [isa for isa in _module("detect").supported() if importlib.util.find_spec(_name(isa))]


def load(isa: str) -> Any:
    available, runs = supported(), _module("detect").supported()
    if isa == "auto":
        return _module((available or runs)[0])
    if isa not in available:
        choices = f"Choose from {', '.join(['auto', *available])}"
        raise OctavoError(
            f"the kernels for --cpu-isa {isa} are not built. {choices}, or install Octavo with pip."
            if isa in runs
            else f"this processor cannot run --cpu-isa {isa}. {choices}."
        )
    return _module(isa)


def _name(module: str) -> str:
    return f"octavo.backends.cpu._{module}"


def _module(name: str) -> Any:
    try:
        return importlib.import_module(_name(name))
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
