"""Tiers and 8-bit copies in the scheduler, on a back end that checks each slot of the cache."""

import pickle
import random
from concurrent.futures import Future
from dataclasses import replace

import pytest
from core.test_scheduler import ARRIVAL, PLAN, SIZE, Ledger, alone, drain, request
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo.engine.engine import Engine
from octavo.kv_cache import tiers
from octavo.spec.cache import CacheGroup

FULL, WINDOW, FINE = CacheGroup(None, (0,)), CacheGroup(6, (1,)), CacheGroup(5, (~0,))


class Copying(Ledger):
    def submit(self, batch):
        """Also reads the first tokens of the 8-bit copies."""
        handle = super().submit(batch)
        for start, length, tables in batch.segments:
            context = self._read(start + length, tables)
            for index in (i for i, group in enumerate(self.plan.groups) if group.fine):
                for at in range(min(16, len(context))):
                    slot = tables[index][at // SIZE], at % SIZE
                    assert self.slots[slot] == (index, context[: at + 1])
        return handle

    def read_cache(self, blocks, slots):
        copies = [pickle.dumps([self.slots[each, at] for at in range(SIZE)]) for each in blocks]
        return lambda: copies

    def write_cache(self, blocks, slots):
        for block, data in blocks.items():
            self.slots |= {(block, at): each for at, each in enumerate(pickle.loads(data))}


class Shelf:
    """A disk that reads only when it is told to, and may lose things."""

    room = 2**30

    def __init__(self, lost=0.0):
        self.files, self._reads, self._lost, self._random = {}, [], lost, random.Random(0)
        self.has, self.uses = self.files.__contains__, {}
        self.touch = self.uses.__setitem__

    def write(self, name, data, used):
        self.files[name], self.uses[name] = data, used

    def read(self, names):
        self._reads.append((names, future := Future()))
        return future

    def spin(self):
        while self._reads:
            names, future = self._reads.pop()
            for name in names:
                if self._random.random() < self._lost:
                    self.files.pop(name, None)
            future.set_result(list(map(self.files.get, names)))

    def drain(self):
        pass

    close = drain


@pytest.fixture(autouse=True, scope="module")
def _no_idling():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiers, "_IDLE_SECONDS", 0)
        yield


def engine_for(disk=None, overlaps=False, **changes):
    plan = replace(PLAN, **changes)
    return Engine(plan, Copying(plan, overlaps), disk=disk)


def finish(engine, disk):
    events = []
    while engine.busy:
        events += engine.step()
        disk.spin()
    return events


@pytest.mark.parametrize("mode", [{}, {"overlaps": True}, {"pipeline_parallel": 2}], ids=str)
@settings(max_examples=40)
@given(
    script=st.lists(ARRIVAL | st.none() | st.integers(0, 9), min_size=8, max_size=40),
    blocks=st.integers(2, 10),
    budget=st.integers(1, 30),
    groups=st.sampled_from([(FULL,), (FULL, WINDOW), (FULL, FINE), (WINDOW, FINE)]),
    host=st.sampled_from([0, 500, 10**6]),
    lost=st.sampled_from([None, 0, 0.3]),
)
def test_random_traffic_finishes_right_and_leaks_nothing(
    mode, script, blocks, budget, groups, host, lost
):
    """The script's items are arrivals, steps (None) and aborts (numbers). It runs twice, with a
    restart between."""
    room, disk = blocks * SIZE, Shelf(lost or 0)
    sizes = {"max_num_batched_tokens": budget, "groups": groups, "offload_bytes": host}
    sizes["blocks"] = sum(group.blocks(room, budget, SIZE) for group in groups)
    for _ in range(2):
        engine = engine_for(None if lost is None else disk, by_priority=True, **sizes, **mode)
        requests, aborted, events = [], set(), []
        for item in script:
            if item is None:
                events += engine.step()
                running = engine.scheduler.running
                tables = ((each.block_tables, each.num_computed_tokens) for each in running)
                engine.scheduler.cache.check_integrity(tables)
            elif isinstance(item, int):
                disk.spin()
                engine.abort(str(item))
                aborted |= {str(item)} if item < len(requests) else set()
            else:
                prompt = item["prompt"][: room - 1]
                most = min(item["max_tokens"], room - len(prompt))
                requests.append(
                    request(len(requests), **item | {"prompt": prompt, "max_tokens": most})
                )
                engine.add(requests[-1])
        events += finish(engine, disk)
        engine.scheduler.cache.check_integrity([])
        engine.save()
        for each in (each for each in requests if each.id not in aborted):
            for choice in range(each.params.n):
                own = (e.sampled.token for e in events if e[:2] == (each.id, choice))
                assert [*each.prompt, *own] == alone(each)[0]


@pytest.mark.parametrize("groups", [(FULL,), (FULL, WINDOW, FINE)], ids=len)
@pytest.mark.parametrize("tier", ["host", "disk"])
def test_an_evicted_prefix_is_hit_in_a_tier(groups, tier):
    disk, first, second = Shelf(), [0, 1] * 20 + [0], [1] * 41
    changes = {"disk": disk} if tier == "disk" else {"offload_bytes": 10**6}
    engine = engine_for(groups=groups, blocks=11 * len(groups), **changes)
    hits = []
    for prompt, salt in (first, ""), (second, ""), (first, "other"), (first, ""):
        engine.add(request(0, prompt, salt=salt))
        hits += ((each.cached_tokens, each.restored_tokens) for each in finish(engine, disk))
    assert hits == [(0, 0), (0, 0), (0, 0), (40, 40)]


def test_a_disk_that_hangs_holds_up_no_step_and_prompts_only_for_a_while(monkeypatch):
    disk, prompt = Shelf(), [0, 1] * 10
    before = engine_for(disk)
    before.add(request(0, prompt))
    finish(before, disk)
    engine = engine_for(disk)
    engine.add(request("running", [1], 30))
    engine.add(request("waiting", prompt))
    assert [event.request_id for _ in range(9) for event in engine.step()] == ["running"] * 9
    monkeypatch.setattr(tiers, "_PATIENCE", 0)
    assert [e.cached_tokens for e in drain(engine) if e.request_id == "waiting"] == [0]


def test_the_host_keeps_the_starts_of_the_latest_prompts_and_no_passed_window():
    engine = engine_for(groups=(FULL, WINDOW), blocks=22, offload_bytes=10**6)
    for salt in "abc":
        engine.add(request(0, [0] * 41, salt=salt))
        drain(engine)
    windows = [key for key in engine.tiers._host if len(key.block_hash) > 32]
    assert 0 < len(windows) <= (len(engine.tiers._host) - len(windows)) * 0.6

    engine = engine_for(groups=(FULL,), blocks=11, offload_bytes=600)
    for salt in "aba":
        engine.add(request(0, [0] * 41, salt=salt))
        [event] = drain(engine)
        assert engine.tiers.host_bytes == sum(map(len, engine.tiers._host.values())) <= 600
    assert 0 < event.restored_tokens < 40


def test_a_prompt_is_written_while_its_answer_runs_and_is_evicted_from_its_end():
    engine = engine_for(disk := Shelf())
    engine.add(request(0, [0] * 21, 30))
    engine.step()
    engine.step()
    [sequence] = engine.scheduler.running
    names = [sequence.block_hash(at, SIZE) for at in range(5)]
    assert (list(disk.files), sorted(names, key=disk.uses.get)) == (names, names[::-1])


def test_no_copy_is_awaited_before_the_steps_that_it_follows(monkeypatch):
    engine = engine_for(disk := Shelf(), pipeline_parallel=3, blocks=30, offload_bytes=10**6)
    backend, read, followed = engine.backend, engine.backend.read_cache, []

    def watched(blocks, slots):
        before, handle = list(map(id, kept := backend.in_flight[:])), read(blocks, slots)
        followed.append(kept)
        return lambda: None if set(before) & set(map(id, backend.in_flight)) else handle()

    monkeypatch.setattr(backend, "read_cache", watched)
    for name in range(12):
        engine.add(request(name, [0] * 13, 3 + name, salt=str(name)))
    assert len(finish(engine, disk)) == sum(range(3, 15))
    assert max(map(len, followed)) == 2


def test_two_prompts_that_lie_in_both_tiers_do_not_evict_each_other_forever():
    """The short one goes out of turn, so that each step tries both."""
    engine = engine_for(disk := Shelf(), blocks=11, offload_bytes=10**6)
    pair, ends = [request("long", [0] * 41, 2), request("short", [1] * 25)], []
    for each in *pair, request("other", [2] * 43):
        engine.add(each)
        ends.append(engine.scheduler._waiting[0].block_hash(len(each.prompt) // SIZE - 1, SIZE))
        finish(engine, disk)
    for block_hash in ends[:2]:
        del engine.tiers._host[tiers.Key(block_hash)]
    events = []
    for each in pair:
        engine.add(each)
    for _ in range(20):
        events += engine.step()
        disk.spin()
    assert {each.request_id: each.cached_tokens for each in events} == {"long": 40, "short": 24}
