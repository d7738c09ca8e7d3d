"""Sampling on the device. Thresholds are found by bisection, since a TPU sorts slowly, and what
no row of a chunk asks for is skipped."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from octavo.spec.batch import NO_TOKEN

TOP = 32  # the most of the likeliest tokens that the device ranks
EDITS_AT_ONCE = 256
DRAW = -1  # as a target
UNSEEN = -1  # as a count: the prompt lacks the token too


class SamplingTensors(NamedTuple):
    """An item for each row of a chunk."""

    row: Array
    target: Array
    logprobs: Array  # -1 for no scores
    top_k: Array
    temperature: Array
    min_p: Array
    top_p: Array
    uniform: Array


class Edits(NamedTuple):
    """Changes to single logits, at most one to each. Padding names a row beyond the last."""

    row: Array
    token: Array
    bias: Array
    count: Array  # how often the answer has the token


class SamplingChunk(NamedTuple):
    sampling: SamplingTensors
    banned: Array  # [row, n] words: bit t // n of word t % n bans token t
    edits: Edits
    penalties: Array  # [row, 3]: repetition, presence and frequency
    carried: Array  # for each row, whether its answer ends in a token that the edits do not count


class Results(NamedTuple):
    token: Array
    logprob: Array
    rank: Array
    top_tokens: Array
    top_logprobs: Array
    normalizer: Array  # what a logit exceeds its logprob by


def sample(logits: Array, chunk: SamplingChunk, tokens: Array) -> Results:
    """`tokens` has the step's input for each row of the chunk."""
    sampling = chunk.sampling
    shaped = lax.cond(chunk.banned.any(), lambda: _ban(logits, chunk.banned), lambda: logits)
    shaped = _edit(shaped, chunk, tokens)
    highest = shaped.max(axis=1)
    best = _first(shaped == highest[:, None])
    random = sampling.temperature > 0
    drawn = lax.cond(random.any(), lambda: _sample_token(shaped, highest, sampling), lambda: best)
    token = jnp.where(highest == -jnp.inf, NO_TOKEN, jnp.where(random, drawn, best))
    token = jnp.where(sampling.target == DRAW, token, sampling.target)
    token = jnp.where(jnp.isfinite(logits).all(axis=1), token, NO_TOKEN)
    zeros, top = jnp.zeros(len(token)), jnp.zeros((len(token), TOP))
    blank = Results(token, zeros, zeros.astype(jnp.int32), top.astype(jnp.int32), top, zeros)
    most = sampling.logprobs.max()
    return lax.cond(most >= 0, lambda: _score(logits, blank, most), lambda: blank)


def _first(found: Array) -> Array:
    return jnp.where(found, jnp.arange(found.shape[1]), found.shape[1]).min(axis=1)


def _ban(logits: Array, banned: Array) -> Array:
    vocab = logits.shape[1]
    words = jnp.tile(banned, (1, 32))[:, :vocab]
    return jnp.where(words >> (jnp.arange(vocab) // banned.shape[1]) & 1, -jnp.inf, logits)


def _edit(logits: Array, chunk: SamplingChunk, tokens: Array) -> Array:
    """The host does not know a carried token. Any edit of it is held back, and made last."""
    rows, nowhere = jnp.arange(len(logits)), len(logits)

    def apply(logits: Array, edits: Edits) -> Array:
        row, token, bias, count = edits
        repetition, presence, frequency = chunk.penalties[row].T
        x = logits[row, token] + bias
        edited = jnp.where(count == UNSEEN, x, jnp.where(x > 0, x / repetition, x * repetition))
        edited -= jnp.where(count > 0, presence + frequency * count, 0)
        limit = jnp.finfo(x.dtype).max  # an extreme penalty neither bans nor makes NaN
        edited = jnp.where(x == -jnp.inf, x, edited.clip(-limit, limit))
        return logits.at[row, token].set(edited, mode="drop")

    def apply_some(index: Array, state: tuple[Array, Edits]) -> tuple[Array, Edits]:
        (logits, last), start = state, index * EDITS_AT_ONCE
        some = Edits(*(lax.dynamic_slice_in_dim(x, start, EDITS_AT_ONCE) for x in chunk.edits))
        held = (some.row == last.row[:, None]) & (some.token == last.token[:, None])
        last = last._replace(
            bias=last.bias + _total(some.bias, held)[:, 0],
            count=last.count + _total(some.count, held & (some.count > 0))[:, 0],
        )
        return apply(logits, some._replace(row=jnp.where(held.any(0), nowhere, some.row))), last

    last = Edits(
        jnp.where(chunk.carried, rows, nowhere), tokens, jnp.zeros(len(rows)), jnp.ones_like(rows)
    )
    rounds = -(-(chunk.edits.row < nowhere).sum() // EDITS_AT_ONCE)
    logits, last = lax.fori_loop(0, rounds, apply_some, (logits, last))
    # A loop of one round or none, since XLA may copy the logits around a `cond`.
    return lax.fori_loop(0, 1 * chunk.carried.any(), lambda _, x: apply(x, last), logits)


def _largest(holds: Callable[[Array], Array], rows: int, bits: Array | int) -> Array:
    """For each row, the largest number of so many bits that passes a test which lower ones pass."""

    def refine(index: Array, found: Array) -> Array:
        trial = found | (1 << (bits - 1 - index))
        return jnp.where(holds(trial), trial, found)

    return lax.fori_loop(0, bits, refine, jnp.zeros((rows, 1), jnp.int32))


def _total(x: Array, where: Array) -> Array:
    return jnp.where(where, x, 0).sum(axis=1, keepdims=True)


def _sample_token(logits: Array, highest: Array, sampling: SamplingTensors) -> Array:
    rows, vocab = logits.shape
    _, _, _, top_k, temperature, min_p, top_p, uniform = (each[:, None] for each in sampling)
    weights = jnp.exp((logits - highest[:, None]) / jnp.where(temperature > 0, temperature, 1))
    weights = jnp.where(logits == highest[:, None], 1, jnp.minimum(weights, 1))
    # Numbers from 0 to 1 have 30 bits, and are in the order of those bits.
    order, ids = lax.bitcast_convert_type(weights, jnp.int32), jnp.arange(vocab)

    def cut(floor: Array, measure: Array, goal: Array, wanted: Array) -> Array:
        """Raises the floor as far as leaves a measure of `goal` at or above it."""

        def holds(trial: Array) -> Array:
            above = _total(measure, order >= trial)
            return wanted & (above >= goal) & (above > 0)

        return jnp.maximum(floor, _largest(holds, rows, 30 * wanted.any()))

    floor = cut(lax.bitcast_convert_type(jnp.abs(min_p), jnp.int32), jnp.int32(1), top_k, top_k > 0)
    floor = cut(floor, weights, top_p * _total(weights, order >= floor), top_p < 1)
    kept = order >= jnp.maximum(floor, 1)
    point = uniform * _total(weights, kept)
    token = _largest(lambda t: _total(weights, kept & (ids < t)) <= point, rows, vocab.bit_length())
    return jnp.where(kept & (ids <= token), ids, 0).max(axis=1)  # rounding may pass the last


def _score(logits: Array, blank: Results, count: Array) -> Results:
    ids, token = jnp.arange(logits.shape[1]), blank.token[:, None]
    highest = logits.max(axis=1, keepdims=True)
    spread = jnp.log(jnp.exp(logits - highest).sum(axis=1, keepdims=True))

    def after(logit: Array, token: Array) -> Array:
        return (logits < logit) | ((logits == logit) & (ids > token))

    def rank_next(index: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        logit, token, tokens, logprobs = state
        rest = jnp.where(after(logit, token), logits, -jnp.inf)
        logit = rest.max(axis=1, keepdims=True)
        token = _first(rest == logit)[:, None]
        here, logprob = jnp.arange(TOP) == index, logit - highest - spread
        return logit, token, jnp.where(here, token, tokens), jnp.where(here, logprob, logprobs)

    first = (highest, jnp.full_like(token, -1), blank.top_tokens, blank.top_logprobs)
    *_, top_tokens, top_logprobs = lax.fori_loop(0, jnp.minimum(count, TOP), rank_next, first)
    logit = _total(logits, ids == token)
    rank = len(ids) - after(logit, token).sum(axis=1)
    logprob, normalizer = (logit - highest - spread)[:, 0], (highest + spread)[:, 0]
    return Results(blank.token, logprob, rank, top_tokens, top_logprobs, normalizer)
