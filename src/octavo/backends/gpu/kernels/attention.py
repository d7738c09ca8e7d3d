"""Ragged paged attention, with an online softmax in float32.

A tile's rows are the query heads of one KV head, token after token, so they share each read. The
host lists the tiles of a step. A decode's context is split into parts, which `merge` joins.
"""

# A kernel grows its tuples as it is unrolled.
# mypy: disable-error-code="assignment"

import math

import triton
import triton.language as tl

from octavo.backends.gpu.kernels.numbers import spread
from octavo.backends.gpu.kernels.planes import decode_plane, join_planes, split_planes
from octavo.spec import formats

_GROUP = tl.constexpr(formats.GROUP)
_LOG2_E = tl.constexpr(math.log2(math.e))
_LOWEST = tl.constexpr(-3e38)  # finite, so that a row that has seen nothing yet makes no NaN


@triton.jit(do_not_specialize=["cache_group"])
def attention(
    queries: tl.tensor,
    factors: tl.tensor,
    latent_queries: tl.tensor,
    latent_factors: tl.tensor,
    k_codes: tl.tensor,
    k_scales: tl.tensor,
    v_codes: tl.tensor,
    v_scales: tl.tensor,
    static: tl.tensor,
    sinks: tl.tensor,
    items: tl.tensor,
    tables: tl.tensor,
    out: tl.tensor,
    masses: tl.tensor,
    cache_group: int,
    heads: tl.constexpr,
    window: tl.constexpr,
    causal: tl.constexpr,
    tokens: tl.constexpr,
    rows: tl.constexpr,
    keys: tl.constexpr,
) -> None:
    """An item is a segment's first row, its first position, its length, the place of its block
    table, and two numbers: the first of the tile's (token, head) pairs and nothing or, with
    `masses`, a part of the context and the count of parts. Then an item is up to `tokens` of a
    decode's tokens, and `out` has so many rows for each.
    """
    group: tl.constexpr = heads.queries // heads.kv
    index, kv_head = tl.program_id(0) // heads.kv, tl.program_id(0) % heads.kv
    item = items + index * 6
    row, start, length = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    table, place = tables + tl.load(item + 3) * heads.tables + cache_group, tl.load(item + 4)
    if length == 0:  # padding
        return

    first = place if masses is None else tl.program_id(1) * rows
    pair = first + tl.arange(0, rows)
    token, head = pair // group, kv_head * group + pair % group
    live, position = token < length, start + token
    vector = (row + token).to(tl.int64) * heads.queries + head
    # For the keys, and for a latent.
    q = (_load_queries(queries, factors, vector, live, heads.k),)
    if latent_queries is not None:
        q += (_load_queries(latent_queries, latent_factors, vector, live, heads.v),)

    earliest = start + first // group
    begin = tl.maximum(earliest - window + 1, 0) if window else earliest * 0
    ahead: tl.constexpr = 0 if causal else (window or 2**30) - 1  # how far a token sees
    end = start + tl.minimum(length, (first + rows - 1) // group + 1 + ahead)
    low, high = begin // keys, tl.cdiv(end, keys)
    if masses is not None:
        share = tl.cdiv(high - low, tl.load(item + 5))
        low += place * share
        high = tl.minimum(high, low + share)

    planes: tl.constexpr = max(16 // heads.v.code.bits, 1)
    total = ()
    for _ in tl.static_range(planes):
        total += (tl.zeros((rows, heads.v.padded // planes), tl.float32),)
    top, mass = tl.full((rows,), _LOWEST, tl.float32), tl.zeros((rows,), tl.float32)
    if sinks is not None:  # a score with no value, which belongs to the first part
        counted = True if masses is None else place == 0
        top = tl.where(counted, tl.load(sinks + head) * _LOG2_E, top)
        mass = tl.where(counted, 1.0, mass)
    state = total, top, mass
    cache = k_codes, k_scales, v_codes, v_scales, table, kv_head, end
    if masses is None and not window:
        below = (earliest + 1 if causal else end) // keys  # tiles that every row sees whole
        for tile in range(low, below):
            state = _add_tile(state, q, cache, tile, None, None, keys, heads)
        low = below
    for tile in range(low, high):
        column = tile * keys + tl.arange(0, keys)
        held = (column >= begin) & (column < end) if window else column < end
        if masses is None or tokens > 1:
            last = position if causal else tl.minimum(position + ahead, end - 1)
            visible = column[None, :] <= last[:, None]
            if window:
                visible &= column[None, :] > position[:, None] - window
        else:
            visible = held[None, :]
        state = _add_tile(state, q, cache, tile, held, visible, keys, heads)

    total, top, mass = state
    scale = tl.load(static + heads.kv + kv_head) / tl.where(mass == 0, 1.0, mass)
    result = join_planes(total) * scale[:, None]
    if masses is not None:
        vector = (index.to(tl.int64) * tokens + token) * heads.queries + head
        tl.store(masses + vector, top + tl.log2(mass), live)
    size: tl.constexpr = heads.v.size
    channel = tl.arange(0, heads.v.padded)[None, :]
    tl.store(out + vector[:, None] * size + channel, result, live[:, None] & (channel < size))


@triton.jit
def _load_queries(
    queries: tl.tensor, factors: tl.tensor, vector: tl.tensor, live: tl.tensor, side: tl.constexpr
) -> tl.tensor:
    """Their planes, and any factor that their scores lack."""
    channel = tl.arange(0, side.padded)[None, :]
    q = tl.load(queries + vector[:, None] * side.padded + channel, live[:, None], other=0.0)
    # A matrix unit sums over 16 channels at least.
    planes: tl.constexpr = max(16 // side.code.bits, 1)
    loaded = (split_planes(q, planes if side.padded >= 16 * planes else 1),)
    if factors is not None:
        loaded += (tl.load(factors + vector, live, other=0.0)[:, None],)
    return loaded


@triton.jit
def _score(
    queries: tl.tensor, planes: tl.tensor, scales: tl.tensor, at: tl.tensor, side: tl.constexpr
) -> tl.tensor:
    q = queries[0]
    if len(planes) > len(q):
        planes = (join_planes(planes),)
    scores = None
    for plane in tl.static_range(len(q)):
        scores = tl.dot(q[plane], tl.trans(planes[plane]), scores, input_precision="ieee")
    if len(queries) > 1:
        scores *= queries[1]
    if side.groups and side.code.bits == 8:
        scores *= tl.load(scales + at).to(tl.float32)[None, :]
    return scores


@triton.jit
def _add_tile(
    state: tl.tensor,
    q: tl.tensor,
    cache: tl.tensor,
    tile: tl.tensor,
    held: tl.tensor,
    visible: tl.tensor,
    keys: tl.constexpr,
    heads: tl.constexpr,
) -> tl.tensor:
    """A column that is not `held`, past the end or before the window, may have any bits."""
    total, top, mass = state
    k_codes, k_scales, v_codes, v_scales, table, kv_head, end = cache
    k: tl.constexpr = heads.k
    v: tl.constexpr = heads.v
    size: tl.constexpr = heads.block_size
    if keys % size == 0:  # then most of each address is the same in every tile
        entry, offset = (
            tile * (keys // size) + tl.arange(0, keys) // size,
            tl.arange(0, keys) % size,
        )
    else:
        column = tile * keys + tl.arange(0, keys)
        entry, offset = column // size, column % size
    if held is not None:
        entry = tl.minimum(entry, (end - 1) // size)
    block = tl.load(table + entry * heads.tables).to(tl.int64)
    vector = kv_head * size + offset

    planes = _load_planes(k_codes, k_scales, block, vector, held, k)
    scores = _score(q[0], planes, k_scales, block * k.scales_stride + vector, k)
    if len(q) > 1:  # a latent is read once, for its scores and its sum
        planes = _load_planes(v_codes, v_scales, block, vector, held, v)
        scores += _score(q[1], planes, v_scales, block * v.scales_stride + vector, v)
    if heads.softcap > 0:  # tanh(y) is 2 * sigmoid(2y) - 1
        scores = heads.softcap * (2 * tl.sigmoid(scores * (2 / heads.softcap)) - 1)
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))

    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, kept = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
    mass = mass * kept + tl.sum(weights, 1)
    if v.groups and v.code.bits == 8:
        scale = tl.load(v_scales + block * v.scales_stride + vector).to(tl.float32)
        weights *= (scale if held is None else tl.where(held, scale, 0.0))[None, :]
    weights, sums = weights.to(v.operand), ()
    if len(q) == 1:
        planes = _load_planes(v_codes, v_scales, block, vector, held, v)
    for plane in tl.static_range(len(planes)):
        before = total[plane] * kept[:, None]
        sums += (tl.dot(weights, planes[plane], before, input_precision="ieee"),)
    return sums, new_top, mass


@triton.jit
def _load_planes(
    codes: tl.tensor,
    scales: tl.tensor,
    block: tl.tensor,
    vector: tl.tensor,
    held: tl.tensor,
    side: tl.constexpr,
) -> tl.tensor:
    """Shared memory hands matrix units 16-bit words. So smaller codes are read as words, and come
    in planes: the first code of every word, the second of every word, and so on."""
    code: tl.constexpr = side.code
    if code.bits > 8:
        rows = codes + block * side.stride + vector * side.row
        planes = (_load(rows, side.padded, side.row, held).to(side.operand),)
    else:
        width: tl.constexpr = side.padded * code.bits // 16
        rows = codes.to(tl.pointer_type(tl.uint16)) + block * (side.stride // 2)
        words, planes = _load(rows + vector * (side.row // 2), width, side.row // 2, held), ()
        if code.bits == 4:
            group = tl.arange(0, side.padded // _GROUP)
            if side.groups * _GROUP < side.padded:
                group = tl.minimum(group, side.groups - 1)
            place = (block * side.scales_stride + vector * side.groups)[:, None] + group[None, :]
            if held is None:
                scale = tl.load(scales + place)
            else:
                scale = tl.load(scales + place, held[:, None], other=0.0)
            scale = spread(scale.to(side.scaling), width)
        for plane in tl.static_range(16 // code.bits):
            if code.bits == 4:
                x = decode_plane(words, plane, code, side.scaling, True) * scale
            else:
                x = decode_plane(words, plane, code, side.operand, True)
            planes += (x.to(side.operand),)
    return planes


@triton.jit
def _load(rows: tl.tensor, width: tl.constexpr, size: tl.constexpr, held: tl.tensor) -> tl.tensor:
    column = tl.arange(0, width)[None, :]
    if held is None and size == width:
        x = tl.load(rows[:, None] + column)
    elif held is None:
        x = tl.load(rows[:, None] + column, column < size, other=0)
    else:
        x = tl.load(rows[:, None] + column, held[:, None] & (column < size), other=0)
    return x


@triton.jit
def merge(
    parts: tl.tensor,
    masses: tl.tensor,
    decodes: tl.tensor,
    out: tl.tensor,
    count: tl.constexpr,
    size: tl.constexpr,
    padded: tl.constexpr,
    rows: tl.constexpr,
    depth: tl.constexpr,
    tokens: tl.constexpr,
) -> None:
    """A decode is its row, its first part and its count of parts, which lie `tokens` apart. With
    no parts it gets zeros, and with -1 it is left as it is.

    A program takes `rows` of the `count` heads, and `depth` parts at a time.
    """
    entry = decodes + tl.program_id(0) * 3
    row, first, number = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    if number < 0:
        return
    head = tl.program_id(1) * rows + tl.arange(0, rows)
    channel = tl.arange(0, padded)
    total = tl.zeros((rows, padded), tl.float32)
    top, mass = tl.full((rows,), _LOWEST, tl.float32), tl.zeros((rows,), tl.float32)
    for start in range(0, number, depth):
        part = (start + tl.arange(0, depth))[:, None]
        live = (part < number) & (head < count)[None, :]
        vector = (first + part * tokens).to(tl.int64) * count + head[None, :]
        logs = tl.load(masses + vector, live, other=float("-inf"))
        mask = live[:, :, None] & (channel < size)[None, None, :]
        values = tl.load(
            parts + vector[:, :, None] * size + channel[None, None, :], mask, other=0.0
        )
        new_top = tl.maximum(top, tl.max(logs, 0))
        weights, kept = tl.exp2(logs - new_top[None, :]), tl.exp2(top - new_top)
        total = total * kept[:, None] + tl.sum(weights[:, :, None] * values, 0)
        top, mass = new_top, mass * kept + tl.sum(weights, 0)
    place = (row.to(tl.int64) * count + head)[:, None] * size + channel[None, :]
    inside = (head < count)[:, None] & (channel < size)[None, :]
    tl.store(out + place, total / tl.where(mass == 0, 1.0, mass)[:, None], inside)
