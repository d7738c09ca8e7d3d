"""Asks CUDA's driver which GPUs a process gets, and how much memory.

That takes a context, which holds memory and spoils a later fork, so this file runs as a script in
a process of its own. It imports only the standard library.
"""

import ctypes
import json
import os
import subprocess
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any, NamedTuple

_SECONDS = 60
_INTEGRATED, _MAJOR, _MINOR = 18, 75, 76  # of CUdevice_attribute


class Gpu(NamedTuple):
    name: str
    capability: int
    total: int
    free: int
    integrated: bool  # its memory is the host's


def ask() -> tuple[list[Gpu], str]:
    """The GPUs in CUDA's order, up to any that fails; and the failure."""
    environment = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", **os.environ}  # as the back end will
    command = [sys.executable, "-I", __file__]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_SECONDS, env=environment)
        rows, failure = json.loads(done.stdout.splitlines()[-1])
    except subprocess.TimeoutExpired:
        return [], f"no answer in {_SECONDS} s"
    except (OSError, ValueError, IndexError):
        return [], "its driver crashed"
    return [Gpu(*row) for row in rows], failure


class _Driver:
    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self._call("cuInit", 0)

    def count(self) -> int:
        self._call("cuDeviceGetCount", byref(count := c_int()))
        return count.value

    def gpu(self, ordinal: int) -> Gpu:
        device, context, free, total = c_int(), c_void_p(), c_size_t(), c_size_t()
        name = ctypes.create_string_buffer(256)
        self._call("cuDeviceGet", byref(device), ordinal)
        self._call("cuDeviceGetName", name, len(name), device)
        self._call("cuDevicePrimaryCtxRetain", byref(context), device)
        self._call("cuCtxSetCurrent", context)
        self._call("cuMemGetInfo_v2", byref(free), byref(total))
        self._call("cuDevicePrimaryCtxRelease_v2", device)
        major, minor, integrated = (self._fact(device, n) for n in (_MAJOR, _MINOR, _INTEGRATED))
        words = name.value.decode(errors="replace")
        return Gpu(words, 10 * major + minor, total.value, free.value, bool(integrated))

    def _fact(self, device: c_int, attribute: int) -> int:
        self._call("cuDeviceGetAttribute", byref(value := c_int()), attribute, device)
        return value.value

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            self._library.cuGetErrorString(status, byref(words := c_char_p()))
            raise OSError(words.value.decode() if words.value else f"error {status}")


def _answer() -> tuple[list[Gpu], str]:
    found: list[Gpu] = []
    try:
        driver = _Driver()
        for ordinal in range(driver.count()):
            found.append(driver.gpu(ordinal))
    except (OSError, AttributeError) as error:  # the second from a driver that is too old
        return found, str(error)
    return found, ""


if __name__ == "__main__":
    print(json.dumps(_answer()))
