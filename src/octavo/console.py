"""The log and progress bars. Both go to stderr, so that stdout holds results alone."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger("octavo")

_SECONDS_BETWEEN_LINES = 10


class _Stderr(logging.Handler):
    """Looks stderr up for each line, because a progress bar swaps it while it runs."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:  # else the application shows the record itself
            print(self.format(record), file=sys.stderr, flush=True)


_handler = _Stderr()
_handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s %(message)s", "%H:%M:%S"))
log.addHandler(_handler)
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


@contextmanager
def progress(label: str, total: int, show: bool = True) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances a bar or, off a terminal, logs a line now and then."""
    if not show:
        yield lambda amount: None
    elif sys.stderr.isatty():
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
