"""Draws and scores tokens, with a program for each row of logits and no sort."""

import triton
import triton.language as tl

from octavo.spec import batch

DRAW = -1  # in place of a target
_NO_TOKEN = tl.constexpr(batch.NO_TOKEN)


@triton.jit(do_not_specialize_on_alignment=["drawn"])
def sample(
    raw: tl.tensor,
    edited: tl.tensor,
    integers: tl.tensor,
    numbers: tl.tensor,
    drawn: tl.tensor,
    results: tl.tensor,
    vocab: tl.constexpr,
    width: tl.constexpr,
    chunks: tl.constexpr,
) -> None:
    """A row of `integers` is the target, top-k and whether to score. One of `numbers` is
    log2(e) / temperature (0 for greedy), min-p, top-p and the uniform number. One of `results` is
    the token, its rank, and the bits of its logprob and of the likeliest token's. `chunks` of
    `width` cover the vocabulary."""
    row = tl.program_id(0)
    raw += row.to(tl.int64) * vocab
    edited += row.to(tl.int64) * vocab
    integers += 3 * row
    numbers += 4 * row
    results += 4 * row

    raw_top, broken, top, greedy = _survey(raw, edited, vocab, width)
    token, inverse_temperature = tl.load(integers), tl.load(numbers)
    if broken | ((token < 0) & (top == float("-inf"))):
        token = token * 0 + _NO_TOKEN
    elif (token < 0) & (inverse_temperature == 0):
        token = greedy
    elif token < 0:
        logits = edited, top, inverse_temperature
        floor, top_k, top_p = tl.load(numbers + 1), tl.load(integers + 1), tl.load(numbers + 2)
        if top_k > 0:
            floor = _raise_floor(logits, floor, top_k.to(tl.float32), True, vocab, width)
        if top_p < 1:
            goal = top_p * tl.sum(_chunk_sums(logits, floor, vocab, width, chunks), 0)
            floor = _raise_floor(logits, floor, goal, False, vocab, width)
        sums = _chunk_sums(logits, floor, vocab, width, chunks)
        chunk, rest = _locate(sums, tl.load(numbers + 3) * tl.sum(sums, 0))
        within, rest = _locate(_weights(logits, floor, chunk * width, vocab, width), rest)
        token = chunk * width + within

    tl.store(drawn + row, token)
    tl.store(results, token)
    if (token >= 0) & (tl.load(integers + 2) != 0):
        rank, logprob, best = _score(raw, raw_top, token, vocab, width)
        tl.store(results + 1, rank)
        tl.store(results + 2, logprob.to(tl.int32, bitcast=True))
        tl.store(results + 3, best.to(tl.int32, bitcast=True))


@triton.jit
def penalize(
    logits: tl.tensor,
    counts: tl.tensor,
    integers: tl.tensor,
    numbers: tl.tensor,
    drawn: tl.tensor,
    vocab: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """A row of `integers` is a row of logits, its slot in `counts`, and the place in `drawn` of a
    token to count first, or -1. One of `numbers` is the three penalties."""
    integers += 3 * tl.program_id(0)
    numbers += 3 * tl.program_id(0)
    token = tl.program_id(1) * width + tl.arange(0, width)
    logits += tl.load(integers).to(tl.int64) * vocab + token
    counts += tl.load(integers + 1).to(tl.int64) * vocab + token
    place = tl.load(integers + 2)
    new = (token == tl.maximum(tl.load(drawn + place, place >= 0, other=0), 0)) & (place >= 0)
    count = tl.load(counts, token < vocab, other=0) + tl.where(new, 2, 0)
    tl.store(counts, count, new)
    x, repetition = tl.load(logits, count > 0, other=0.0), tl.load(numbers)
    x = tl.where(x > 0, x / repetition, x * repetition)
    x -= tl.where(count > 1, tl.load(numbers + 1) + (count >> 1) * tl.load(numbers + 2), 0.0)
    tl.store(logits, x, count > 0)


@triton.jit
def _survey(
    raw: tl.tensor, edited: tl.tensor, vocab: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    """The highest raw logit, whether any is not finite, and the first highest edited one."""
    raw_tops = tl.full((width,), float("-inf"), tl.float32)
    tops, places, nans = raw_tops, tl.zeros((width,), tl.int32), tl.zeros((width,), tl.float32)
    for start in range(0, vocab, width):
        token = start + tl.arange(0, width)
        x = tl.load(raw + token, token < vocab, other=float("-inf"))
        y = tl.load(edited + token, token < vocab, other=float("-inf"))
        nans += tl.where(token < vocab, x * 0.0, 0.0)
        raw_tops = tl.maximum(raw_tops, x)
        places = tl.where(y > tops, token, places)
        tops = tl.where(y > tops, y, tops)
    top = tl.max(tops, 0)
    first = tl.min(tl.where(tops == top, places, vocab), 0)
    return tl.max(raw_tops, 0), tl.sum(nans, 0) != 0, top, first


@triton.jit
def _weights(
    logits: tl.tensor, floor: tl.tensor, start: tl.tensor, vocab: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    """From 0 to 1, which the likeliest token has. Those under the floor are 0."""
    row, top, inverse_temperature = logits
    token = start + tl.arange(0, width)
    x = tl.load(row + token, token < vocab, other=float("-inf"))
    weights = tl.where(x == top, 1.0, tl.exp2((x - top) * inverse_temperature))
    return tl.where(weights >= floor, weights, 0.0)


@triton.jit
def _raise_floor(
    logits: tl.tensor,
    floor: tl.tensor,
    goal: tl.tensor,
    counting: tl.constexpr,
    vocab: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    """The highest floor that keeps a count, or a mass, of `goal`. The bits of a weight have its
    order and end at bit 29, so ten passes find three each."""
    found = tl.zeros((), tl.int32)
    digit = tl.arange(0, 8)
    for step in range(10):
        tries = found + (digit << (27 - 3 * step))
        bars = tries.to(tl.float32, bitcast=True)[None, :]
        kept = tl.zeros((width, 8), tl.float32)
        for start in range(0, vocab, width):
            weights = _weights(logits, floor, start, vocab, width)[:, None]
            kept += tl.where(weights >= bars, 1.0 if counting else weights, 0.0)
        reached = tl.sum(kept, 0)
        found = tl.max(tl.where((reached >= goal) & (reached > 0), tries, found), 0)
    return tl.maximum(floor, found.to(tl.float32, bitcast=True))


@triton.jit
def _chunk_sums(
    logits: tl.tensor,
    floor: tl.tensor,
    vocab: tl.constexpr,
    width: tl.constexpr,
    chunks: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros((chunks,), tl.float32)
    for start in range(0, vocab, width):
        here = tl.sum(_weights(logits, floor, start, vocab, width), 0)
        sums = tl.where(tl.arange(0, chunks) * width == start, here, sums)
    return sums


@triton.jit
def _locate(weights: tl.tensor, point: tl.tensor) -> tl.tensor:
    """The item in which a point on the running sum lies, and how far into it. If rounding has put
    the point past the end, that is the last item with any weight."""
    index = tl.arange(0, weights.numel)
    last = tl.max(tl.where(weights > 0, index, 0), 0)
    found = tl.min(tl.where((tl.cumsum(weights, 0) > point) & (weights > 0), index, last), 0)
    return found, point - tl.sum(tl.where(index < found, weights, 0.0), 0)


@triton.jit
def _score(
    raw: tl.tensor, top: tl.tensor, token: tl.tensor, vocab: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    own = tl.load(raw + token)
    masses, ahead = tl.zeros((width,), tl.float32), tl.zeros((width,), tl.int32)
    for start in range(0, vocab, width):
        other = start + tl.arange(0, width)
        x = tl.load(raw + other, other < vocab, other=float("-inf"))
        masses += tl.exp(x - top)
        ahead += ((x > own) | ((x == own) & (other < token))).to(tl.int32)
    best = -tl.log(tl.sum(masses, 0))
    return 1 + tl.sum(ahead, 0), own - top + best, best
