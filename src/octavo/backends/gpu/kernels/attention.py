"""Ragged paged attention, with an online softmax in float32.

A tile's rows are the query heads of one KV head, token after token, so they share each read. The
host lists the tiles of a step. A decode's context is split into parts, which `merge` joins.
"""

# A kernel grows its tuples as it is unrolled.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from octavo.backends.gpu.kernels.numbers import decode, load_rows, load_within, spread
from octavo.spec import formats

_GROUP = tl.constexpr(formats.GROUP)
_LOWEST = tl.constexpr(-3e38)  # finite, so that a row that has seen nothing yet makes no NaN


@triton.jit(do_not_specialize=["cache_group"])
def attention(
    queries: tl.tensor,
    factors: tl.tensor,
    k_codes: tl.tensor,
    k_scales: tl.tensor,
    v_codes: tl.tensor,
    v_scales: tl.tensor,
    static: tl.tensor,
    items: tl.tensor,
    tables: tl.tensor,
    out: tl.tensor,
    masses: tl.tensor,
    cache_group: int,
    heads: tl.constexpr,
    window: tl.constexpr,
    rows: tl.constexpr,
    keys: tl.constexpr,
) -> None:
    """An item is a segment's first row, its first position, its length, the place of its block
    table, and two numbers: the first of the tile's (token, head) pairs and nothing or, with
    `masses`, a part of the context and the count of parts. Then `out` has a row for each item.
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
    channel = tl.arange(0, heads.padded)[None, :]
    q = tl.load(queries + vector[:, None] * heads.padded + channel, live[:, None], other=0.0)
    factor = tl.load(factors + vector, live, other=0.0)

    earliest = start + first // group
    end = start + tl.minimum(length, (first + rows - 1) // group + 1)
    low = tl.maximum(earliest - window + 1, 0) // keys if window else end * 0
    high = tl.cdiv(end, keys)
    if masses is not None:
        share = tl.cdiv(high - low, tl.load(item + 5))
        low += place * share
        high = tl.minimum(high, low + share)

    planes: tl.constexpr = max(16 // heads.v.code.bits, 1)
    total = ()
    for _ in tl.static_range(planes):
        total += (tl.zeros((rows, heads.padded // planes), tl.float32),)
    top, mass = tl.full((rows,), _LOWEST, tl.float32), tl.zeros((rows,), tl.float32)
    cache = k_codes, k_scales, v_codes, v_scales, table, kv_head
    if masses is None and not window:
        below = (earliest + 1) // keys  # tiles that every row sees whole
        for tile in range(low, below):
            column = tile * keys + tl.arange(0, keys)
            total, top, mass = _add_tile(total, top, mass, q, factor, cache, column, None, heads)
        low = below
    for tile in range(low, high):
        column = tile * keys + tl.arange(0, keys)
        visible = column[None, :] <= position[:, None]
        if window:
            visible &= column[None, :] > position[:, None] - window
            column = tl.maximum(column, earliest - window + 1)
        # What lies past the end or before the window may hold any bits, and so is never read.
        column = tl.minimum(column, end - 1)
        total, top, mass = _add_tile(total, top, mass, q, factor, cache, column, visible, heads)

    scale = tl.load(static + heads.kv + kv_head) / tl.where(mass == 0, 1.0, mass)
    result = _interleaved(total, planes) * scale[:, None]
    if masses is not None:
        vector = index.to(tl.int64) * heads.queries + head
        tl.store(masses + vector, top + tl.log2(mass), live)
    tl.store(
        out + vector[:, None] * heads.size + channel, result, live[:, None] & (channel < heads.size)
    )


@triton.jit
def _add_tile(
    total: tl.tensor,
    top: tl.tensor,
    mass: tl.tensor,
    q: tl.tensor,
    factor: tl.tensor,
    cache: tl.tensor,
    column: tl.tensor,
    visible: tl.tensor,
    heads: tl.constexpr,
) -> tl.tensor:
    k_codes, k_scales, v_codes, v_scales, table, kv_head = cache
    k: tl.constexpr = heads.k
    k_code: tl.constexpr = k.code
    v: tl.constexpr = heads.v
    block = tl.load(table + column // heads.block_size * heads.tables).to(tl.int64)
    vector = kv_head * heads.block_size + column % heads.block_size
    k_place = block * k.scales_stride + vector * k.groups
    v_place = block * v.scales_stride + vector * v.groups

    rows = k_codes + block * k.stride + vector * k.row
    if k_code.bits == 4:
        keys = load_rows(rows, 0, heads.padded, heads.size, k_code, k.scaling)
        keys = (keys * _group_scales(k_scales, k_place, heads.padded, k, heads)).to(k.operand)
    else:
        keys = load_rows(rows, 0, heads.padded, heads.size, k_code, k.operand)
    scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * factor[:, None]
    if k.groups and k_code.bits == 8:
        scores *= tl.load(k_scales + k_place).to(tl.float32)[None, :]
    if heads.softcap > 0:  # tanh(y) is 2 * sigmoid(2y) - 1
        scores = heads.softcap * (2 * tl.sigmoid(scores * (2 / heads.softcap)) - 1)
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))

    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, kept = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
    mass = mass * kept + tl.sum(weights, 1)
    if v.groups and v.code.bits == 8:
        weights *= tl.load(v_scales + v_place).to(tl.float32)[None, :]
    weights, sums = weights.to(v.operand), ()
    values = _load_values(v_codes, v_scales, block, vector, v_place, v, heads)
    for plane in tl.static_range(len(values)):
        before = total[plane] * kept[:, None]
        sums += (tl.dot(weights, values[plane], before, input_precision="ieee"),)
    return sums, new_top, mass


@triton.jit
def _group_scales(
    scales: tl.tensor,
    place: tl.tensor,
    width: tl.constexpr,
    side: tl.constexpr,
    heads: tl.constexpr,
) -> tl.tensor:
    group = tl.arange(0, heads.padded // _GROUP)
    if side.groups * _GROUP < heads.padded:
        group = tl.minimum(group, side.groups - 1)
    found = tl.load(scales + place[:, None] + group[None, :])
    return spread(found.to(side.scaling), width)


@triton.jit
def _load_values(
    codes: tl.tensor,
    scales: tl.tensor,
    block: tl.tensor,
    vector: tl.tensor,
    place: tl.tensor,
    v: tl.constexpr,
    heads: tl.constexpr,
) -> tl.tensor:
    """A matrix unit takes values transposed, and shared memory transposes only 16-bit words. So
    smaller codes are read as words, and come in planes: the first code of every word, the second
    of every word, and so on."""
    code: tl.constexpr = v.code
    bits: tl.constexpr = code.bits
    if bits > 8:
        rows = codes + block * v.stride + vector * v.row
        planes = (load_rows(rows, 0, heads.padded, heads.size, code, v.operand),)
    else:
        width: tl.constexpr = heads.padded * bits // 16
        rows = (
            codes.to(tl.pointer_type(tl.uint16)) + block * (v.stride // 2) + vector * (v.row // 2)
        )
        words, planes = load_within(rows, 0, width, v.row // 2), ()
        if bits == 8:
            for shift in tl.static_range(0, 16, 8):
                planes += (decode((words >> shift).to(tl.uint8), code, v.operand),)
        else:
            scale = _group_scales(scales, place, width, v, heads)
            for shift in tl.static_range(0, 16, 4):
                planes += ((decode((words >> shift) & 15, code, v.scaling) * scale).to(v.operand),)
    return planes


@triton.jit
def _interleaved(planes: tl.tensor, count: tl.constexpr) -> tl.tensor:
    if count == 1:
        x = planes[0]
    elif count == 2:
        x = tl.interleave(planes[0], planes[1])
    else:
        x = tl.interleave(tl.interleave(planes[0], planes[2]), tl.interleave(planes[1], planes[3]))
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
) -> None:
    """A decode is its row, its first item and its count of parts. With no parts it gets zeros.

    A program takes `rows` of the `count` heads, and `depth` parts at a time.
    """
    entry = decodes + tl.program_id(0) * 3
    row, first, number = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    head = tl.program_id(1) * rows + tl.arange(0, rows)
    channel = tl.arange(0, padded)
    total = tl.zeros((rows, padded), tl.float32)
    top, mass = tl.full((rows,), _LOWEST, tl.float32), tl.zeros((rows,), tl.float32)
    for start in range(0, number, depth):
        part = (start + tl.arange(0, depth))[:, None]
        live = (part < number) & (head < count)[None, :]
        vector = (first + part).to(tl.int64) * count + head[None, :]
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
