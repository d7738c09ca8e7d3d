"""The centres of keys, which `KeyStatistics` defines.

`statistics` is [mean or balance, KV head, channel]. `angles` has a row for each group of positions:
a pair's cosine in its first channel, its sine in the second, and 1 in those that RoPE leaves. A
query's dot product with a centre is that of its `terms` with such a row, so layers and heads share
the table.
"""

import triton
import triton.language as tl

from octavo.spec import formats

_CENTRED = tl.constexpr(formats.CENTRED_TOKENS)
_DEPTH = tl.constexpr(formats.GROUP)  # channels at a time


@triton.jit
def pairing(channel: tl.tensor, pairs: tl.constexpr, interleaved: tl.constexpr) -> tl.tensor:
    """For channels that have RoPE: the other of the pair, the pair, and whether it is first."""
    if interleaved:
        partner, pair, first = channel ^ 1, channel // 2, channel % 2 == 0
    else:
        partner, pair, first = (channel + pairs) % (2 * pairs), channel % pairs, channel < pairs
    return partner, pair, first


@triton.jit
def _load_statistics(statistics: tl.tensor, head: tl.tensor, heads: tl.constexpr) -> tl.tensor:
    means = statistics + head * heads.k.padded
    channel = tl.arange(0, heads.k.padded)[None, :]
    return tl.load(means + channel), tl.load(means + heads.kv * heads.k.padded + channel)


@triton.jit
def _partners(x: tl.tensor, heads: tl.constexpr) -> tl.tensor:
    """Each channel's partner, or 0 if it has none; and whether it is the second of a pair."""
    channel = tl.arange(0, heads.k.padded)[None, :]
    partner, _, first = pairing(channel, heads.centre_pairs, heads.centre_interleaved)
    rotary = channel < 2 * heads.centre_pairs
    other = tl.gather(x, tl.broadcast_to(partner, x.shape), 1)
    return tl.where(rotary, other, 0.0), rotary & ~first


@triton.jit
def centre_keys(
    key: tl.tensor,
    statistics: tl.tensor,
    angles: tl.tensor,
    position: tl.tensor,
    head: tl.tensor,
    heads: tl.constexpr,
) -> tl.tensor:
    centre, balance = _load_statistics(statistics, head, heads)
    if heads.centre_pairs:
        channel = tl.arange(0, heads.k.padded)[None, :]
        own = tl.load(angles + position // _CENTRED * heads.k.padded + channel)
        other, second = _partners(own, heads)
        partner, _ = _partners(centre, heads)
        centre = tl.where(second, centre * other + partner * own, centre * own - partner * other)
    return (key - centre) * balance


@triton.jit
def balance_queries(
    q: tl.tensor, statistics: tl.tensor, head: tl.tensor, heads: tl.constexpr
) -> tl.tensor:
    """Also gives their terms."""
    mean, balance = _load_statistics(statistics, head, heads)
    terms = q * mean
    if heads.centre_pairs:
        other, second = _partners(q, heads)
        partner, _ = _partners(mean, heads)
        terms = tl.where(second, q * partner - other * mean, terms + other * partner)
    return q / balance, terms


@triton.jit
def score_centres(
    centring: tl.tensor, group: tl.tensor, end: tl.tensor, heads: tl.constexpr
) -> None:
    """Leaves each row's scores for these groups' centres in its `offsets`, for the tiles to read.

    They are float32 throughout: a centre may be hundreds of times what is left of its keys.
    """
    terms, angles, offsets, live = centring
    scores = tl.zeros((live.shape[0], group.shape[0]), tl.float32)
    for start in tl.range(0, heads.k.size, _DEPTH, num_stages=1):
        channel = start + tl.arange(0, _DEPTH)[None, :]
        x = tl.load(terms[:, None] + channel, live[:, None], other=0.0)
        rows = angles + group[:, None] * heads.k.padded
        y = tl.load(rows + channel, group[:, None] * _CENTRED < end, other=0.0)
        scores = tl.dot(x, tl.trans(y), scores, input_precision=heads.centre_precision)
    # Other threads of the program read them.
    tl.debug_barrier()
    tl.store(offsets[:, None] + tl.arange(0, group.shape[0])[None, :], scores, live[:, None])
    tl.debug_barrier()


@triton.jit
def load_offsets(
    centring: tl.tensor, base: tl.tensor, tile: tl.tensor, keys: tl.constexpr
) -> tl.tensor:
    """What a tile's scores lack: for each row, and for each key too if they span several groups.
    Offset i is that of group `base` + i, and the first also serves any before it."""
    live = centring[3]
    at = centring[2] + tl.maximum(tile * keys // _CENTRED - base, 0)
    offsets = tl.load(at, live, other=0.0)
    if keys > _CENTRED:
        offsets = offsets[:, None]
    for group in tl.static_range(1, max(keys // _CENTRED, 1)):
        later = tl.arange(0, keys)[None, :] >= group * _CENTRED
        offsets = tl.where(later, tl.load(at + group, live, other=0.0)[:, None], offsets)
    return offsets
