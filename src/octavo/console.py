"""The log and progress bars. Both go to stderr, so that stdout holds results alone."""

import logging
import os
import select
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

log = logging.getLogger("octavo")

_SECONDS_BETWEEN_LINES = 10
_PATIENCE_SECONDS = 0.1  # with a reader that has fallen behind
_STDERR = 2

_ticks = 0


class _Line(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        """Clients' text must not move a terminal's cursor, or pass for a line of its own."""
        line = super().formatMessage(record)
        return "".join(each if each.isprintable() else repr(each)[1:-1] for each in line)


class _Stderr(logging.Handler):
    """A log that is full, closed or unread loses lines, and holds nothing up."""

    _patience = _PATIENCE_SECONDS

    def emit(self, record: logging.LogRecord) -> None:
        if logging.getLogger().handlers:  # the application shows the record itself
            return
        if sys.stderr is None:  # it was closed, and its number may be another file's
            return
        with suppress(OSError, ValueError):
            if sys.stderr is sys.__stderr__:
                self._write(f"{self.format(record)}\n".encode(errors="backslashreplace"))
            else:  # swapped, as by a progress bar
                print(self.format(record), file=sys.stderr, flush=True)

    def _write(self, data: bytes) -> None:
        """Goes past Python's buffer, which would keep what failed and fail again at exit."""
        for start in range(0, len(data), select.PIPE_BUF):
            if not select.select([], [_STDERR], [], self._patience)[1]:
                self._patience = 0
                return
            os.write(_STDERR, data[start : start + select.PIPE_BUF])
            if select.select([], [_STDERR], [], 0)[1]:  # the reader has caught up
                self._patience = _PATIENCE_SECONDS


_handler = _Stderr()
_handler.setFormatter(_Line("%(levelname)s %(asctime)s %(message)s", "%H:%M:%S"))
log.addHandler(_handler)
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


def fill_closed_streams() -> None:
    """After `2>&-`, the next socket would become stderr, here and in child processes."""
    for name in ("stdin", "stdout", "stderr"):  # in order: a file gets the lowest free number
        if getattr(sys, name) is None:
            os.set_inheritable(descriptor := os.open(os.devnull, os.O_RDWR), True)
            setattr(sys, name, os.fdopen(descriptor, "r" if name == "stdin" else "w"))


def tick() -> None:
    """Notes that this process has got further. A rank's deadline then starts again."""
    global _ticks
    _ticks += 1


def ticks() -> int:
    return _ticks


@contextmanager
def progress(label: str, total: int, show: bool = True) -> Iterator[Callable[[int], None]]:
    """Yields a function that ticks, and advances a bar or, off a terminal, logs now and then."""
    with _display(label, total, show) as display:

        def advance(amount: int) -> None:
            tick()
            display(amount)

        tick()
        yield advance


@contextmanager
def _display(label: str, total: int, show: bool) -> Iterator[Callable[[int], None]]:
    if not show:
        yield lambda amount: None
    elif sys.stderr and sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(label, total=total)
            yield lambda amount: bar.advance(task, amount)
    else:
        done, last = 0, time.monotonic()

        def advance(amount: int) -> None:
            nonlocal done, last
            done += amount
            if time.monotonic() - last > _SECONDS_BETWEEN_LINES:
                last = time.monotonic()
                log.info("%s: %d%%", label, 100 * done // total)

        yield advance
