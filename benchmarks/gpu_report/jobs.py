"""Runs each job in a process of its own, so that not even a fault on the GPU stops the rest."""

import json
import multiprocessing
import os
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from octavo.planning.host import cpu_fact

Row = dict[str, Any]
_MOST_AT_ONCE = 12  # each has a context on the GPU
_JOB_SECONDS = 150


class Job(NamedTuple):
    part: str
    name: str
    work: Callable[[], Iterator[Row]]
    compiles: Callable[[], None] | None = None  # fills Triton's cache for it, beside other jobs

    def compilation(self) -> "Job":
        return Job(self.part, f"compiling {self.name}", lambda: iter(self.compiles() or ()))


class _Running(NamedTuple):
    job: Job
    process: multiprocessing.Process
    deadline: float


class Report:
    """Saved after every row."""

    def __init__(self, path: Path, seconds: float) -> None:
        self._path, self._began = path, time.monotonic()
        self._deadline = self._began + seconds
        versions = {"torch": torch.__version__, "triton": triton.__version__}
        self._data: Row = {"version": 1, **versions, "processor": cpu_fact("model name")}
        self._data |= {"seconds": 0, "failures": []}
        self._save()

    def run(self, together: list[Job], timed: list[Job]) -> None:
        """The first jobs run side by side, for at most half the time. The timed ones run alone."""
        share = (self._began + self._deadline) / 2 if timed else self._deadline
        self._run(together, min(len(os.sched_getaffinity(0)), _MOST_AT_ONCE), share)
        self._run(timed, 1, self._deadline)

    def conclude(self) -> int:
        failures = len(self._data["failures"])
        print(f"{failures} failures in {self._data['seconds']} s. The report is {self._path}.")
        return int(failures > 0)

    def _run(self, jobs: list[Job], width: int, deadline: float) -> None:
        context, queue = multiprocessing.get_context("fork"), deque(jobs)
        running: dict[Connection, _Running] = {}
        while queue or running:
            while queue and len(running) < width:
                job, now = queue.popleft(), time.monotonic()
                if now >= deadline:
                    self._add(job, {"error": "not run: no time was left. Raise --seconds."})
                    continue
                ours, theirs = context.Pipe(duplex=False)
                process = context.Process(target=_serve, args=(job, theirs), daemon=True)
                process.start()
                theirs.close()
                running[ours] = _Running(job, process, min(now + _JOB_SECONDS, deadline))
            ready = wait(list(running), timeout=1) if running else []
            for pipe, each in list(running.items()):
                if not self._attend(pipe, each, pipe in ready):
                    del running[pipe]

    def _attend(self, pipe: Connection, running: _Running, ready: bool) -> bool:
        """Whether the job goes on."""
        job, process, deadline = running
        try:
            if ready and (row := pipe.recv()) is not None:
                self._add(job, row)
                return True
            if not ready and time.monotonic() < deadline:
                return True
            if not ready:
                self._add(job, {"error": "it ran out of time"})
        except EOFError:
            process.join()
            self._add(job, {"error": f"its process ended with status {process.exitcode}"})
        process.kill()
        process.join()
        pipe.close()
        return False

    def _add(self, job: Job, row: Row) -> None:
        row = {key: float(f"{v:.4g}") if isinstance(v, float) else v for key, v in row.items()}
        if "error" in row:
            self._data["failures"].append({"part": job.part, "job": job.name} | row)
        else:
            self._data.setdefault(job.part, []).append({"job": job.name} | row)
        cells = (f"{key}: {value}" for key, value in row.items() if key != "traceback")
        print(job.part, job.name, *cells, sep="  ", flush=True)
        self._save()

    def _save(self) -> None:
        self._data["seconds"] = round(time.monotonic() - self._began)
        draft = self._path.with_name(self._path.name + ".part")
        draft.write_text(json.dumps(self._data, indent=1))
        draft.replace(self._path)


def failure(error: BaseException) -> Row:
    summary = " ".join(f"{type(error).__name__}: {error}".split())[:300]
    return {"error": summary, "traceback": traceback.format_exc()[-3000:]}


def _serve(job: Job, pipe: Connection) -> None:
    try:
        for row in job.work():
            pipe.send(row)
    except Exception as error:
        pipe.send(failure(error))
    pipe.send(None)
