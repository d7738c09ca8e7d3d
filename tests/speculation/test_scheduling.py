"""Drafts in the scheduler, on a back end that checks each slot of the cache."""

import pytest
from core.test_scheduler import ARRIVAL, SIZE, alone, drain, engine_for, request
from hypothesis import given, settings
from hypothesis import strategies as st
from speculation.rig import tell

from octavo.spec.cache import CacheGroup
from octavo.spec.speculation import Speculation

ON = {"speculation": Speculation("suffix"), "draft_tokens": 6}


def answer(sequence):
    return alone(sequence.request)[0][len(sequence.request.prompt) :]


@pytest.mark.parametrize("mode", [{}, {"overlaps": True}, {"pipeline_parallel": 3}], ids=str)
@settings(max_examples=80)
@given(
    script=st.lists(ARRIVAL | st.none() | st.integers(0, 9), min_size=8, max_size=40),
    blocks=st.integers(2, 12),
    budget=st.integers(1, 30),
    seqs=st.integers(1, 6),
    caching=st.booleans(),
    windows=st.sampled_from([[None], [None, 5], [6], [3, 10]]),
    right=st.sampled_from([0, 0.7, 1]),
)
def test_random_traffic_finishes_right_and_leaks_nothing(
    mode, script, blocks, budget, seqs, caching, windows, right
):
    """The script's items are arrivals, steps (None) and aborts (numbers)."""
    room, groups = blocks * SIZE, tuple(CacheGroup(window, ()) for window in windows)
    sizes = {"max_num_batched_tokens": budget, "max_num_seqs": seqs, "groups": groups}
    sizes["blocks"] = sum(group.blocks(room, budget, SIZE) for group in groups)
    engine = engine_for(prefix_caching=caching, by_priority=True, **sizes, **mode, **ON)
    tell(engine, answer, right)
    requests, aborted, events = [], set(), []
    for item in script:
        if item is None:
            events += engine.step()
            if not engine.backend.in_flight:
                running = (
                    (s.block_tables, s.num_computed_tokens) for s in engine.scheduler.running
                )
                engine.scheduler.cache.check_integrity(running)
        elif isinstance(item, int):
            engine.abort(str(item))
            aborted |= {str(item)} if item < len(requests) else set()
        else:
            prompt = item["prompt"][: room - 1]
            fitted = {"prompt": prompt, "max_tokens": min(item["max_tokens"], room - len(prompt))}
            requests.append(request(len(requests), **item | fitted))
            engine.add(requests[-1])
    events += drain(engine)

    engine.scheduler.cache.check_integrity([])
    for each in requests:
        tokens, reason = alone(each)
        for choice in range(each.params.n):
            own = [e for e in events if (e.request_id, e.choice) == (each.id, choice)]
            got = [*each.prompt, *(event.sampled.token for event in own)]
            assert got == tokens[: len(got)]
            assert each.id in aborted or (got, own[-1].finish_reason) == (tokens, reason)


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
