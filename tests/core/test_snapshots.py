"""Recurrent states in the scheduler, on a back end that checks what each slot holds."""

import random
from dataclasses import replace

import pytest
from core.test_scheduler import PLAN, SIZE, Ledger, alone, drain, request
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo.engine.engine import Engine
from octavo.kv_cache.slot_pool import SlotPool
from octavo.spec.batch import MOST_SNAPSHOTS
from octavo.spec.cache import CacheGroup, StateGroup
from octavo.spec.formats import Encoding

MOST_LOST = 64


class StateLedger(Ledger):
    """A slot holds all the tokens that its state has seen."""

    def __init__(self, plan, overlaps):
        super().__init__(plan, overlaps)
        self.states, self.snapshots = {}, 0

    def submit(self, batch):
        handle, written = super().submit(batch), {}
        for (start, length, tables), own in zip(batch.segments, batch.states, strict=True):
            context = self._read(start + length, tables)
            assert not start or self.states[own.source] == context[:start]
            others = {each.source for each in batch.states if each is not own}
            saves = [*own.snapshots, (length, own.target)]
            assert len(own.snapshots) <= MOST_SNAPSHOTS
            assert sorted(saves, key=lambda each: each[0]) == saves  # two may be at one place
            for count, slot in saves:
                assert 0 <= count <= length
                assert slot in set(range(self.plan.states.slots)) - others - written.keys()
                written[slot] = context[: start + count]
            self.snapshots += len(own.snapshots)
        self.states |= written
        return handle


def engine_for(slots=64, overlaps=False, **changes):
    plan = replace(PLAN, states=StateGroup((0,), Encoding.FLOAT32, slots, 1), **changes)
    return Engine(plan, StateLedger(plan, overlaps))


def text(count, seed=0):
    return random.Random(seed).choices(range(3), k=count)


def answer(engine, prompt, max_tokens=1, **params):
    """The prompt with its answer, and the tokens that were hit."""
    engine.add(request("one", prompt, max_tokens, **params))
    events = drain(engine)
    return prompt + [each.sampled.token for each in events], events[0].cached_tokens


ARRIVAL = st.fixed_dictionaries(
    {
        "prompt": st.builds(
            lambda shared, own, seed: text(shared) + text(own, seed),
            st.sampled_from([0, 55, 110]),
            st.integers(1, 60),
            st.integers(1, 2),
        ),
        "max_tokens": st.sampled_from([1, 5, 60, 100]),
        "priority": st.integers(-1, 1),
        "n": st.integers(1, 3),
        "prompt_logprobs": st.sampled_from([None, None, None, 0]),
    }
)


@pytest.mark.parametrize("mode", [{}, {"overlaps": True}, {"pipeline_parallel": 2}], ids=str)
@settings(max_examples=25)
@given(
    script=st.lists(ARRIVAL | st.integers(-50, 5), min_size=4, max_size=12),
    blocks=st.sampled_from([68, 90, 300]),
    slots=st.integers(2, 12),
    budget=st.sampled_from([7, 48, 300]),
    caching=st.sampled_from([True, True, False]),
    windows=st.sampled_from([[None], [None, 9]]),
)
def test_random_traffic_reads_the_right_states_and_leaks_none(
    mode, script, blocks, slots, budget, caching, windows
):
    """The script's items are arrivals, counts of steps (below 0) and aborts."""
    engine = engine_for(
        slots,
        groups=tuple(CacheGroup(window, ()) for window in windows),
        blocks=blocks * len(windows),
        max_num_batched_tokens=budget,
        prefix_caching=caching,
        by_priority=True,
        **mode,
    )
    requests, aborted, events, states = [], set(), [], engine.scheduler.states

    def run(steps):
        for _ in range(steps):
            if not engine.busy:
                break
            events.extend(engine.step())
            states.check_integrity()

    for item in script:
        if isinstance(item, dict):
            requests.append(request(len(requests), **item))
            engine.add(requests[-1])
        elif item < 0:
            run(-item)
        elif item < len(requests):
            engine.abort(str(item))
            aborted.add(str(item))
    run(20_000)

    assert not engine.busy
    states.settle()
    assert (states.pool.free, engine.scheduler.pool.used) == (slots, 0)
    for each in (each for each in requests if each.id not in aborted):
        for choice in range(each.params.n):
            own = [e.sampled.token for e in events if (e.request_id, e.choice) == (each.id, choice)]
            assert each.prompt + own == alone(each)[0]


@pytest.mark.parametrize("overlaps", [False, True])
@settings(max_examples=40)
@given(
    turns=st.lists(st.tuples(st.integers(1, 130), st.integers(1, 130)), min_size=2, max_size=3),
    drops_thoughts=st.booleans(),
    slots=st.sampled_from([4, 64]),
)
def test_a_chats_next_turn_reuses_nearly_all(overlaps, turns, drops_thoughts, slots):
    engine, history = engine_for(slots, overlaps), []
    for turn, (asked, answered) in enumerate(turns):
        prompt = history + text(asked, turn)
        whole, cached = answer(engine, prompt, answered)
        assert cached >= len(history) - MOST_LOST
        # Such a template also rewrites the last few tokens of the prompt.
        history = prompt[:-5] if drops_thoughts else whole


@pytest.mark.parametrize("system", [65, 100, 301])
def test_prompts_that_branch_where_one_did_reuse_nearly_all(system):
    engine = engine_for()
    hits = [answer(engine, text(system) + text(200, seed))[1] for seed in (1, 2, 3, 4)]
    assert hits[:2] == [0, 0]
    assert min(hits[2:]) > system - SIZE
    assert engine.backend.snapshots == 4 + 1


def test_prompts_that_come_together_wait_for_their_common_snapshot():
    engine = engine_for()
    for seed in range(1, 11):
        engine.add(request(seed, text(300) + text(20, seed)))
    drain(engine)
    assert engine.backend.computed <= 10 * 20 + 2 * 300


@pytest.mark.parametrize("caching", [True, False])
def test_choices_share_their_prompts_work(caching):
    engine = engine_for(prefix_caching=caching)
    answer(engine, text(500), n=8)
    assert engine.backend.computed <= 500 + 7 * 12
    assert engine.backend.snapshots == 1


@pytest.mark.parametrize(("slots", "n"), [(4, 8), (12, 32)])
def test_answers_do_not_evict_the_snapshot_that_choices_wait_for(slots, n):
    engine = engine_for(slots)
    answer(engine, text(300), 60, n=n)
    assert engine.backend.computed <= 300 + n * (12 + 60)


@pytest.mark.parametrize(("slots", "systems"), [(4, 1), (16, 4)])
def test_system_prompts_outlast_longer_prompts_that_never_return(slots, systems):
    engine = engine_for(slots)
    prompts = (text(100, at % systems) + text(200, 9 + at) for at in range(12 * systems))
    hits = [answer(engine, each)[1] for each in prompts]
    assert min(hits[2 * systems :]) >= 100


def test_chats_keep_their_hits_with_three_slots_each():
    engine, histories = engine_for(12), [text(60, chat) for chat in range(4)]
    for turn in range(4):
        known = [len(each) for each in histories]
        for chat, history in enumerate(histories):
            history += text(60, 10 * turn + chat + 10)
            engine.add(request(chat, list(history), 70))
        for event in drain(engine):
            histories[chat := int(event.request_id)].append(event.sampled.token)
            assert not turn or event.cached_tokens >= known[chat] - MOST_LOST


def test_no_snapshot_is_taken_that_nobody_could_use():
    engine = engine_for(prefix_caching=False)
    answer(engine, text(300), 200)
    short = engine_for()
    answer(short, text(20), 20)
    assert engine.backend.snapshots == short.backend.snapshots == 0


def test_a_long_answer_keeps_two_snapshots_so_that_its_end_may_be_cut_off():
    engine = engine_for()
    whole, _ = answer(engine, text(10), 48 * 8 + 3 - 10)
    assert len(engine.backend.states) == 3
    assert answer(engine, [*whole[:-6], (whole[-6] + 1) % 3, *text(9)])[1] == 48 * 7


def test_a_preempted_sequence_resumes_from_its_last_snapshot():
    engine = engine_for(max_num_seqs=1, by_priority=True)
    engine.add(request("long", text(200), 300))
    for _ in range(250):
        engine.step()
    engine.add(request("urgent", [1], priority=-1))
    drain(engine)
    assert engine.scheduler.preemptions == 1
    assert 500 <= engine.backend.computed <= 500 + MOST_LOST


def test_a_better_priority_displaces_a_sequence_for_its_slot():
    engine = engine_for(4, by_priority=True)
    answer(engine, text(100))
    for name in range(3):
        engine.add(request(name, [name], 30))
    engine.step()
    engine.add(request("urgent", text(120), priority=-1))
    [event] = [each for each in engine.step() if each.request_id == "urgent"]
    assert event.cached_tokens > 100 - MOST_LOST


def test_forgetting_drops_the_snapshots():
    engine = engine_for()
    answer(engine, text(200))
    engine.scheduler.forget()
    assert [answer(engine, text(200))[1] for _ in range(2)] == [0, 192]


def test_the_snapshot_that_saves_least_is_evicted_but_none_stays_forever():
    pool = SlotPool(3)

    def take(name, saves):
        pool.publish(slot := pool.allocate(), name, saves, branch=False)
        pool.release(slot)

    take(b"long", 1000)
    for index in range(10):
        take(bytes([index]), 100)
    assert pool.lookup(b"long") is not None
    assert [pool.lookup(bytes([index])) is not None for index in (7, 8, 9)] == [False, True, True]
    for index in range(10, 30):
        take(bytes([index]), 100)
    assert pool.lookup(b"long") is None
