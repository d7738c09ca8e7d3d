"""What a back end's results depend on beside its plan: the weights, the code and the processor."""

import hashlib
import importlib.metadata
import os
import platform
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from octavo.checkpoint.source import Source
from octavo.console import log
from octavo.spec.errors import OctavoError
from octavo.spec.plan import Plan

Digests = dict[str, bytes]  # of files, by their stamps

_LIBRARIES = {"gpu": ("torch", "triton"), "tpu": ("jax", "jaxlib", "libtpu")}
_PROCESSOR = re.compile(r"^(?:model name|CPU part)\s*:.*", re.MULTILINE)
_SETTLED_NS = 2 * 10**9  # before that, a file could change again within its clock's tick
_READERS = 8


class Fingerprint:
    """Make it before the weights are loaded, so that it notices if they are replaced meanwhile."""

    def __init__(self, source: Source, dummy: bool) -> None:
        self._source, self._dummy = source, dummy
        self._before = {} if dummy else {path: _stamp(path) for path in source.weights_at_hand()}

    def take(self, plan: Plan, known: Digests) -> tuple[bytes, Digests]:
        """Also gives what need not be read again. Dummy weights depend only on the code."""
        files, learnt = ([], {}) if self._dummy else self._weights(known)
        return hashlib.sha256(repr((files, _code(), _arithmetic(plan))).encode()).digest(), learnt

    def _weights(self, known: Digests) -> tuple[list[bytes], Digests]:
        paths, began = self._source.weights(), time.time_ns()
        stamps = {path: self._before.get(path) or _stamp(path) for path in paths}
        if not all(stamp in known for stamp in stamps.values()):
            log.info("Reading the weights once more, to know which stored blocks are theirs")
        try:
            with ThreadPoolExecutor(_READERS) as readers:
                found = list(readers.map(lambda at: known.get(stamps[at]) or _digest(at), paths))
            settled = {path for path in paths if path.stat().st_ctime_ns < began - _SETTLED_NS}
        except OSError as error:
            raise OctavoError(f"cannot read {error.filename}: {error.strerror}.") from None
        if any(_stamp(path) != stamp for path, stamp in stamps.items()):
            raise OctavoError(f"{self._source.name} changed while it was loaded. Start again.")
        pairs = zip(paths, found, strict=True)
        return found, {stamps[path]: digest for path, digest in pairs if path in settled}


def _stamp(path: Path) -> str:
    """No program can change a file, or put another in its place, and keep its ctime."""
    with suppress(OSError):
        own = path.stat()
        return ascii((os.path.realpath(path), own.st_ino, own.st_size, own.st_ctime_ns))
    return ""


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _code() -> list[bytes]:
    """Every module, as a version's number stays the same from commit to commit."""
    roots = map(Path, sys.modules["octavo"].__path__)
    files = {path for root in roots for kind in ("*.py", "*.so") for path in root.rglob(kind)}
    return sorted(_digest(path) for path in files if path.is_file())


def _arithmetic(plan: Plan) -> list[object]:
    device, facts = plan.device, list[object]()
    for library in ("numpy", "ml_dtypes", *_LIBRARIES.get(device.backend, ())):
        with suppress(importlib.metadata.PackageNotFoundError):  # as when a chip is interpreted
            facts.append(importlib.metadata.version(library))
    if device.backend == "cpu":
        from octavo.backends.cpu import kernels

        facts.append(kernels.choose(device.isa))
    if device.is_host or plan.interpret:  # NumPy and the C library choose their code by processor
        facts += [platform.machine(), platform.libc_ver(), _processor()]
    return facts


def _processor() -> list[str]:
    with suppress(OSError):
        return sorted(set(_PROCESSOR.findall(Path("/proc/cpuinfo").read_text())))
    return [platform.processor()]
