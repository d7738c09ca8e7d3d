"""The budget and the estimates, and the JSON writer that keeps answers within them."""

import json
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo.server.common import costs
from octavo.server.core import limits
from octavo.server.core.budget import Budget, Claim, Pool, Share
from octavo.server.core.encoding import Later, pieces
from octavo.server.core.errors import describe
from octavo.spec.errors import RequestError

SIZE = 1_000_000
TEXT = st.text('{[,:"\\ é😀', max_size=6)
JSON = st.recursive(
    st.none() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=4),
)


def status(claim, parts, *shares):
    try:
        claim.hold(parts, *shares)
    except RequestError as error:
        return describe(error)[0]
    return 200


@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from("ab"), st.integers(0, SIZE))))
def test_claims_add_up_and_never_pass_the_budget(moves):
    budget = Budget(SIZE)
    claims, held = [Claim(budget) for _ in range(6)], {}
    for owner, part, size in moves:
        wanted = held | {(owner, part): size}
        total = sum(value for (each, _), value in wanted.items() if each == owner)
        outcome = status(claims[owner], {part: size})
        assert (outcome == 400) == (total > SIZE * 3 / 4)
        assert outcome == 200 or size > held.get((owner, part), 0)
        held = wanted if outcome == 200 else held
        assert budget.used == sum(held.values()) <= SIZE
    for claim in claims:
        claim.__exit__()
    assert budget.used == 0


@pytest.mark.parametrize("size", [SIZE * 3 // 4, SIZE // 10, SIZE // 100])
def test_claims_of_any_size_leave_room_for_smaller_ones(size):
    budget = Budget(SIZE)
    while (outcome := status(Claim(budget), {"n": size})) == 200:
        pass
    assert outcome == 429
    assert status(Claim(budget), {"n": size // 64}) == 200


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, SIZE // 2), st.integers(1, 4))))
def test_a_pool_counts_only_its_largest_pieces(moves):
    budget, pool = Budget(SIZE), Pool("slots", 3)
    claims, held = [Claim(budget) for _ in range(6)], {}
    for owner, size, count in moves:
        if status(claims[owner], {}, Share("n", pool, size, count)) == 200:
            held[owner] = [size] * count
        largest = sorted(size for each in held.values() for size in each)[-3:]
        assert budget.used == sum(largest) <= SIZE
    for claim in claims:
        claim.__exit__()
    assert (budget.used, budget._pools) == (0, {})


def test_brief_work_and_begun_answers_may_use_the_reserve():
    budget = Budget(SIZE)
    large, new, begun = (Claim(budget) for _ in range(3))
    begun.hold({"max_tokens": SIZE // 10})
    large.hold({"n": SIZE * 65 // 100})
    assert status(new, {"n": SIZE // 10}) == 429
    new.reserver("the tokenizer")(SIZE // 10)
    assert status(new, {"prompt": SIZE // 1000}) == 200
    begun.admitted = True
    assert status(begun, {"max_tokens": SIZE // 5}) == 200
    assert status(begun, {"max_tokens": SIZE // 4 - SIZE // 100}) == 429
    assert status(Claim(budget), {"n": SIZE // 1000}) == 200


def test_a_claim_whose_client_left_may_only_shrink():
    claim = Claim(Budget(SIZE))
    claim.hold({"n": 10})
    claim.abandoned = True
    assert (status(claim, {"n": 11}), status(claim, {"n": 9})) == (499, 200)
    with pytest.raises(RequestError, match="hung up"):
        claim.reserver("n")(9)  # for another window of the same size


def blanked(value):
    if isinstance(value, dict):
        return {str(index): blanked(each) for index, each in enumerate(value.values())}
    return [blanked(each) for each in value] if isinstance(value, list) else 0


@given(JSON, st.booleans())
def test_signs_within_strings_are_no_values(value, escaped):
    signs = [
        json.dumps([each, [0] * 5000], ensure_ascii=escaped) for each in (value, blanked(value))
    ]
    assert costs.of_values(signs[0].encode()) == costs.of_values(signs[1].encode())


@pytest.mark.parametrize(("item", "most"), [(b"0", limits.VALUES), (b"[]", limits.CONTAINERS)])
def test_too_many_values_are_refused_before_they_are_parsed(item, most):
    assert costs.of_values(b"[%s]" % b",".join([item] * (most - 1)))
    with pytest.raises(RequestError, match=f"{most} JSON"):
        costs.of_values(b"[%s]" % b",".join([item] * (most + 1)))


def test_keys_have_a_limit_of_their_own_above_that_of_a_bias():
    assert costs.of_values(b"{%s}" % b",".join([b'"0":0'] * (limits.TOKEN_IDS + 10_000)))
    with pytest.raises(RequestError, match="JSON keys"):
        costs.of_values(b"{%s}" % b",".join([b'"0":0'] * (limits.KEYS + 1)))


@given(JSON, st.integers(1, 3), st.integers(0, 9000))
def test_json_that_is_written_late_is_the_same(value, batch, count):
    def late(each):
        if isinstance(each, dict):
            return {key: late(item) for key, item in each.items()}
        return Later(map(late, each), batch) if isinstance(each, list) else each

    text = "".join(pieces([late(value), array("i", range(count))]))
    assert text.isascii()
    assert json.loads(text) == [value, list(range(count))]
