"""The store of responses, and the blocks that Responses and Messages are made of."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from server.test_budget import SIZE, status
from server.test_parsers import cut

from octavo.server.common.blocks import Blocks
from octavo.server.common.calling import Calling, Calls
from octavo.server.common.reply import Delta
from octavo.server.common.schemas import Conversation
from octavo.server.core.budget import Budget, Claim
from octavo.server.core.options import ApiOptions
from octavo.server.core.store import Store, Stored


def entry(size):
    return Stored(bytes(size), b"", ())


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, SIZE // 7), st.integers(0, 6))))
def test_the_store_keeps_to_its_share_its_time_and_its_owners(moves):
    budget, now, born = Budget(SIZE), 0, {}
    store = Store(budget, 10, lambda: now)
    for name, (owner, size, wait) in enumerate(moves):
        now += wait
        assert store.put(owner, name, entry(size)) == (entry(size).size <= SIZE // 8)
        assert bool(store.get(owner, name)) == (entry(size).size <= SIZE // 8)
        born[owner, name] = now
        alive = {(o, n): found for o in range(3) for _, n in born if (found := store.get(o, n))}
        assert all(now - born[each] < 10 for each in alive)
        assert budget.stored == sum(each.size for each in alive.values()) <= SIZE // 8


def test_a_key_that_fills_the_store_pushes_out_its_own_oldest():
    store = Store(Budget(SIZE), 10)
    store.put(0, "quiet", entry(1000))
    for name in range(500):
        store.put(1, name, entry(1000))
    assert [bool(store.get(*each)) for each in [(0, "quiet"), (1, 0), (1, 499)]] == [1, 0, 1]


def test_a_full_store_keeps_out_no_request_and_claims_leave_it_its_bytes():
    budget = Budget(SIZE)
    assert Store(budget, 10).put(0, "a", entry(SIZE // 8 - 1000))
    assert status(Claim(budget), {"n": budget.most}) == 200
    while status(Claim(budget), {"n": SIZE // 1000}) == 200:
        pass
    assert budget.most < budget.used <= SIZE - budget.stored


@pytest.mark.parametrize("seed", range(40))
def test_blocks_keep_the_models_order_wherever_its_text_is_cut(seed):
    rng, expected, text = random.Random(seed), [], ""
    for number in range(rng.randint(1, 5)):
        if rng.random() < 0.5 and not (expected and expected[-1][0] == "text"):
            expected.append(("text", f"Wörd {number}"))
            text += expected[-1][1]
        else:
            expected.append(("call", f'{{"n": {number}}}'))
            text += f'<tool_call>{{"name": "f", "arguments": {expected[-1][1]}}}</tool_call>'
    conversation = Conversation(messages=[{"role": "user"}], tools=[{"function": {"name": "f"}}])
    calling = Calling(
        conversation, ApiOptions(enable_auto_tool_choice=True, tool_call_parser="hermes")
    )
    for pieces in ([text], list(text), cut(text, rng.sample(range(999), 3))):
        calls, blocks = Calls(calling, calling.format), Blocks()
        for index, piece in enumerate(pieces, 1):
            list(blocks.add(Delta("", *calls.push(piece, index == len(pieces)), None)))
        assert [(each.kind, each.text) for each in blocks] == expected
