"""Adds one tile of a cache's keys and values to attention's online softmax."""

# A kernel grows its tuples as it is unrolled.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from octavo.backends.gpu.kernels.centres import load_offsets
from octavo.backends.gpu.kernels.numbers import spread
from octavo.backends.gpu.kernels.planes import decode_plane, join_planes, split_planes
from octavo.spec import formats

_CENTRED = tl.constexpr(formats.CENTRED_TOKENS)
_GROUP = tl.constexpr(formats.GROUP)


@triton.jit
def load_queries(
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
def add_tile(
    state: tl.tensor,
    q: tl.tensor,
    cache: tl.tensor,
    centring: tl.tensor,
    base: tl.tensor,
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
    if centring is not None:
        lacking = load_offsets(centring, base, tile, keys)

    planes = _load_planes(k_codes, k_scales, block, vector, held, k)
    scores = _score(q[0], planes, k_scales, block * k.scales_stride + vector, k)
    # What all of a row's scores lack is rather taken from its top, which is one subtraction.
    shifted: tl.constexpr = centring is not None and keys <= _CENTRED and heads.softcap == 0
    if centring is not None and not shifted:
        scores += lacking if keys > _CENTRED else lacking[:, None]
    if len(q) > 1:  # a latent is read once, for its scores and its sum
        planes = _load_planes(v_codes, v_scales, block, vector, held, v)
        scores += _score(q[1], planes, v_scales, block * v.scales_stride + vector, v)
    if heads.softcap > 0:  # tanh(y) is 2 * sigmoid(2y) - 1
        scores = heads.softcap * (2 * tl.sigmoid(scores * (2 / heads.softcap)) - 1)
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))

    old_top = top - lacking if shifted else top
    new_top = tl.maximum(old_top, tl.max(scores, 1))
    weights, kept = tl.exp2(scores - new_top[:, None]), tl.exp2(old_top - new_top)
    if shifted:
        new_top = tl.where(new_top == old_top, top, new_top + lacking)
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
    elif side.halved:
        rows = codes.to(tl.pointer_type(tl.uint16)) + block * (side.stride // 2)
        rows, planes = rows + vector * (side.row // 2), ()
        for half in tl.static_range(2):
            start = rows + half * ((side.row + 2) // 4)
            words = _load(start, side.padded // 4, (side.row + 2 - 2 * half) // 4, held)
            for plane in tl.static_range(2):
                planes += (decode_plane(words, plane, code, side.operand, True),)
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
