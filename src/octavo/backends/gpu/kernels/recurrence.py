"""The recurrent layers' two operations, over a ragged batch.

An item is a segment's first row, its length, the slot of its state or -1 for zeros, and then for
each save the count of tokens before it, and for each its slot or -1. Padding has the length 0.
A program takes some of a state's channels through the whole segment.
"""

import triton
import triton.language as tl

from octavo.backends.arrays import SAVES
from octavo.spec.ops import L2_EPSILON

_SAVES = tl.constexpr(SAVES)
_FIELDS = tl.constexpr(3 + 2 * SAVES)
_EPSILON = tl.constexpr(L2_EPSILON)


@triton.jit
def convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    items: tl.tensor,
    out: tl.tensor,
    size: tl.constexpr,
    taps: tl.constexpr,
    silu: tl.constexpr,
    tokens: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """A state is the last `taps - 1` inputs."""
    item = items + tl.program_id(0) * _FIELDS
    row, length, source = tl.load(item).to(tl.int64), tl.load(item + 1), tl.load(item + 2)
    if length == 0:
        return
    column = (tl.program_id(1) * columns + tl.arange(0, columns))[None, :]
    real, history = column < size, taps - 1
    own, before = x + row * size + column, states + (source.to(tl.int64) + 1) * history * size
    before += column
    for start in range(0, length, tokens):
        token = (start + tl.arange(0, tokens))[:, None]
        live = real & (token < length)
        y = tl.zeros((tokens, columns), tl.float32)
        for tap in tl.static_range(taps):
            seen = _inputs(own, before, token + tap - history, live, source, size)
            y += seen * tl.load(weight + column * taps + tap, real, other=0.0)
        if bias is not None:
            y += tl.load(bias + column, real, other=0.0)
        tl.store(out + (row + token) * size + column, y * tl.sigmoid(y) if silu else y, live)

    kept = tl.arange(0, triton.next_power_of_2(taps - 1))[:, None]
    for save in range(_SAVES):
        count, slot = tl.load(item + 3 + save), tl.load(item + 3 + _SAVES + save).to(tl.int64)
        wanted = real & (kept < history) & (slot >= 0)
        last = _inputs(own, before, count - history + kept, wanted, source, size)
        tl.debug_barrier()  # the slot may be the one that other threads are still reading
        tl.store(states + (slot * history + kept) * size + column, last, wanted)


@triton.jit
def _inputs(
    own: tl.tensor,
    before: tl.tensor,
    token: tl.tensor,
    mask: tl.tensor,
    source: tl.tensor,
    size: tl.constexpr,
) -> tl.tensor:
    """Tokens below 0 are in the state, which ends at `before`."""
    offset = token.to(tl.int64) * size
    earlier = tl.load(before + offset, mask & (token < 0) & (source >= 0), other=0.0)
    return earlier + tl.load(own + offset, mask & (token >= 0), other=0.0)


@triton.jit
def recur(
    qkv: tl.tensor,
    gates: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    skip: tl.tensor,
    states: tl.tensor,
    items: tl.tensor,
    out: tl.tensor,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    tokens: tl.constexpr,
    keys: tl.constexpr,
    values: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    """States are [slot, head, value channel, key channel]. It takes `tokens` at a time."""
    item = items + tl.program_id(0) * _FIELDS
    row, length, source = tl.load(item).to(tl.int64), tl.load(item + 1), tl.load(item + 2)
    if length == 0:
        return
    head, key = tl.program_id(1), tl.arange(0, keys)[None, :]
    value = tl.program_id(2) * values + tl.arange(0, values)
    cells = states + (head * value_size + value[:, None]) * key_size + key
    real, slot_size = (
        (value[:, None] < value_size) & (key < key_size),
        heads * value_size * key_size,
    )
    state = tl.load(cells + source.to(tl.int64) * slot_size, real & (source >= 0), other=0.0)
    state = state.to(tl.float32)
    rate, bias = -tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head)
    wide: tl.constexpr = key_heads * key_size
    place, done = head * value_size + value[None, :], length * 0
    for save in range(_SAVES):
        count, slot = tl.load(item + 3 + save), tl.load(item + 3 + _SAVES + save).to(tl.int64)
        for start in range(done, count, tokens):
            token = (start + tl.arange(0, tokens))[:, None]
            live, at = token < count, row + token
            line = qkv + at * (2 * wide + heads * value_size)
            own = line + head // (heads // key_heads) * key_size + key
            q = tl.load(own, live & (key < key_size), other=0.0)
            k = tl.load(own + wide, live & (key < key_size), other=0.0)
            inside = live & (value[None, :] < value_size)
            v = tl.load(line + 2 * wide + place, inside, other=0.0)
            gate = gates + at * (2 * heads if skip is None else heads) + head
            dt = tl.where(live, _softplus(tl.load(gate, live, other=0.0) + bias), 0.0)
            if skip is None:
                q = _unit(q) * key_size**-0.5
                k, beta = _unit(k), tl.sigmoid(tl.load(gate + heads, live, other=0.0))
            else:
                beta = dt
            if tokens == 1:
                state, y = _token(state, q, k, v, dt * rate, beta, skip is None)
            else:
                state, y = _chunk(state, q, k, v, dt * rate, beta, skip is None, precision)
            if skip is not None:
                y += v * tl.load(skip + head)
            tl.store(out + at * (heads * value_size) + place, y, inside)
        done = count
        tl.store(cells + slot * slot_size, state, real & (slot >= 0))


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Where 1 + e would lose the digits of e, a series takes over."""
    e = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(e < 0.01, e * (1 - e * (0.5 - e / 3)), tl.log(1 + e))


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + _EPSILON)


@triton.jit
def _token(
    state: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    delta: tl.constexpr,
) -> tl.tensor:
    state *= tl.exp(log_decay)
    u = tl.trans(v)
    if delta:
        u -= tl.sum(state * k, 1, keep_dims=True)
    state += u * beta * k
    return state, tl.sum(state * q, 1)[None, :]


@triton.jit
def _chunk(
    state: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    delta: tl.constexpr,
    precision: tl.constexpr,
) -> tl.tensor:
    """Sixteen tokens by matmuls. Each sees the state from before them, and what the earlier ones
    add to it, both as they have decayed. Under the delta rule, their u solve (1 + A) u = b."""
    i, j = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    so_far = tl.sum(tl.where(j <= i, tl.trans(log_decay), 0.0), 1, keep_dims=True)
    between = tl.exp(tl.where(j <= i, so_far - tl.trans(so_far), float("-inf")))
    old, u = tl.trans(state), v * beta
    if delta:
        u -= tl.dot(k, old, input_precision=precision) * (tl.exp(so_far) * beta)
        a = tl.dot(k, tl.trans(k), input_precision=precision) * between * beta
        # The inverse of blocks on the diagonal gives that of blocks of twice the size.
        inverse = tl.where(i == j, 1.0, tl.where((i ^ j == 1) & (j < i), -a, 0.0))
        for level in tl.static_range(1, 4):
            corner = tl.where(((i ^ j) >> level == 1) & (j < i), a, 0.0)
            corner = tl.dot(inverse, corner, input_precision=precision)
            inverse -= tl.dot(corner, inverse, input_precision=precision)
        u = tl.dot(inverse, u, input_precision=precision)
    y = tl.dot(q, old, input_precision=precision) * tl.exp(so_far)
    scores = tl.dot(q, tl.trans(k), input_precision=precision) * between
    y = tl.dot(scores, u, y, input_precision=precision)
    total = tl.sum(log_decay)
    u = tl.trans(u * tl.exp(total - so_far))
    return tl.dot(u, k, state * tl.exp(total), input_precision=precision), y
