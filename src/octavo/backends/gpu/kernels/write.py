"""QK-norm, RoPE, quantizing and the write to the cache, in one kernel."""

import triton
import triton.language as tl

from octavo.backends.gpu.kernels.centres import balance_queries, centre_keys, pairing
from octavo.backends.gpu.kernels.numbers import clip, encode, hadamard, rint, spread
from octavo.spec import formats

_GROUP = tl.constexpr(formats.GROUP)
_DIVISORS = tl.constexpr(formats.INT4_DIVISORS)
_TRIES = tl.constexpr(len(formats.INT4_DIVISORS))


@triton.jit(do_not_specialize=["tokens", "table", "fine_table", "watched"])
def write(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    static: tl.tensor,
    statistics: tl.tensor,
    angles: tl.tensor,
    queries: tl.tensor,
    factors: tl.tensor,
    terms: tl.tensor,
    k_codes: tl.tensor,
    k_scales: tl.tensor,
    v_codes: tl.tensor,
    v_scales: tl.tensor,
    fine_k_codes: tl.tensor,
    fine_k_scales: tl.tensor,
    fine_v_codes: tl.tensor,
    fine_v_scales: tl.tensor,
    seen: tl.tensor,
    tokens: int,
    table: int,
    fine_table: int,
    watched: int,
    score_scale: float,
    epsilon: tl.constexpr,
    heads: tl.constexpr,
    fine_heads: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    """A program takes `rows` head vectors of one kind: the first Q, the next K, the last V.

    Q goes to `queries`, scaled for its dot product with a key's codes. In float16 it may not hold
    that scale, which then goes to `factors`. `centres.py` explains `statistics` and `terms`.
    If the step is watched, `seen` gets all three as they are before the cache's format.
    """
    k: tl.constexpr = heads.k
    v: tl.constexpr = heads.v
    slots, fine_slots = slots + table, slots + fine_table
    q_programs = tl.cdiv(tokens * heads.queries, rows)
    kv_programs = tl.cdiv(tokens * heads.written, rows)
    program = tl.program_id(0) - q_programs
    if program < 0:
        token, head = _place(program + q_programs, heads.queries, rows)
        at = head * k.size
        q = _read(qkv, cos, sin, q_norm, seen, watched, token, at, tokens, epsilon, k, heads)
        kv_head = head // (heads.queries // heads.kv)
        if statistics is not None:
            q, products = balance_queries(q, statistics, kv_head, heads)
            if terms is not None:
                place = (token * heads.queries + head) * k.padded + tl.arange(0, k.padded)[None, :]
                tl.store(terms + place, products * score_scale, token < tokens)
        scale = score_scale * tl.load(static + kv_head)
        _write_queries(q, queries, factors, scale, token, head, tokens, k, heads)
    elif program < kv_programs:
        token, head = _place(program, heads.kv, rows)
        at = (heads.queries + head) * k.size
        key = _read(qkv, cos, sin, k_norm, seen, watched, token, at, tokens, epsilon, k, heads)
        if statistics is not None:
            position = tl.load(positions + token, token < tokens, other=0)
            key = centre_keys(key, statistics, angles, position, head, heads)
        key, k_rows = hadamard(key, k.hadamard_stages), (static, token, head, tokens)
        _write_cache(key, k_codes, k_scales, slots, k_rows, k, heads)
        if heads.coarse:
            _write_cache(key, fine_k_codes, fine_k_scales, fine_slots, k_rows, fine_heads.k, heads)
    else:
        token, head = _place(program - kv_programs, heads.kv, rows)
        at = (heads.queries + heads.kv) * k.size + head * v.size
        x = _read(qkv, None, None, None, seen, watched, token, at, tokens, epsilon, v, heads)
        x, v_rows = hadamard(x, v.hadamard_stages), (static + heads.kv, token, head, tokens)
        _write_cache(x, v_codes, v_scales, slots, v_rows, v, heads)
        if heads.coarse:
            _write_cache(x, fine_v_codes, fine_v_scales, fine_slots, v_rows, fine_heads.v, heads)


@triton.jit(do_not_specialize=["tokens", "watched"])
def write_latent_queries(
    qkv: tl.tensor,
    static: tl.tensor,
    queries: tl.tensor,
    factors: tl.tensor,
    seen: tl.tensor,
    tokens: int,
    watched: int,
    score_scale: float,
    heads: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    """As `write` does for Q, but for their dot product with a value's codes."""
    v: tl.constexpr = heads.v
    token, head = _place(tl.program_id(0), heads.queries, rows)
    at = heads.width + (head - heads.queries) * v.size
    x = _read(qkv, None, None, None, seen, watched, token, at, tokens, 0.0, v, heads)
    scale = score_scale * tl.load(static + heads.kv)
    _write_queries(x, queries, factors, scale, token, head, tokens, v, heads)


@triton.jit
def _place(program: tl.tensor, count: tl.constexpr, rows: tl.constexpr) -> tl.tensor:
    index = (program * rows + tl.arange(0, rows))[:, None]
    return (index // count).to(tl.int64), index % count


@triton.jit
def _read(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    seen: tl.tensor,
    watched: int,
    token: tl.tensor,
    at: tl.tensor,
    tokens: int,
    epsilon: tl.constexpr,
    side: tl.constexpr,
    heads: tl.constexpr,
) -> tl.tensor:
    pairs: tl.constexpr = heads.rope_pairs
    channel = tl.arange(0, side.padded)[None, :]
    real = channel < side.size
    mask = real & (token < tokens)
    vector = token * heads.width + at
    x = tl.load(qkv + vector + channel, mask, other=0.0)
    if weight is not None:
        shrink = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / side.size + epsilon)
        x = x * shrink * tl.load(weight + channel, real, other=0.0)
    if cos is not None:
        rotates = channel < 2 * pairs
        partner, pair, first = pairing(channel, pairs, heads.interleaved)
        y = tl.load(qkv + vector + partner, mask & rotates, other=0.0)
        if weight is not None:
            y = y * shrink * tl.load(weight + partner, rotates, other=0.0)
        x *= tl.load(cos + token * pairs + pair, mask & rotates, other=1.0)
        x += tl.where(first, -y, y) * tl.load(sin + token * pairs + pair, mask & rotates, other=0.0)
    tl.store(seen + vector + channel, x, mask & (watched != 0))
    return x


@triton.jit
def _write_queries(
    x: tl.tensor,
    queries: tl.tensor,
    factors: tl.tensor,
    scale: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    tokens: int,
    side: tl.constexpr,
    heads: tl.constexpr,
) -> None:
    x = hadamard(x, side.hadamard_stages)
    vector = token * heads.queries + head
    if factors is None:
        x *= scale
    else:
        # A power of two brings the vector into float16's range, and rounds nothing.
        largest = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 1e-30)
        unit = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        x /= unit
        tl.store(factors + vector, scale * unit, token < tokens)
    channel = tl.arange(0, side.padded)[None, :]
    tl.store(queries + vector * side.padded + channel, x, token < tokens)


@triton.jit
def _write_cache(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    side: tl.constexpr,
    heads: tl.constexpr,
) -> None:
    code: tl.constexpr = side.code
    static, token, head, tokens = rows
    live = token < tokens
    slot = tl.load(slots + token * heads.tables, live, other=0)
    block, offset = slot // heads.block_size, slot % heads.block_size
    vector = head * heads.block_size + offset
    if code.bits == 4:
        stored, fitted = _search_int4(x, side.groups, side.size)
        group = tl.arange(0, fitted.shape[1])[None, :]
        place = block * side.scales_stride + vector * side.groups + group
        tl.store(scales + place, fitted, live & (group < side.groups))
    elif side.groups:
        largest = tl.max(tl.abs(x), 1, keep_dims=True) + _nan_if_broken(x)
        scale = tl.div_rn(largest, code.largest).to(tl.bfloat16)
        tl.store(scales + block * side.scales_stride + vector, scale, live)
        stored = encode(_divide(x, scale.to(tl.float32)), code)
    else:
        stored = encode(_divide(x, tl.load(static + head)), code)
    column = tl.arange(0, stored.shape[1])[None, :]
    row = codes + block * side.stride + vector * side.row
    at = column
    if side.halved:
        at = column // 2 % 2 * ((side.row + 2) // 4 * 2) + column // 4 * 2 + column % 2
    tl.store(row + at, stored, live & (column < side.row))


@triton.jit
def _nan_if_broken(x: tl.tensor) -> tl.tensor:
    """Zero for a finite row. Integer codes cannot hold a NaN, so their scale has to."""
    return tl.sum(x * 0.0, 1, keep_dims=True)


@triton.jit
def _divide(x: tl.tensor, by: tl.tensor) -> tl.tensor:
    return tl.div_rn(x, tl.broadcast_to(tl.where(by != 0, by, 1.0), x.shape))


@triton.jit
def _search_int4(x: tl.tensor, groups: tl.constexpr, size: tl.constexpr) -> tl.tensor:
    """Returns pairs of codes, and a scale for each 32 channels."""
    width: tl.constexpr = x.shape[1]
    high, low = _group_max(x, groups, size), -_group_max(-x, groups, size)
    extreme = tl.where(high >= -low, high, low)
    unit = _divide(x, spread(extreme, width))
    best = tl.full(extreme.shape, -1.0, tl.float32)
    best_fit, best_divisor = best, best
    for index in tl.static_range(_TRIES):
        codes = rint(clip(unit * -_DIVISORS[index], -8.0, 7.0))
        along = _group_sum(codes * unit, groups, size)
        fit = tl.div_rn(along, tl.maximum(_group_sum(codes * codes, groups, size), 1.0))
        better = fit * along > best
        best = tl.where(better, fit * along, best)
        best_fit = tl.where(better, fit, best_fit)
        best_divisor = tl.where(better, _DIVISORS[index], best_divisor)
    codes = rint(clip(unit * -spread(best_divisor, width), -8.0, 7.0)).to(tl.int32) + 8
    even, odd = tl.split(tl.reshape(codes, (x.shape[0], width // 2, 2)))
    return (even | (odd << 4)).to(tl.uint8), best_fit * extreme + _nan_if_broken(x)


# In these two, a head's last group takes the channels that are left over.


@triton.jit
def _group_sum(x: tl.tensor, groups: tl.constexpr, size: tl.constexpr) -> tl.tensor:
    sums = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // _GROUP, _GROUP)), 2)
    if size > groups * _GROUP:
        last = tl.arange(0, sums.shape[1])[None, :] >= groups - 1
        sums = tl.where(last, tl.sum(tl.where(last, sums, 0.0), 1, keep_dims=True), sums)
    return sums


@triton.jit
def _group_max(x: tl.tensor, groups: tl.constexpr, size: tl.constexpr) -> tl.tensor:
    highs = tl.max(tl.reshape(x, (x.shape[0], x.shape[1] // _GROUP, _GROUP)), 2)
    if size > groups * _GROUP:
        last = tl.arange(0, highs.shape[1])[None, :] >= groups - 1
        highs = tl.where(last, tl.max(tl.where(last, highs, 0.0), 1, keep_dims=True), highs)
    return highs
