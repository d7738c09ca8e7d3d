"""Drafts in the scheduler, on back ends that check each slot of the cache and each state."""

import random
from dataclasses import replace

import pytest
from core import test_snapshots
from core.test_scheduler import PLAN, SIZE, Ledger, alone, drain, engine_for, request
from speculation.rig import Oracle, tell, unthrottle

from octavo.engine.engine import Engine
from octavo.scheduling.step_limiter import StepLimiter
from octavo.spec.cache import CacheGroup, StateGroup
from octavo.spec.formats import Encoding
from octavo.spec.speculation import Speculation
from octavo.speculation.model import DraftModel

ON = {"speculation": Speculation("suffix"), "draft_tokens": 6}
MODES = [{}, {"overlaps": True}, {"pipeline_parallel": 3}]


def answer(sequence):
    return alone(sequence.request)[0][len(sequence.request.prompt) :]


def random_backend(draw, room, overlaps=False, **changes):
    """With about enough blocks for one sequence of `room` tokens, or for a few."""
    windows = draw.choice([[None], [None, 5], [6], [3, 10]])
    groups, budget = tuple(CacheGroup(each, ()) for each in windows), draw.choice([1, 4, 9, 300])
    seqs, recurrent = draw.randint(1, 6), windows[0] is None and draw.random() < 0.7
    slots = draw.randint(2, 12) if "speculation" in changes else 2 * seqs
    plan = replace(
        PLAN,
        groups=groups,
        blocks=sum(each.blocks(room, budget, SIZE) for each in groups) * draw.choice([1, 1, 4]),
        states=StateGroup((0,), Encoding.FLOAT32, slots, 1) if recurrent else None,
        max_model_len=room,
        max_num_batched_tokens=budget,
        max_num_seqs=seqs,
        prefix_caching=draw.random() < 0.7,
        by_priority=True,
        **changes,
    )
    return plan, (test_snapshots.StateLedger if recurrent else Ledger)(plan, overlaps)


def random_request(draw, name, room):
    prompt = test_snapshots.text(draw.choice([0, 9, 55])) + test_snapshots.text(draw.randint(1, 9))
    prompt = prompt[: room - 1]
    return request(
        name,
        prompt,
        min(draw.choice([1, 2, 12, 70]), room - len(prompt)),
        priority=draw.randint(-1, 1),
        n=draw.randint(1, 3),
        prompt_logprobs=draw.choice([None, None, 0]),
        stop_token_ids=draw.choice([None, None, [2]]),
        min_tokens=draw.choice([0, 5]),
        presence_penalty=draw.choice([0, 0, 1]),
        bad=draw.choice([(), (), ([1, 1],)]),
    )


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 600), marks=pytest.mark.exhaustive)], ids=str
)
def test_random_traffic_finishes_right_and_leaks_nothing(mode, seeds):
    counts = [run_traffic(random.Random(seed), mode) for seed in seeds]
    accepted = sum(each.accepted_tokens for each in counts)
    assert sum(each.draft_tokens for each in counts) > accepted > 5 * len(seeds)


def run_traffic(draw, mode):
    """Drafts come from an oracle, or from a twin of the model whose cache may be too small."""
    room, right = draw.choice([8, 40, 128]), draw.choice([0, 0.7, 1, "twin"])
    plan, backend = random_backend(draw, room, **mode, **ON)
    if right == "twin":
        twin = DraftModel(*random_backend(draw, draw.choice([room, 24])), plan)
        engine = unthrottle(Engine(plan, backend, twin))
    else:
        tell(engine := Engine(plan, backend), answer, right)
    engine.limit_step_time(draw.choice([0, 0, 1e-12]))
    requests, aborted, events, scheduler = [], set(), [], engine.scheduler

    def run(steps):
        for _ in range(steps):
            if not engine.busy:
                break
            events.extend(engine.step())
            if scheduler.states:
                scheduler.states.check_integrity()
            if not backend.in_flight:
                tables = ((s.block_tables, s.num_computed_tokens) for s in scheduler.running)
                scheduler.cache.check_integrity(tables)

    for name in range(draw.randint(1, 5)):
        requests.append(random_request(draw, name, room))
        engine.add(requests[-1])
        run(draw.choice([0, 2, 15]))
        if draw.random() < 0.15:
            engine.abort(victim := draw.choice(requests).id)
            aborted.add(victim)
        if draw.random() < 0.1:
            engine.forget()
    run(20_000)

    assert (engine.busy, scheduler.pool.used) == (False, 0)
    if scheduler.states:
        scheduler.states.settle()
        assert scheduler.states.pool.free == plan.states.slots
    if right == "twin":
        twin._cache.check_integrity([])
    for each in requests:
        tokens, reason = alone(each)
        for choice in range(each.params.n):
            own = [e for e in events if (e.request_id, e.choice) == (each.id, choice)]
            got = [*each.prompt, *(event.sampled.token for event in own)]
            assert got == tokens[: len(got)]
            assert each.id in aborted or (got, own[-1].finish_reason) == (tokens, reason)
    return engine.acceptance


def test_a_draft_model_spends_nothing_on_a_sequence_that_it_has_no_room_for():
    plan = replace(PLAN, **ON)
    small = replace(PLAN, blocks=10, max_num_batched_tokens=8, prefix_caching=False)
    twin = Ledger(small, False)
    engine = unthrottle(Engine(plan, Ledger(plan, False), DraftModel(small, twin, plan)))
    engine.add(request(0, test_snapshots.text(50), 30))
    drain(engine)
    assert twin.computed == 0
    engine.add(request(1, test_snapshots.text(5), 30))
    drain(engine)
    assert twin.computed > 20


def test_a_draft_model_draws_as_if_the_guesses_that_it_replaces_had_not_been_made():
    """The ledger checks each draw's tokens for penalties."""
    plan = replace(PLAN, **ON)
    engine = unthrottle(Engine(plan, Ledger(plan, False), DraftModel(PLAN, Ledger(PLAN, 0), plan)))
    engine.speculator.drafters[0] = Oracle(answer, 0, vocab=3)
    engine.add(request(0, [0, 1], 29, presence_penalty=1))
    drain(engine)
    assert engine.acceptance.accepted_tokens == engine.acceptance.draft_tokens == 24


def test_a_recurrent_answer_goes_on_beside_an_urgent_long_prompt():
    """The right part of a draft runs again, but does not wait its turn as a prompt would."""
    engine = test_snapshots.engine_for(max_num_batched_tokens=32, by_priority=True, **ON)
    tell(engine, answer, 0.7)
    engine.add(request("answer", test_snapshots.text(400), 300))
    while len(engine.step()) not in range(2, 7):  # until a draft is partly right
        pass
    engine.add(request("urgent", test_snapshots.text(600, 1), priority=-1))
    assert all("answer" in {each.request_id for each in engine.step()} for _ in range(10))


def test_the_pace_counts_the_rows_of_drafts(monkeypatch):
    works = []
    monkeypatch.setattr(StepLimiter, "learn", lambda self, work, seconds: works.append(work))
    tell(engine := engine_for(**ON), answer, 1)
    engine.limit_step_time(1)
    engine.add(request(0, [0], 9))
    drain(engine)
    assert engine.acceptance.per_position == [1] * 6
    assert works[1] > 6 * works[0] > 0


@pytest.mark.parametrize(("right", "steps", "accepted"), [(1, 5, 24), (0, 29, 0)])
def test_drafts_save_steps_and_leave_the_same_hashes(right, steps, accepted):
    engines = engine_for(**ON), engine_for()
    tell(engines[0], answer, right)
    for engine in engines:
        engine.add(request(0, [0, 1, 1], 29))
        drain(engine)
    assert len(engines[0].backend.history) == steps
    assert engines[0].acceptance.accepted_tokens == accepted
    assert engines[0].acceptance.per_position == [accepted // 6] * 6
    hashes = [set(engine.scheduler.pool._by_hash) for engine in engines]
    assert hashes[0] == hashes[1] != set()


@pytest.mark.parametrize(
    ("seqs", "budget", "drafts"),
    [(16, 256, False), (16, 20, False), (2, 256, True)],
    ids=["many run", "many are about to", "few may run"],
)
def test_nothing_is_drafted_under_load(seqs, budget, drafts):
    engine = engine_for(max_num_seqs=seqs, max_num_batched_tokens=budget, **ON)
    engine.speculator.costs.of_row = lambda sequences: 0.0
    for name in range(16):
        engine.add(request(name, [0, 1, 2, 0, 0, 1, 1, 2, 2, 1, 0, 2, name % 3], 40))
    for _ in range(15):
        engine.step()
    assert bool(engine.acceptance.drafts) == drafts
    for name in range(1, 15):
        engine.abort(str(name))
    drain(engine)
    assert engine.acceptance.drafts > 0
