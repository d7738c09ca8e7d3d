"""Centres and balances keys (`KeyStatistics`), and gives the scores back what the centres took.

RoPE moves a centre with its position. So a query's score with it is a weighted sum of the cosines
and sines at that position, and one matmul gives a row its scores with a stretch of 128 centres.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from octavo.backends import plain
from octavo.backends.tpu.pages import LANES
from octavo.backends.tpu.words import iota
from octavo.spec.formats import CENTRED_TOKENS
from octavo.spec.ops import Rope
from octavo.spec.plan import Plan

STRETCH = LANES * CENTRED_TOKENS  # positions
STRIDE = STRETCH // 2  # a stretch may start at any multiple of this


class Centring(NamedTuple):
    rope: Rope
    mean: Array  # [KV head, channel]
    balance: Array


class Waves(NamedTuple):
    """Each has cosines and then sines along its first axis, and the terms along its last."""

    near: Any  # at the centres of the first stretch
    far: Any  # at the start of each stretch


def rope_of(plan: Plan, layer: int) -> Rope | None:
    """The RoPE of a layer's centres. None if it has none."""
    if not plan.centres(layer):
        return None
    spec = plan.config.specs[layer]
    return replace(plan.config.graph.key_rope(layer) or Rope(spec.head_size, ()), scale=1.0)


def centred(centring: Centring, keys: Array, positions: Array) -> Array:
    """Keys [token, head, channel], as the cache takes them."""
    rope, mean, balance = centring
    frequencies = jnp.array(rope.frequencies, jnp.float32)
    angles = plain.angles(jnp, rope, frequencies, positions & -CENTRED_TOKENS)
    centres: Array = plain.rope(jnp, rope, *angles, jnp.broadcast_to(mean, keys.shape))
    return (keys - centres) * balance


def terms(centring: Centring, q: Array) -> Array:
    """For queries [token, KV head, head, channel]: the weights of the cosines, of the sines, and
    then of ones for the channels that RoPE leaves alone."""
    rope, mean = centring.rope, centring.mean[:, None]
    (a, b), (c, d) = ([x[..., half] for half in rope.pairs] for x in (q, mean))
    rest = (q * mean)[..., 2 * len(rope.frequencies) :]
    return jnp.concatenate([a * c + b * d, b * c - a * d, rest], axis=-1)


def waves(rope: Rope, width: int, length: int) -> Waves:
    count = len(rope.frequencies)
    frequencies, phases = np.zeros((2, width))
    frequencies[: 2 * count] = np.array(rope.frequencies * 2, np.float32)
    phases[count : 2 * count] = np.pi / 2  # which makes a sine of a cosine
    near = np.outer(np.arange(0, STRETCH, CENTRED_TOKENS), frequencies) - phases
    far = np.outer(np.arange(0, length, STRIDE), frequencies)
    return Waves(*(np.array([np.cos(x), np.sin(x)], np.float32) for x in (near, far)))


def stretch_scores(terms: Array, waves: Waves, start: Array | int) -> Array:
    """In the kernel: [row, centre]. A centre may dwarf its keys, so this takes float32."""
    at = pl.ds(lax.div(start, STRIDE), 1)
    table = waves.near[0] * waves.far[0, at] - waves.near[1] * waves.far[1, at]
    return lax.dot_general(terms, table, (((1,), (1,)), ((), ())), lax.Precision.HIGHEST)


def first_score(terms: Array, waves: Waves) -> Array:
    """In the kernel: [row, 1], with the centre of the first positions."""
    return jnp.sum(terms * waves.near[0, :1], axis=1, keepdims=True)


def by_key(scores: Array, offset: Array, keys: int, aligned: bool) -> Array:
    """From a stretch's scores to [row, key], for keys from `offset` in it. If `aligned`, that is a
    multiple of their number."""
    columns = pltpu.roll(scores, -lax.div(offset, CENTRED_TOKENS) & (LANES - 1), 1)
    shape = len(scores), min(keys, LANES)
    lanes = iota(shape, 1) + (offset & (CENTRED_TOKENS - 1))

    def register(first: int) -> Array:
        found = jnp.broadcast_to(columns[:, first : first + 1], shape)
        for at in range(1, -(-shape[1] // CENTRED_TOKENS) + (not aligned)):
            column = columns[:, first + at : first + at + 1]
            found = jnp.where(lanes >= at * CENTRED_TOKENS, column, found)
        return found

    return jnp.concatenate([register(at // CENTRED_TOKENS) for at in range(0, keys, LANES)], axis=1)
