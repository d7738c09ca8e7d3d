"""Tells a slow start-up from a stuck one.

Each rank counts its signs of progress. The engine gives up when no rank has shown one for a
while, since one rank may rightly wait for another for as long as that one works.
"""

import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from octavo import console
from octavo.distributed.messages import Heartbeat, Phase

STALL_SECONDS = 600.0  # well above one kernel's compilation, or one graph's capture
_COMPUTING_NS = 10**7  # between two heartbeats; polling a lock takes less
_IO = Path("/proc/self/io")

_FILES_FIX = "Check the disk or the network that the model comes from"
_CPU_FIX = "Check that its node is not out of memory, and reaches the others"
_GPU_FIX = (
    "A collective or a kernel may be stuck: pass --enforce-eager, or set NCCL_DEBUG=INFO to check "
    "the links"
)


class Activity:
    """What a rank is doing. Make it in the thread that does the work."""

    def __init__(self) -> None:
        self.loaded = 0.0
        self.waiting = False  # for another rank
        self.on_cpu = False  # else computing proves nothing: waiting for a GPU spins a core
        self._phase: Phase | None = None
        self._clock = time.pthread_getcpuclockid(threading.get_ident())
        self._used, self._written, self._signs = 0, 0, 0

    @contextmanager
    def phase(self, phase: Phase) -> Iterator[None]:
        console.tick()
        self._phase = phase
        try:
            yield
        finally:
            self._phase = None
            console.tick()

    def cpu_ns(self) -> int:
        return time.clock_gettime_ns(self._clock)

    def heartbeat(self) -> Heartbeat:
        phase, used = self._phase, self.cpu_ns()
        if self.on_cpu and not self.waiting and used - self._used > _COMPUTING_NS:
            self._signs += 1
        if phase is Phase.LOAD:  # a download does not tick
            self._written = _mib_written()
        self._used = used
        signs = console.ticks() + self._signs + self._written
        return Heartbeat(self.loaded, signs, phase, self.waiting)


class Deadline:
    """The engine's side. `now` is in seconds, on any clock."""

    def __init__(self, name: Callable[[int], str], on_gpu: bool) -> None:
        self._name, self._on_gpu = name, on_gpu
        self._beats: dict[int, Heartbeat] = {}
        self._progressed = 0.0

    def hear(self, index: int, beat: Heartbeat, now: float) -> None:
        last = self._beats.get(index)
        if last is None or (last.signs, last.phase) != (beat.signs, beat.phase):
            self._progressed = now
        self._beats[index] = beat

    def during(self, index: int) -> str:
        """Words for a rank's phase, to go after a verb."""
        beat = self._beats.get(index)
        return f" while {beat.phase.value}" if beat and beat.phase else ""

    def missed(self, now: float) -> str | None:
        if now - self._progressed <= STALL_SECONDS:
            return None
        busy = sorted(index for index, beat in self._beats.items() if beat.phase)
        if not busy:
            return None
        first, *others = [index for index in busy if not self._beats[index].waiting] or busy
        beat = self._beats[first]
        who = self._name(first) + (f" and {len(others)} more hang" if others else " hangs")
        cause = "a collective has not ended" if beat.waiting else "nothing has progressed"
        fix = _GPU_FIX if self._on_gpu else _CPU_FIX
        if beat.phase is Phase.LOAD:
            fix = _FILES_FIX + ", and the GPU's driver" * self._on_gpu
        return f"{who}{self.during(first)}: {cause} for {STALL_SECONDS:g} s. {fix}."


def _mib_written() -> int:
    with suppress(OSError):
        if found := re.search(r"wchar: (\d+)", _IO.read_text()):
            return int(found[1]) >> 20
    return 0
