"""A start-up that is stuck ends with its phase's name, and one that is slow goes on."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from ranks.rig import logprobs, ranks_below, start
from ranks.test_failures import model  # noqa: F401
from ranks.test_shards import LLAMA, plan_for

from octavo import OctavoError, console
from octavo.distributed import deadline, messages, worker
from octavo.distributed.deadline import Activity, Deadline
from octavo.distributed.messages import Heartbeat, Phase
from octavo.spec.batch import Batch
from octavo.spec.devices import CHIPS

LIMIT = deadline.STALL_SECONDS


class Watched:
    """Ranks' activities and their engine's deadline, on clocks that the test winds."""

    def __init__(self, ranks=1, on_gpu=True):
        self.ranks = [Activity() for _ in range(ranks)]
        self._deadline, self._now = Deadline("rank {}".format, on_gpu), 0
        for each in self.ranks:
            each.on_cpu = not on_gpu
            each.cpu_ns = lambda: int(self._now * 10**9)  # it never stops computing

    def after(self, seconds):
        for step in (0, seconds):
            self._now += step
            for index, each in enumerate(self.ranks):
                self._deadline.hear(index, each.heartbeat(), self._now)
        return self._deadline.missed(self._now)


def test_a_spinning_core_is_progress_only_on_a_cpu_and_outside_a_collective():
    for on_gpu, waiting, words in [
        (True, False, "nothing has progressed for 600 s. A collective or a kernel may be stuck"),
        (True, True, "a collective has not ended for 600 s"),
        (False, True, "a collective has not ended for 600 s. Check that its node"),
        (False, False, None),
    ]:
        watched = Watched(on_gpu=on_gpu)
        watched.ranks[0].waiting = waiting
        with watched.ranks[0].phase(Phase.ALLOCATE):
            assert watched.after(LIMIT - 1) is None
            problem = watched.after(2)
        expected = f"rank 0 hangs while allocating the cache: {words}"
        assert problem.startswith(expected) if words else problem is None
        assert watched.after(9 * LIMIT) is None  # an idle rank has no deadline


@pytest.mark.parametrize("show", [False, True])
def test_each_tick_of_a_progress_bar_starts_the_deadline_again(show):
    watched = Watched()
    with watched.ranks[0].phase(Phase.MEASURE), console.progress("Compiling", 9, show) as advance:
        for _ in range(9):
            assert watched.after(LIMIT - 1) is None
            advance(1)
        assert "--enforce-eager" in watched.after(LIMIT + 1)


def test_a_download_is_progress_and_other_writing_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(deadline, "_IO", io := tmp_path / "io")
    for phase in (Phase.LOAD, Phase.MEASURE):
        watched = Watched()
        with watched.ranks[0].phase(phase):
            for mib in range(3):
                io.write_text(f"rchar: 5\nwchar: {mib << 20}\n")
                problem = watched.after(LIMIT - 1)
            assert (problem is None) == (phase is Phase.LOAD)
            assert ("disk or the network" in watched.after(2)) == (phase is Phase.LOAD)


def test_ranks_may_wait_for_one_that_works_and_it_is_named_when_it_stops():
    watch = Deadline("rank {}".format, on_gpu=True)
    for signs in range(5):
        watch.hear(0, Heartbeat(1, 0, Phase.WARM_UP, True), signs * LIMIT)
        watch.hear(1, Heartbeat(1, signs, Phase.WARM_UP, False), signs * LIMIT)
        watch.hear(2, Heartbeat(1, 0, None, False), signs * LIMIT)
        assert watch.missed((signs + 1) * LIMIT) is None
    assert watch.missed(6 * LIMIT).startswith("rank 1 hangs while warming up: nothing")
    watch.hear(1, Heartbeat(1, 4, Phase.WARM_UP, True), 6 * LIMIT)
    assert watch.missed(6 * LIMIT).startswith("rank 0 and 1 more hang while warming up: a coll")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (messages.Measure(1), "compiling and measuring a step"),
        (messages.Allocate(1, plan_for(LLAMA)), "allocating the cache"),
        (messages.Report(1), "reporting on the cache"),
        (messages.Execute(1, Batch([], [], []), False), "warming up"),
        (messages.Inspect(1, Batch([], [], []), False), "inspecting a step"),
    ],
)
def test_every_command_before_a_gpu_rank_is_ready_has_a_deadline(monkeypatch, command, words):
    watched = Watched()

    def stuck(*_):
        raise TimeoutError(watched.after(LIMIT + 1))

    calls = dict.fromkeys(("measure", "allocate", "cache_report", "submit", "inspect"), stuck)
    monkeypatch.setattr(worker.local, "load", lambda *_: SimpleNamespace(**calls))
    monkeypatch.setattr(worker, "config_digest", lambda _: b"")
    monkeypatch.setattr("os.environ", {})
    plan = replace(plan_for(LLAMA), device=CHIPS["h100"].device)
    files = messages.Model(".", None, None, True, b"")
    load = messages.Load(0, plan, files, [messages.Placement()], [""], b"")
    rank = worker.Worker(SimpleNamespace(activity=watched.ranks[0]), 0, load)
    with pytest.raises(TimeoutError, match=f"^rank 0 hangs while {words}: "):
        rank.execute(command)


# Runs in a rank before Octavo does. The second rank runs the action before a back end's method.
_HOOK = """
import sys, threading, time
if sys.orig_argv[-2] == "1":
    from octavo.backends.cpu.backend import CpuBackend
    from octavo.console import progress
    method = CpuBackend.{0}
    def hooked(*arguments):
        CpuBackend.{0} = method
        {1}
        return method(*arguments)
    CpuBackend.{0} = hooked
"""


@pytest.fixture
def hooked(model, monkeypatch):  # noqa: F811
    def make(method, action):
        (model / "sitecustomize.py").write_text(_HOOK.format(method, action))
        monkeypatch.syspath_prepend(model)
        return start(model, tp=2, load_format="dummy")

    monkeypatch.setattr(deadline, "STALL_SECONDS", 3.0)
    others = ranks_below()
    yield make
    assert ranks_below() == others


@pytest.mark.parametrize(
    ("method", "words"),
    [
        ("submit", "warming up"),
        pytest.param("load", "loading its weights", marks=pytest.mark.exhaustive),
        pytest.param("allocate", "allocating the cache", marks=pytest.mark.exhaustive),
    ],
)
def test_a_rank_that_is_stuck_at_start_is_named_and_all_end(hooked, method, words):
    with pytest.raises(OctavoError, match=rf"^rank 1 \(pid .*\) hangs while {words}: nothing"):
        hooked(method, "threading.Event().wait()")


@pytest.mark.exhaustive
def test_a_rank_that_ticks_may_keep_another_in_a_collective(hooked):
    action = "with progress('', 1, False) as done: [done(time.sleep(0.5)) for _ in range(16)]"
    with hooked("submit", action) as llm:
        assert logprobs(llm)
