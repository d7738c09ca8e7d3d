"""The scheduler's slots for adapters, on a back end whose answers depend on what a slot holds."""

import random
import zlib
from dataclasses import replace

import pytest

from octavo import SamplingParams, models
from octavo.engine.engine import Engine
from octavo.planning.planner import make_plan
from octavo.scheduling.adapters import TURN_STEPS, AdapterSlots
from octavo.spec.adapters import NO_ADAPTER, Adapter
from octavo.spec.batch import SamplerOutput
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Device
from octavo.spec.request import Request

SIZE = 4
PLAN = make_plan(
    EngineOptions(model="none", block_size=SIZE, speculative_config="none"),
    models.read_config({"model_type": "gpt2", "n_layer": 1, "vocab_size": 3}, "none"),
    Device("reference", "reference", 2**36, 1, "auto"),
)
MODES = pytest.mark.parametrize("mode", [{}, {"overlaps": True}, {"pipeline_parallel": 3}], ids=str)


def adapter(number):
    """0 is the base."""
    return Adapter(bytes([number]), {"number": number}) if number else None


def successor(number, tokens):
    return zlib.crc32(bytes([number, *tokens])) % 3


class Ledger:
    """The cache holds each token with the adapter that wrote it."""

    def __init__(self, slots, overlaps):
        self.overlaps, self.loads, self.steps = overlaps, 0, 0
        self._size, self._held, self._cache, self._last = slots, {NO_ADAPTER: 0}, {}, []

    def load_adapter(self, slot, factors):
        assert 0 <= slot < self._size
        self._held[slot], self.loads = factors["number"], self.loads + 1

    def submit(self, batch):
        self.steps += 1
        for row, index in batch.carried:
            batch.tokens[row] = self._last[index].token
        tokens, answers = iter(batch.tokens), []
        slots = batch.adapters or [NO_ADAPTER] * len(batch.segments)
        for (start, length, (table,)), slot in zip(batch.segments, slots, strict=True):
            number, context = self._held[slot], []
            for at in range(start + length):
                place = table[at // SIZE], at % SIZE
                if at >= start:
                    self._cache[place] = number, next(tokens)
                assert self._cache[place][0] == number
                context.append(self._cache[place][1])
                answers += [successor(number, context)] if at >= start else []
        self._last = last = [SamplerOutput(answers[r.row], 0, 0, []) for r in batch.logits_requests]
        return lambda: last


def engine_for(slots, overlaps=False, **changes):
    plan = replace(PLAN, config=replace(PLAN.config, adapter_slots=slots), **changes)
    return Engine(plan, Ledger(slots, overlaps))


def request(name, number, prompt, count, n=1, priority=0):
    rest = {"adapter": adapter(number), "priority": priority}
    return Request(str(name), prompt, SamplingParams(n=n), count, 0, **rest)


@pytest.mark.parametrize("seed", range(40))
def test_each_wanted_adapter_gets_a_slot_of_its_own_within_a_round_of_turns(seed):
    draw = random.Random(seed)
    size, count = draw.randint(1, 4), draw.randint(1, 9)
    slots, wanted, held, waited = AdapterSlots(size), set(), {}, {}
    for _ in range(600):
        if draw.random() < 0.1:
            wanted ^= {draw.randint(1, count)}
        slots.begin(map(adapter, draw.sample(sorted(wanted), len(wanted))))
        passing = [draw.randint(10, 12)] * (draw.random() < 0.2)  # one that lasts a step
        taken = [each for each in (*passing, *wanted) if slots.take(adapter(each))]
        while slots.loads:
            slot, loaded = slots.loads.popitem()
            held[slot] = loaded
        assert held.keys() <= set(range(size))
        assert [held[slots.slot(adapter(each))] for each in taken] == list(map(adapter, taken))
        assert len(taken) == min(size, len(wanted) + len(passing))
        waited = {each: waited.get(each, 0) + 1 for each in wanted.difference(taken)}
        assert max(waited.values(), default=0) <= -(-(count - 1) // size) * TURN_STEPS


@MODES
@pytest.mark.parametrize("seed", range(60))
def test_random_traffic_gets_the_answers_of_its_adapters(mode, seed):
    draw = random.Random(seed)
    blocks, chunked = draw.choice([3, 8, 16, 100]), draw.random() < 0.7
    room = min(blocks * SIZE, 60)
    engine = engine_for(
        draw.randint(1, 3),
        blocks=blocks,
        max_num_batched_tokens=draw.randint(1, 30) if chunked else room,
        max_num_seqs=draw.randint(1, 8),
        prefix_caching=draw.random() < 0.7,
        chunked_prefill=chunked,
        by_priority=True,
        **mode,
    )
    requests, events = {}, []

    def step():
        before = engine.backend.steps, engine.scheduler.preemptions
        found = engine.step()
        events.extend(found)
        moved = found or before != (engine.backend.steps, engine.scheduler.preemptions)
        assert moved or mode or not engine.busy

    for name in range(draw.randint(2, 12)):
        number, prompt = draw.randint(0, 4), [0] * draw.randint(0, 9) + [draw.randint(0, 2)]
        count = draw.choice([1, draw.randint(1, room - len(prompt))])
        added = request(name, number, prompt, count, draw.randint(1, 2), draw.randint(-1, 1))
        requests[added.id] = number, added
        engine.add(added)
        for _ in range(draw.choice([0, 1, 20])):
            step()
        if draw.random() < 0.15:
            engine.abort(requests.pop(draw.choice(list(requests)))[1].id)
    for _ in range(10_000):
        if engine.busy:
            step()

    assert (engine.busy, engine.scheduler.pool.used) == (False, 0)
    for number, each in requests.values():
        tokens = list(each.prompt)
        for _ in range(each.max_tokens):
            tokens.append(successor(number, tokens))
        for choice in range(each.params.n):
            own = [e.sampled.token for e in events if (e.request_id, e.choice) == (each.id, choice)]
            assert each.prompt + own == tokens


@MODES
@pytest.mark.parametrize("flood", [1, 5])
def test_endless_requests_for_one_adapter_starve_no_other_and_never_hold_up_the_base(mode, flood):
    engine = engine_for(1, blocks=10_000, max_num_seqs=1000, **mode)
    for name, number in [("first", 1), ("second", 2), ("third", 3), ("base", 0)]:
        engine.add(request(name, number, [1, 2], 40))
    finished = {}
    for step in range(24 * TURN_STEPS):
        engine.add(request(step, 1, [2, 1], flood))
        finished |= {each.request_id: step for each in engine.step() if each.finish_reason}
        if {"first", "second", "third"} <= finished.keys():
            break
    stages = mode.get("pipeline_parallel", 1)
    pace = stages * (2 if flood == 1 else 1)  # every other step may go to answers of one token
    assert finished["base"] <= 42 * pace
    assert max(finished["second"], finished["third"]) <= 3 * (40 * stages + TURN_STEPS)
    assert engine.backend.loads <= step * stages / TURN_STEPS + 4


def test_adapters_that_fit_the_slots_are_loaded_once():
    engine = engine_for(3)
    for name in range(9):
        engine.add(request(name, 1 + name % 3, [1], 2 * TURN_STEPS))
        while engine.busy and name > 4:
            engine.step()
    assert engine.backend.loads == 3
