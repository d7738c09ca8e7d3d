"""Ragged paged attention, with an online softmax in float32.

A tile's rows are the query heads of one KV head, token after token, so they share each read. The
host lists the tiles of a step. A decode's context is split into parts, which `merge` joins.

A 4-bit cache and its 8-bit copy have a loop each, so that neither chooses between them.
"""

# A kernel grows its tuples as it is unrolled.
# mypy: disable-error-code="assignment"

import math

import triton
import triton.language as tl

from octavo.backends.gpu.kernels.centres import score_centres
from octavo.backends.gpu.kernels.planes import join_planes
from octavo.backends.gpu.kernels.tiles import add_tile, load_queries
from octavo.spec import formats

_FIRST = tl.constexpr(formats.FIRST_TOKENS)  # no tile has fewer keys
_LATEST = tl.constexpr(formats.LATEST_TOKENS)
_LATEST_GROUP = tl.constexpr(formats.LATEST_GROUP)
_CENTRED = tl.constexpr(formats.CENTRED_TOKENS)
_LOG2_E = tl.constexpr(math.log2(math.e))
_LOWEST = tl.constexpr(-3e38)  # finite, so that a row that has seen nothing yet makes no NaN


@triton.jit(do_not_specialize=["cache_group", "fine_group"])
def attention(
    queries: tl.tensor,
    factors: tl.tensor,
    terms: tl.tensor,
    latent_queries: tl.tensor,
    latent_factors: tl.tensor,
    k_codes: tl.tensor,
    k_scales: tl.tensor,
    v_codes: tl.tensor,
    v_scales: tl.tensor,
    fine_k_codes: tl.tensor,
    fine_k_scales: tl.tensor,
    fine_v_codes: tl.tensor,
    fine_v_scales: tl.tensor,
    static: tl.tensor,
    angles: tl.tensor,
    sinks: tl.tensor,
    items: tl.tensor,
    tables: tl.tensor,
    out: tl.tensor,
    masses: tl.tensor,
    offsets: tl.tensor,
    cache_group: int,
    fine_group: int,
    heads: tl.constexpr,
    fine_heads: tl.constexpr,
    window: tl.constexpr,
    causal: tl.constexpr,
    tokens: tl.constexpr,
    rows: tl.constexpr,
    keys: tl.constexpr,
    centres: tl.constexpr,
) -> None:
    """An item is a segment's first row, its first position, its length, the place of its block
    table, and two numbers: the first of the tile's (token, head) pairs and nothing or, with
    `masses`, a part of the context and the count of parts. Then an item is up to `tokens` of a
    decode's tokens, and `out` has so many rows for each. Any 8-bit copy is the last part's, which
    takes nothing else unless it is the only one.

    With `terms`, `offsets` has room for `centres` scores beside each vector of `out`.
    """
    group: tl.constexpr = heads.queries // heads.kv
    index, kv_head = tl.program_id(0) // heads.kv, tl.program_id(0) % heads.kv
    item = items + index * 6
    row, start, length = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    table = tables + tl.load(item + 3) * heads.tables
    place, count = tl.load(item + 4), tl.load(item + 5)
    if length == 0:  # padding
        return

    first = place if masses is None else tl.program_id(1) * rows
    pair = first + tl.arange(0, rows)
    token, head = pair // group, kv_head * group + pair % group
    live, position = token < length, start + token
    vector = (row + token).to(tl.int64) * heads.queries + head
    # For the keys, and for a latent.
    q = (load_queries(queries, factors, vector, live, heads.k),)
    if latent_queries is not None:
        q += (load_queries(latent_queries, latent_factors, vector, live, heads.v),)
    target = vector
    if masses is not None:
        target = (index.to(tl.int64) * tokens + token) * heads.queries + head

    earliest = start + first // group
    begin = tl.maximum(earliest - window + 1, 0) if window else earliest * 0
    ahead: tl.constexpr = 0 if causal else (window or 2**30) - 1  # how far a token sees
    end = start + tl.minimum(length, (first + rows - 1) // group + 1 + ahead)
    last = position if causal else tl.minimum(position + ahead, end - 1)
    # Where this cache's keys end for any row, and for every row.
    most, least, parts = end, earliest + 1 if causal else end, count
    if heads.coarse:
        most, least, parts = _latest(end - 1), _latest(earliest), tl.maximum(count - 1, 1)
    low = begin // keys
    high = tl.maximum(tl.cdiv(most, keys), low)
    if masses is not None:
        share = tl.cdiv(high - low, parts)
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
    lone: tl.constexpr = masses is not None and tokens == 1  # then all rows see the same
    whole = least // keys if masses is None and not window else None
    cache = k_codes, k_scales, v_codes, v_scales, table + cache_group, kv_head, most
    sight = position, last, earliest, begin
    centring = None
    if terms is None:
        state = _add_tiles(
            state, q, cache, None, None, sight, low, whole, high, window, lone, keys, heads
        )
    else:
        centring = terms + vector * heads.k.padded, angles, offsets + target * centres, live
        stop = tl.minimum(high * keys, most)
        # Hoisted out of here, the addresses for centres would hold registers in the inner ones.
        bases = low * keys // _CENTRED, tl.cdiv(stop, _CENTRED)
        for base in tl.range(bases[0], bases[1], centres, disable_licm=True):
            score_centres(centring, base + tl.arange(0, centres), stop, heads)
            lo = tl.maximum(base * _CENTRED // keys, low)
            hi = tl.minimum((base + centres) * _CENTRED // keys, high)
            state = _add_tiles(
                state, q, cache, centring, base, sight, lo, whole, hi, window, lone, keys, heads
            )
    if heads.coarse:
        copy = fine_k_codes, fine_k_scales, fine_v_codes, fine_v_scales, table + fine_group
        if masses is None or place == count - 1:
            state = _add_copy(
                state, q, copy, kv_head, end, centring, sight, window, lone, keys, fine_heads
            )

    total, top, mass = state
    scale = tl.load(static + heads.kv + kv_head) / tl.where(mass == 0, 1.0, mass)
    result = join_planes(total) * scale[:, None]
    if masses is not None:
        tl.store(masses + target, top + tl.log2(mass), live)
    size: tl.constexpr = heads.v.size
    channel = tl.arange(0, heads.v.padded)[None, :]
    tl.store(out + target[:, None] * size + channel, result, live[:, None] & (channel < size))


@triton.jit
def _latest(position: tl.tensor) -> tl.tensor:
    """The first of the latest keys that a query reads from the copy."""
    return tl.maximum(position - position % _LATEST_GROUP + (_LATEST_GROUP - _LATEST), 0)


@triton.jit
def _add_tiles(
    state: tl.tensor,
    q: tl.tensor,
    cache: tl.tensor,
    centring: tl.tensor,
    base: tl.tensor,
    sight: tl.tensor,
    low: tl.tensor,
    whole: tl.tensor,
    high: tl.tensor,
    window: tl.constexpr,
    lone: tl.constexpr,
    keys: tl.constexpr,
    heads: tl.constexpr,
) -> tl.tensor:
    """Those below any `whole` need no masks, but for a first one whose start is the copy's."""
    done = low * 0
    if whole is not None:
        start = tl.maximum(low, 1) if heads.coarse else low
        done = tl.maximum(tl.minimum(whole, high) - start, 0)
        for tile in range(start, start + done):
            state = add_tile(state, q, cache, centring, base, tile, None, None, keys, heads)
    for index in range(low + done, high):
        tile = index
        if heads.coarse and whole is not None:
            tile = tl.where((low == 0) & (done == index), 0, index)
        held, visible = _masks(tile, sight, cache[6], window, lone, keys, heads)
        state = add_tile(state, q, cache, centring, base, tile, held, visible, keys, heads)
    return state


@triton.jit
def _add_copy(
    state: tl.tensor,
    q: tl.tensor,
    copy: tl.tensor,
    kv_head: tl.tensor,
    end: tl.tensor,
    centring: tl.tensor,
    sight: tl.tensor,
    window: tl.constexpr,
    lone: tl.constexpr,
    most_keys: tl.constexpr,
    heads: tl.constexpr,
) -> tl.tensor:
    """The first tile and the latest. They are too few to be worth shared memory for a pipeline."""
    keys: tl.constexpr = min(most_keys, _CENTRED)
    cache = copy[0], copy[1], copy[2], copy[3], copy[4], kv_head, end
    latest, begin = _latest(sight[2]), sight[3]
    base = tl.maximum(latest // _CENTRED - 1, 0)
    if centring is not None:
        group = tl.arange(0, 16)
        score_centres(centring, tl.where(group == 0, 0, base + group), end, heads)
    second = tl.maximum(tl.maximum(latest, begin) // keys, 1)
    low = second - tl.where(begin < keys, 1, 0)
    for index in tl.range(low, tl.cdiv(end, keys), num_stages=1):
        tile = tl.where(index < second, 0, index)
        held, visible = _masks(tile, sight, end, window, lone, keys, heads)
        state = add_tile(state, q, cache, centring, base, tile, held, visible, keys, heads)
    return state


@triton.jit
def _masks(
    tile: tl.tensor,
    sight: tl.tensor,
    end: tl.tensor,
    window: tl.constexpr,
    lone: tl.constexpr,
    keys: tl.constexpr,
    heads: tl.constexpr,
) -> tl.tensor:
    """The keys that any row reads from this cache, and those that each does."""
    position, last, earliest, begin = sight
    column = tile * keys + tl.arange(0, keys)
    held = (column >= begin) & (column < end) if window else column < end
    if heads.coarse:
        held &= column >= _FIRST
    if heads.fine:
        held &= (column < _FIRST) | (column >= _latest(earliest))
    if lone:
        visible = held[None, :]
    else:
        columns = column[None, :]
        if heads.coarse:
            visible = (columns >= _FIRST) & (columns < _latest(position)[:, None])
        else:
            visible = columns <= last[:, None]
        if heads.fine:
            visible &= (columns < _FIRST) | (columns >= _latest(position)[:, None])
        if window:
            visible &= columns > position[:, None] - window
    return held, visible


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
