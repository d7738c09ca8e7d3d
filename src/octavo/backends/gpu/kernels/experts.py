"""A mixture of experts. Every grid follows from the count of tokens, so the host never waits.

A pair is a token and one of its experts, numbered token by token. Routing lists the pairs of each
expert, and a tile of the grouped matmul takes its rows from one such list.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from octavo.backends.gpu.kernels.matrices import multiply_tile


@dataclass(frozen=True)
class Router:
    """The settings of `ops.Route`."""

    experts: int
    top: int
    sigmoid: bool
    normalize: bool
    scale: float
    groups: int
    top_groups: int


@triton.jit
def _first_best(x: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(x == tl.max(x, 1, keep_dims=True), index, 2**30), 1, keep_dims=True)


@triton.jit
def _in_best_groups(merits: tl.tensor, expert: tl.tensor, router: tl.constexpr) -> tl.tensor:
    size: tl.constexpr = router.experts // router.groups
    group, totals = expert // size, tl.full(merits.shape, float("-inf"), tl.float32)
    for each in range(router.groups):
        own = tl.where(group == each, merits, float("-inf"))
        total = tl.max(own, 1, keep_dims=True)
        if size > 1:
            rest = tl.where(expert == _first_best(own, expert), float("-inf"), own)
            total += tl.max(rest, 1, keep_dims=True)
        totals = tl.where(group == each, total, totals)
    for _ in range(router.top_groups):
        totals = tl.where(group == _first_best(totals, group), float("-inf"), totals)
    return tl.where(totals == float("-inf"), merits, float("-inf"))


@triton.jit(do_not_specialize=["tokens"])
def route(
    logits: tl.tensor,
    bias: tl.tensor,
    expert_scales: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    chosen: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    tokens: int,
    router: tl.constexpr,
    tables: tl.constexpr,
    rows: tl.constexpr,
    width: tl.constexpr,
    places: tl.constexpr,
) -> None:
    """`counts` start at zero, and `lists` are [expert, tokens]. A row of padding, which has the
    cache's slot 0, chooses the expert -1."""
    token = (tl.program_id(0) * rows + tl.arange(0, rows))[:, None]
    expert, place = tl.arange(0, width)[None, :], tl.arange(0, places)[None, :]
    real = expert < router.experts
    x = tl.load(logits + token * router.experts + expert, real & (token < tokens), other=0.0)
    if router.sigmoid:
        scores = tl.sigmoid(x)
    else:
        x = tl.where(real, x, float("-inf"))
        scores = tl.exp(x - tl.max(x, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    merits = scores if bias is None else scores + tl.load(bias + expert, real, other=0.0)
    # A NaN ranks first, and so reaches the result.
    merits = tl.where(real, tl.where(merits < 1e30, tl.maximum(merits, -1e30), 1e30), float("-inf"))
    if router.top_groups < router.groups:
        merits = _in_best_groups(merits, expert, router)

    picks, shares = tl.zeros((rows, places), tl.int32), tl.zeros((rows, places), tl.float32)
    for each in range(router.top):
        best = _first_best(merits, expert)
        score = tl.sum(tl.where(expert == best, scores, 0.0), 1, keep_dims=True)
        picks, shares = tl.where(place == each, best, picks), tl.where(place == each, score, shares)
        merits = tl.where(expert == best, float("-inf"), merits)
    if router.normalize:
        shares /= tl.sum(shares, 1, keep_dims=True) + 1e-20
    if expert_scales is not None:
        shares *= tl.load(expert_scales + picks)

    pair, inside = token * router.top + place, (token < tokens) & (place < router.top)
    live = inside & (tl.load(slots + token * tables, token < tokens, other=0) != 0)
    tl.store(weights + pair, shares * router.scale, inside)
    tl.store(chosen + pair, tl.where(live, picks, -1), inside)
    at = tl.atomic_add(counts + picks, 1, live, sem="relaxed")
    tl.store(lists + picks.to(tl.int64) * tokens + at, pair, live)


@triton.jit(do_not_specialize=["tokens"])
def grouped_matmul(
    x: tl.tensor,
    x_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    out: tl.tensor,
    tokens: int,
    shape: tl.constexpr,
    experts: tl.constexpr,
    width: tl.constexpr,
    sharing: tl.constexpr,
    rows: tl.constexpr,
    outputs: tl.constexpr,
) -> None:
    """`out` has a row for each pair, and `x` for each `sharing` of them."""
    across: tl.constexpr = (shape.outputs + outputs - 1) // outputs
    tile, index = tl.program_id(0) // across, tl.arange(0, width)
    sizes = tl.load(counts + index, index < experts, other=0)
    tiles = (sizes + rows - 1) // rows
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32), 0).to(tl.int64)
    if expert >= experts:  # the grid has room for the worst case
        return
    count = tl.load(counts + expert)
    at = (tile - tl.sum(tl.where(before, tiles, 0), 0)) * rows + tl.arange(0, rows)
    pair = tl.load(lists + expert * tokens + tl.minimum(at, count - 1)).to(tl.int64)
    output = tl.program_id(0) % across * outputs + tl.arange(0, outputs)
    read = output if shape.outputs % outputs == 0 else tl.minimum(output, shape.outputs - 1)

    first = expert * shape.outputs
    groups: tl.constexpr = (shape.inputs + shape.group - 1) // shape.group
    if scales is None:
        codes += first * shape.inputs
    else:
        codes += first * (shape.padded * shape.code.bits // 8)
        scales += first * groups
    if zeros is not None:
        zeros += first * groups
    if factors is not None:
        factors += first
    result = multiply_tile(
        x, x_scales, codes, scales, zeros, factors, pair // sharing, read, 0, 1, shape
    )
    if bias is not None:
        result += tl.load(bias + first + read)[:, None]
    inside = (at < count)[None, :] & (output < shape.outputs)[:, None]
    tl.store(out + pair[None, :] * shape.outputs + output[:, None], result, inside)


@triton.jit
def combine(
    results: tl.tensor,
    weights: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    top: tl.constexpr,
    size: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * columns + tl.arange(0, columns)
    live = (column < size) & (tl.load(chosen + token * top) >= 0)
    total = tl.zeros((columns,), tl.float32)
    for place in tl.static_range(top):
        pair = token * top + place
        result = tl.load(results + pair * size + column, live, other=0.0)
        total += result.to(tl.float32) * tl.load(weights + pair)
    tl.store(out + token * size + column, total, column < size)
