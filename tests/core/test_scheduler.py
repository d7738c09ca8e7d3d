"""The engine and its scheduler, on a back end that checks each slot of the cache."""

import zlib
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from octavo import SamplingParams, models
from octavo.engine.engine import Engine
from octavo.planning.planner import make_plan
from octavo.scheduling.pool import BlockPool
from octavo.spec.batch import NULL_BLOCK, Picked
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Device
from octavo.spec.request import Request

SIZE = 4
PLAN = make_plan(
    EngineOptions(model="none", block_size=SIZE),
    models.read_config({"model_type": "gpt2", "n_layer": 1, "vocab_size": 3}, "none"),
    Device("reference", "reference", 2**36, 1, "auto"),
)


def successor(context):
    return zlib.crc32(bytes(context)) % 3


class Ledger:
    """Each slot holds the whole context of its token, so any wrong or stale block shows."""

    def __init__(self, plan):
        self.plan, self.slots, self.computed = plan, {}, 0

    def submit(self, batch):
        assert len(batch.tokens) <= self.plan.max_num_batched_tokens
        assert len(batch.segments) <= self.plan.max_num_seqs
        self.computed += len(batch.tokens)
        tokens, contexts, touched = iter(batch.tokens), [], set()
        for start, length, blocks in batch.segments:
            assert all(NULL_BLOCK < block <= self.plan.blocks for block in blocks)
            slots = [(blocks[at // SIZE], at % SIZE) for at in range(start + length)]
            context = self.slots[slots[start - 1]] if start else ()
            assert [self.slots[slot] for slot in slots[:start]] == [
                context[: at + 1] for at in range(start)
            ]
            for slot in slots[start:]:
                assert slot not in touched
                self.slots[slot] = context = (*context, next(tokens))
                contexts.append(context)
            touched.update(slots)
        results = [Picked(successor(contexts[pick.row]), 0.0, 0, []) for pick in batch.picks]
        return lambda: results


def engine_for(**changes):
    plan = replace(PLAN, **changes)
    return Engine(plan, Ledger(plan))


def request(name, prompt, max_tokens=1, priority=0, salt="", **params):
    params = SamplingParams(temperature=0, **params)
    return Request(str(name), prompt, params, max_tokens, 0, priority=priority, cache_salt=salt)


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
    }
)


@settings(max_examples=400)
@given(
    script=st.lists(ARRIVAL | st.none() | st.integers(0, 9), min_size=8, max_size=40),
    blocks=st.integers(2, 12),
    budget=st.integers(1, 30),
    seqs=st.integers(1, 6),
    caching=st.booleans(),
    chunked=st.booleans(),
)
def test_random_traffic_finishes_right_and_leaks_nothing(
    script, blocks, budget, seqs, caching, chunked
):
    """The script's items are arrivals, steps (None) and aborts (numbers)."""
    room = blocks * SIZE
    engine = engine_for(
        blocks=blocks,
        max_num_batched_tokens=budget if chunked else room,
        max_num_seqs=seqs,
        prefix_caching=caching,
        chunked_prefill=chunked,
        by_priority=True,
    )
    requests, aborted, events, pool = [], set(), [], engine.scheduler.pool

    def step():
        running = engine.scheduler.running
        full = {b for s in running for b in s.blocks[: s.computed // SIZE]}
        before = {slot: x for slot, x in engine.backend.slots.items() if slot[0] in full}
        preemptions, computed = engine.scheduler.preemptions, engine.backend.computed
        busy = engine.busy
        events.extend(engine.step())
        assert (
            engine.backend.computed > computed
            or not busy
            or preemptions < engine.scheduler.preemptions
        )
        if engine.scheduler.preemptions == preemptions:  # else a full block may have a new owner
            assert all(engine.backend.slots[slot] is x for slot, x in before.items())
        assert pool.used == len({block for each in running for block in each.blocks})

    for item in script:
        if item is None:
            step()
        elif isinstance(item, int):
            if item < len(requests):
                engine.abort(str(item))
                aborted.add(str(item))
        else:
            prompt = item["prompt"][: room - 1]
            fitted = {"prompt": prompt, "max_tokens": min(item["max_tokens"], room - len(prompt))}
            requests.append(request(len(requests), **item | fitted))
            engine.add(requests[-1])
    for _ in range(sum(each.params.n for each in requests) * room * 2):
        if engine.busy:
            step()

    assert not engine.busy
    assert (pool.used, engine.scheduler.waiting, engine.scheduler.running) == (0, 0, [])
    assert sorted(pool.allocate() for _ in range(blocks)) == list(range(1, blocks + 1))
    for each in (each for each in requests if each.id not in aborted):
        expected = list(each.prompt)
        for _ in range(each.max_tokens):
            expected.append(successor(expected))
        for choice in range(each.params.n):
            own = [e for e in events if (e.request_id, e.choice) == (each.id, choice)]
            assert each.prompt + [event.picked.token for event in own] == expected
            assert [event.finish_reason for event in own] == [None] * (len(own) - 1) + ["length"]
            if choice == 0 and each.params.prompt_logprobs is not None:
                scored = [successor(each.prompt[:n]) for n in range(1, len(each.prompt))]
                assert [picked.token for picked in own[0].prompt_scores] == scored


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


def test_lower_priorities_go_first_and_ties_keep_their_order():
    engine = engine_for(by_priority=True, max_num_seqs=1)
    for name, priority in zip("abcd", (5, -1, 5, 0), strict=True):
        engine.add(request(name, [0], priority=priority))
    assert [event.request_id for event in drain(engine)] == ["b", "d", "a", "c"]


def test_the_pool_reuses_touched_memory_first_and_evicts_the_longest_unused():
    pool = BlockPool(4)
    first, second, unnamed = (pool.allocate() for _ in range(3))
    for block, name in ((first, b"1"), (second, b"2")):
        pool.publish(block, name)
    for block in (first, second, unnamed):
        pool.release([block], keep=True)
    pool.share(pool.lookup([b"1"]))
    pool.release([first], keep=True)
    assert [pool.allocate() for _ in range(4)] == [unnamed, 4, second, first]
    assert pool.lookup([b"1"]) == []
