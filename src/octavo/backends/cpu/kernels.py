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
_INSTALL = "Install Octavo with pip, which builds the kernels of every instruction set"


def supported() -> list[str]:
    """The instruction sets that are built and that this processor runs, the fastest first."""
    return [isa for isa in _module("detect").supported() if importlib.util.find_spec(_name(isa))]


def choose(isa: str) -> str:
    """Resolves --cpu-isa, and readies the process for it."""
    detect, available = _module("detect"), supported()
    for each in available:
        if isa in ("auto", each) and (each != "amx" or detect.request_amx()):
            return each
    if isa not in ("auto", *detect.supported()):
        problem = f"this processor cannot run --cpu-isa {isa}"
    elif "amx" in available and isa in ("auto", "amx"):
        problem = "Linux refused AMX to this process, as it does if a signal stack is too small"
        available.remove("amx")
    else:
        problem = f"the kernels for --cpu-isa {isa} are not built"
    choices = f"Choose from auto, {', '.join(available)}"
    raise OctavoError(f"{problem}. {choices if available else _INSTALL}.")


def load(isa: str) -> Any:
    """Of a set that `choose` gave."""
    return _module(isa)


def _name(module: str) -> str:
    return f"octavo.backends.cpu._{module}"


def _module(name: str) -> Any:
    try:
        return importlib.import_module(_name(name))
    except ImportError as error:
        raise OctavoError(f"the CPU kernels are not built ({error}). {_INSTALL}.") from None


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
