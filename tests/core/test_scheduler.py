"""The engine and its scheduler, on a back end that checks each slot of the cache."""

import itertools
import time
import zlib
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo import SamplingParams, models
from octavo.engine.engine import Engine
from octavo.engine.sampling_state import uniform
from octavo.kv_cache.block_pool import BlockPool
from octavo.kv_cache.manager import KVCacheManager
from octavo.planning.planner import make_plan
from octavo.scheduling import step_limiter
from octavo.spec.batch import NULL_BLOCK, SamplerOutput
from octavo.spec.cache import CacheGroup
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Device
from octavo.spec.request import Request

SIZE = 4
PLAN = make_plan(
    EngineOptions(model="none", block_size=SIZE),
    models.read_config({"model_type": "gpt2", "n_layer": 1, "vocab_size": 3}, "none"),
    Device("reference", "reference", 2**36, 1, "auto"),
)


def successor(context, banned=()):
    token = zlib.crc32(bytes(context)) % 3
    return 0 if token in banned else token


def alone(request):
    """The answer and why it ends."""
    tokens, params = list(request.prompt), request.params
    for count in range(request.max_tokens):
        banned = set(params.stop_token_ids or ()) if count < params.min_tokens else set()
        banned |= {second for first, second in request.bad_words if count and tokens[-1] == first}
        tokens.append(successor(tokens, banned))
        if tokens[-1] in (params.stop_token_ids or ()):
            return tokens, "stop"
    return tokens, "length"


class Ledger:
    """Each slot holds its group and the whole context of its token, so any wrong block shows."""

    def __init__(self, plan, overlaps):
        self.plan, self.overlaps, self.slots, self.computed = plan, overlaps, {}, 0
        self.in_flight = []  # the batches, oldest first
        self.history = []  # for each step, its sequences, its carried rows and the steps in flight
        self._last = []

    def submit(self, batch):
        self.in_flight.append(batch)
        self.history.append((len(batch.segments), len(batch.carried), len(self.in_flight)))
        assert len(self.in_flight) <= max(self.plan.pipeline_parallel, 1 + self.overlaps)
        assert self.overlaps or not batch.carried
        for row, index in batch.carried:
            batch.tokens[row] = self._last[index].token
        assert len(batch.tokens) <= self.plan.max_num_batched_tokens
        assert len(batch.segments) <= self.plan.max_num_seqs
        self.computed += len(batch.tokens)
        tokens, contexts, touched = iter(batch.tokens), [], set()
        for start, length, tables in batch.segments:
            new = [next(tokens) for _ in range(length)]
            before = self._read(start, tables)
            own = [(*before, *new[: at + 1]) for at in range(length)]
            for index, (group, table) in enumerate(zip(self.plan.groups, tables, strict=True)):
                first = max(start + 1 - group.window, 0) if group.window else 0
                slots = {at: (table[at // SIZE], at % SIZE) for at in range(first, start + length)}
                assert all(NULL_BLOCK < block <= self.plan.blocks for block, _ in slots.values())
                for at, slot in slots.items():
                    if at < start:
                        assert self.slots[slot] == (index, before[: at + 1])
                    else:
                        assert slot not in touched
                        self.slots[slot] = index, own[at - start]
                touched.update(slots.values())
            contexts += own
        self._last = results = [
            self._pick(contexts[row], target, row in dict(batch.carried))
            for row, target, _ in batch.logits_requests
        ]

        def handle():
            assert self.in_flight.pop(0) is batch
            return results

        return handle

    def _read(self, start, tables):
        """The context so far, which every window reaches."""
        last = start - 1
        return self.slots[tables[0][last // SIZE], last % SIZE][1] if start else ()

    def _pick(self, context, draw, carried):
        if isinstance(draw, int):
            return SamplerOutput(successor(context), 0.0, 0, [])
        assert not draw.penalties or (*draw.penalties.tokens, *context[-1:] * carried) == context
        banned = {token for token in range(3) if draw.allowed and ~draw.allowed[0] >> token & 1}
        return SamplerOutput(successor(context, banned), draw.uniform, 0, [])


def engine_for(overlaps=False, **changes):
    plan = replace(PLAN, **changes)
    return Engine(plan, Ledger(plan, overlaps))


def request(name, prompt, max_tokens=1, priority=0, salt="", bad=(), **params):
    rest = {"priority": priority, "cache_salt": salt, "bad_words": bad}
    return Request(str(name), prompt, SamplingParams(**params), max_tokens, 0, **rest)


def drain(engine):
    events = []
    while engine.busy:
        events += engine.step()
    return events


ARRIVAL = st.fixed_dictionaries(
    {
        "prompt": st.builds(
            lambda run, tail: [0] * run + tail,
            st.integers(0, 13),
            st.lists(st.integers(0, 1), min_size=1, max_size=10),
        ),
        "max_tokens": st.integers(1, 12),
        "priority": st.integers(-1, 1),
        "n": st.integers(1, 3),
        "prompt_logprobs": st.sampled_from([None, None, 0]),
        "stop_token_ids": st.sampled_from([None, [2]]),
        "min_tokens": st.sampled_from([0, 3]),
        "presence_penalty": st.sampled_from([0, 0, 0, 1]),
        "bad": st.sampled_from([(), (), (), ([1, 1],)]),
    }
)


@pytest.mark.parametrize(
    "mode", [{}, {"overlaps": True}, {"pipeline_parallel": 2}, {"pipeline_parallel": 3}], ids=str
)
@settings(max_examples=200)
@given(
    script=st.lists(ARRIVAL | st.none() | st.integers(0, 9), min_size=8, max_size=40),
    blocks=st.integers(2, 12),
    budget=st.integers(1, 30),
    seqs=st.integers(1, 6),
    caching=st.booleans(),
    chunked=st.booleans(),
    paced=st.booleans(),
    windows=st.sampled_from([[None], [None, 5], [None, 2, 9, 9], [6], [3, 10]]),
)
def test_random_traffic_finishes_right_and_leaks_nothing(
    mode, script, blocks, budget, seqs, caching, chunked, paced, windows
):
    """The script's items are arrivals, steps (None) and aborts (numbers)."""
    room, groups = blocks * SIZE, tuple(CacheGroup(window, ()) for window in windows)
    budget = budget if chunked else room
    blocks = sum(group.blocks(room, budget, SIZE) for group in groups)  # just one longest sequence
    engine = engine_for(
        groups=groups,
        blocks=blocks,
        max_num_batched_tokens=budget,
        max_num_seqs=seqs,
        prefix_caching=caching,
        chunked_prefill=chunked,
        by_priority=True,
        **mode,
    )
    engine.limit_step_time(1e-12 * paced)
    requests, aborted, events, pool = [], {}, [], engine.scheduler.pool

    def step():
        running = engine.scheduler.running
        lasting = [(s, s.block_tables[0]) for s in running if windows[0] is None]
        full = {b for s, table in lasting for b in table[: s.num_computed_tokens // SIZE]}
        before = {slot: x for slot, x in engine.backend.slots.items() if slot[0] in full}
        preemptions, computed = engine.scheduler.preemptions, engine.backend.computed
        idle = not engine.busy or bool(engine.backend.in_flight)
        events.extend(engine.step())
        assert (
            engine.backend.computed > computed or idle or preemptions < engine.scheduler.preemptions
        )
        if engine.scheduler.preemptions == preemptions:  # else a full block may have a new owner
            assert all(engine.backend.slots[slot] is x for slot, x in before.items())
        engine.scheduler.cache.check_integrity(
            (s.block_tables, s.num_computed_tokens) for s in running
        )

    for item in script:
        if item is None:
            step()
        elif isinstance(item, int):
            if item < len(requests):
                engine.abort(str(item))
                aborted.setdefault(str(item), len(events))
        else:
            prompt = item["prompt"][: room - 1]
            fitted = {"prompt": prompt, "max_tokens": min(item["max_tokens"], room - len(prompt))}
            requests.append(request(len(requests), **item | fitted))
            engine.add(requests[-1])
    for _ in range(sum(each.params.n for each in requests) * room * 2):
        if engine.busy:
            step()

    assert not engine.busy
    assert not engine.backend.in_flight
    assert all(at < aborted.get(e.request_id, len(events)) for at, e in enumerate(events))
    assert (pool.used, engine.scheduler.waiting, engine.scheduler.running) == (0, 0, [])
    assert sorted(pool.allocate() for _ in range(blocks)) == list(range(1, blocks + 1))
    for each in (each for each in requests if each.id not in aborted):
        expected, reason = alone(each)
        for choice in range(each.params.n):
            own = [e for e in events if (e.request_id, e.choice) == (each.id, choice)]
            assert each.prompt + [event.sampled.token for event in own] == expected
            assert [event.finish_reason for event in own] == [None] * (len(own) - 1) + [reason]
            points = [uniform(0, choice, at) for at in range(len(each.prompt), len(expected))]
            assert [event.sampled.logprob for event in own] == points
            if choice == 0 and each.params.prompt_logprobs is not None:
                scored = [successor(each.prompt[:n]) for n in range(1, len(each.prompt))]
                assert [sampled.token for sampled in own[0].prompt_scores] == scored


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_a_pipeline_has_an_equal_step_in_flight_for_each_stage(stages):
    engine = engine_for(pipeline_parallel=stages)
    for name in range(12):
        engine.add(request(name, [1, 0], max_tokens=10))
    drain(engine)
    steady = engine.backend.history[stages : -stages - 1]
    assert set(steady) == {(12 // stages, 0, stages)}


@pytest.mark.parametrize(("stages", "fit", "sizes"), [(2, 4, {2}), (3, 4, {1, 2})])
def test_a_pipeline_stays_full_when_the_cache_holds_few_of_the_requests(stages, fit, sizes):
    engine = engine_for(pipeline_parallel=stages, blocks=fit)
    for name in range(40):
        engine.add(request(name, [1], max_tokens=SIZE - 1))
    for _ in range(stages):
        engine.step()
    steps = engine.backend.history[1 : 1 + stages]
    assert {count for count, _, _ in steps} == sizes
    assert steps[-1][2] == stages


def test_the_chunks_of_one_prompt_follow_each_other_through_a_pipeline():
    engine = engine_for(pipeline_parallel=3, max_num_batched_tokens=8)
    engine.add(request("a", [1] * 40))
    drain(engine)
    assert [depth for _, _, depth in engine.backend.history] == [1, 2, 3, 3, 3]


def test_overlapped_steps_carry_their_tokens_and_waste_none_at_the_length_limit():
    engine = engine_for(overlaps=True)
    engine.add(request("plain", [1, 0], max_tokens=6, n=2))
    drain(engine)
    assert engine.backend.history == [(2, 0, 1)] + [(2, 2, 2)] * 5
    engine.add(request("penalized", [1, 0], max_tokens=3, repetition_penalty=1.1))
    drain(engine)
    assert engine.backend.history[6:] == [(1, 0, 1)] + [(1, 1, 2)] * 2


def test_a_block_that_a_carried_token_fills_is_hit():
    engine = engine_for(overlaps=True)
    engine.add(first := request("a", [1], max_tokens=2 * SIZE))
    drain(engine)
    engine.add(request("b", alone(first)[0]))
    assert drain(engine)[0].cached_tokens == 2 * SIZE


def test_choices_share_the_prompt_even_without_prefix_caching():
    engine = engine_for(prefix_caching=False)
    engine.add(request("a", [1] * 41, max_tokens=2, n=4))
    engine.step()
    assert (engine.scheduler.pool.used, engine.backend.computed) == (10 + 4, 40 + 4)
    engine.add(request("b", [1] * 41, n=2))
    assert [e.cached_tokens for e in drain(engine) if e.request_id == "b"] == [0, 40]


def test_a_hit_needs_the_whole_prefix_and_the_same_salt():
    engine, hits = engine_for(), []
    a, b = [0] * SIZE, [1] * SIZE
    for prompt, salt in [(a + b, ""), (b + b, ""), (a + a, ""), (a + b, "x"), (a + b, "")]:
        engine.add(request("r", [*prompt, 2], salt=salt))
        hits.append(drain(engine)[0].cached_tokens)
    assert hits == [0, 0, SIZE, 0, 2 * SIZE]


HYBRID = tuple(CacheGroup(window, ()) for window in (None, 9, 9))


def test_a_window_gives_its_blocks_back():
    engine = engine_for(groups=HYBRID, max_num_batched_tokens=32)
    engine.add(request("a", [1] * 200, max_tokens=100))
    while not engine.step():
        pass
    [sequence] = engine.scheduler.running
    for _ in range(90):
        engine.step()
        assert engine.scheduler.pool.used <= len(sequence.block_tables[0]) + 2 * 3


def hit(engine, tokens):
    engine.add(request("r", tokens, max_tokens=20))
    return drain(engine)[0].cached_tokens


def test_a_hit_ends_where_every_window_still_has_its_blocks():
    engine, prompt = engine_for(groups=HYBRID, max_num_batched_tokens=8), [1] * 97
    assert [hit(engine, each) for each in (prompt, prompt, prompt[:50])] == [0, 96, 48]


def test_blocks_that_left_a_window_push_no_whole_prefix_out():
    engine = engine_for(groups=HYBRID, blocks=4 * (55 + 2 * 8), max_num_batched_tokens=8)
    prompts = [[first, second] * 100 for first in (0, 1) for second in (0, 1)]
    assert [hit(engine, each) for each in prompts * 2] == [0] * 4 + [196] * 4


def test_a_full_cache_learns_where_prompts_branch_off():
    engine = engine_for(groups=HYBRID, blocks=120, max_num_batched_tokens=8)
    hit(engine, [2] * 400)
    prompts = [[1] * 100 + [0, first, second] * 30 for first in (0, 1) for second in (0, 1)]
    assert [hit(engine, each) == 100 for each in prompts] == [False, False, True, True]


def test_choices_share_a_prompt_that_is_longer_than_the_window():
    engine = engine_for(groups=HYBRID, prefix_caching=False, max_num_batched_tokens=4)
    engine.add(request("a", [1] * 40, max_tokens=30, n=3))
    assert {event.cached_tokens for event in drain(engine) if event.choice} == {36}


def test_the_integrity_check_notices_a_leak_and_a_missing_block():
    cache, tables = KVCacheManager(replace(PLAN, groups=HYBRID)), [[], [], []]
    cache.grow(tables, 20)
    cache.check_integrity([(tables, 20)])
    with pytest.raises(RuntimeError, match="users"):
        cache.check_integrity([])
    cache.trim(tables, 24, keep=False, branch_points=())
    with pytest.raises(RuntimeError, match="lacks"):
        cache.check_integrity([(tables, 20)])


def test_lower_priorities_go_first_and_ties_keep_their_order():
    engine = engine_for(by_priority=True, max_num_seqs=1)
    for name, priority in zip("abcd", (5, -1, 5, 0), strict=True):
        engine.add(request(name, [0], priority=priority))
    assert [event.request_id for event in drain(engine)] == ["b", "d", "a", "c"]


def steps_until_answered(engine, name):
    for count in itertools.count(1):
        assert engine.busy
        if any(event.request_id == name for event in engine.step()):
            return count


HOGS = {
    "many choices": [[request("hog", [1] * 9, max_tokens=200, n=300)]],
    "many prompts": [[request(i, [i % 2] * 60 + [2] * (i % 9), max_tokens=90) for i in range(300)]],
    "a long prompt": [[request("hog", [1] * 900)]],
    "three long prompts": [[request(i, [i] * 900)] for i in range(3)],
    "prompts that wait for blocks": [[request(i, [i] * 1100, max_tokens=80)] for i in range(3)],
}


@pytest.mark.parametrize("hogs", HOGS.values(), ids=HOGS)
@pytest.mark.parametrize("before", [0, 1, 5, 30])
def test_a_short_request_waits_for_no_large_one(hogs, before):
    engine = engine_for(max_num_seqs=8, max_num_batched_tokens=24, blocks=500)
    for group in hogs:
        engine.add(*group)
    for _ in range(before):
        engine.step()
    engine.add(request("short", [2, 1, 0]))
    assert steps_until_answered(engine, "short") <= 2


def test_short_requests_do_not_starve_a_long_one():
    engine = engine_for(max_num_seqs=4, max_num_batched_tokens=16, blocks=60)
    engine.add(request("first", [0] * 100, max_tokens=20))
    engine.add(request("long", [1] * 200))
    answered = set()
    for name in range(100):
        engine.add(request(name, [2, name % 2], max_tokens=1 + name % 9))
        answered |= {event.request_id for event in engine.step()}
    assert "long" in answered


@pytest.mark.parametrize("tight", [{"max_num_seqs": 4}, {"blocks": 8}], ids=str)
def test_a_higher_priority_preempts_for_a_slot_and_for_blocks(tight):
    engine = engine_for(by_priority=True, prefix_caching=False, **tight)
    for name in range(4):
        engine.add(request(name, [1] * 5, max_tokens=3, priority=100))
    engine.step()
    engine.add(request("urgent", [0], priority=-100))
    assert steps_until_answered(engine, "urgent") == 1
    assert engine.scheduler.preemptions == 1


def test_nothing_is_preempted_in_vain():
    engine = engine_for(by_priority=True, blocks=8)
    engine.add(request("first", [1] * 17, max_tokens=3, priority=-1))
    engine.add(request("last", [2], max_tokens=3, priority=1))
    engine.step()
    engine.add(request("large", [0] * 20))
    assert steps_until_answered(engine, "large") == 3
    assert engine.scheduler.preemptions == 0


def test_the_pace_fits_steps_to_the_time_that_they_take(monkeypatch):
    engine = engine_for(blocks=2000)
    monkeypatch.setattr(time, "monotonic", lambda: engine.backend.computed / 1000)
    engine.limit_step_time(0.2)
    engine.add(request("a", [1] * 1000))
    sizes = []
    while engine.busy:
        before = engine.backend.computed
        engine.step()
        sizes.append(engine.backend.computed - before)
    assert max(sizes) <= 200
    assert min(sizes[1:-1]) >= 180


def test_a_step_carries_a_bounded_number_of_biases():
    engine = engine_for(blocks=2000)
    engine.add(request("a", [1], max_tokens=3, n=64, logit_bias=dict.fromkeys(range(2**17), 1)))
    assert len(drain(engine)) == 64 * 3
    assert max(rows for rows, _, _ in engine.backend.history) <= 2**20 // 2**17 + 1


def test_requests_that_rank_the_vocabulary_take_turns_and_hold_up_no_other(monkeypatch):
    monkeypatch.setattr(step_limiter, "_ENTRIES_OF_A_LOGPROB", 2**20 // 6)  # two a step
    engine = engine_for(blocks=2000)
    rankers = [
        replace(request(str(name), [1], max_tokens=9), logprob_token_ids=frozenset([0]))
        for name in range(8)
    ]
    for each in (*rankers, request("plain", [1], max_tokens=9)):
        engine.add(each)
    steps = []
    while engine.busy:
        steps.append([event.request_id for event in engine.step()])
    assert sum(map(len, steps)) == 9 * 9
    plain = [at for at, names in enumerate(steps) if "plain" in names]
    assert plain == list(range(plain[0], plain[0] + 9))
    assert max(len(set(names) - {"plain"}) for names in steps[plain[1] :]) <= 3
    assert len({name for names in steps[plain[1] : plain[-1]] for name in names}) == 9


def test_the_pool_reuses_touched_memory_first_and_evicts_the_longest_unused():
    pool = BlockPool(4)
    first, second, unnamed = (pool.allocate() for _ in range(3))
    for block, name in ((first, b"1"), (second, b"2")):
        pool.publish(block, name)
    for block in (first, second, unnamed):
        pool.release([block], keep=True)
    pool.share([pool.lookup(b"1")])
    pool.release([first], keep=True)
    assert [pool.allocate() for _ in range(4)] == [unnamed, 4, second, first]
    assert pool.lookup(b"1") == NULL_BLOCK
