"""The operations that keep a state, token by token."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array  # noqa: N812

from octavo.backends.arrays import NUMPY_TYPES
from octavo.spec.batch import Batch
from octavo.spec.cache import StateGroup
from octavo.spec.layers import RecurrenceSpec, StateSpec
from octavo.spec.ops import L2_EPSILON


class State(NamedTuple):
    """Of one layer."""

    history: Array  # [slot, token, channel]
    matrices: Array  # [slot, head, value channel, key channel]

    @classmethod
    def empty(cls, spec: StateSpec, group: StateGroup) -> "State":
        heads, _, keys, values = spec.recurrence or (0, 0, 0, 0)
        return cls(
            np.zeros((group.slots, spec.history, spec.channels), np.float32),
            np.zeros((group.slots, heads, values, keys), NUMPY_TYPES[group.dtype]),
        )


def convolve(x: Array, taps: Array, history: Array, batch: Batch) -> Array:
    """`taps` is [channel, tap]."""

    def step(row: int, before: Array) -> tuple[Array, Array]:
        window = np.vstack([before, x[row]])
        return (window * taps.T).sum(axis=0), window[1:]

    return _scan(step, history, batch)


def recur(
    spec: RecurrenceSpec,
    qkv: Array,
    gates: Array,
    matrices: Array,
    batch: Batch,
    a_log: Array,
    dt_bias: Array,
    skip: Array | None,
) -> Array:
    q, k, v = np.split(qkv, np.cumsum(spec.sections[:2]), axis=1)
    v, group = v.reshape(len(v), spec.heads, -1, 1), spec.heads // spec.key_heads
    q, k = (x.reshape(len(x), -1, spec.key_size, 1).repeat(group, axis=1) for x in (q, k))
    dt = np.logaddexp(0, gates[:, : spec.heads] + dt_bias)[..., None, None]
    decay = np.exp(-dt * np.exp(a_log)[:, None, None])
    if skip is None:
        q, k = (x / np.sqrt((x * x).sum(axis=2, keepdims=True) + L2_EPSILON) for x in (q, k))
        q = q * spec.key_size**-0.5
        beta = np.exp(-np.logaddexp(0, -gates[:, spec.heads :]))[..., None, None]

    def step(row: int, before: Array) -> tuple[Array, Array]:
        state = before.astype(np.float32) * decay[row]
        u = beta[row] * (v[row] - state @ k[row]) if skip is None else dt[row] * v[row]
        state = (state + u * k[row].swapaxes(1, 2)).astype(matrices.dtype)
        y = state.astype(np.float32) @ q[row]
        return (y if skip is None else y + skip[:, None, None] * v[row]).ravel(), state

    return _scan(step, matrices, batch)


def _scan(step: Callable[[int, Array], tuple[Array, Array]], slots: Array, batch: Batch) -> Array:
    results: list[Array] = []
    for segment, (source, target, snapshots) in zip(batch.segments, batch.state_slots, strict=True):
        state, first = slots[source] if segment.start else np.zeros_like(slots[0]), len(results)
        for count, slot in (*snapshots, (segment.length, target)):
            while len(results) < first + count:
                result, state = step(len(results), state)
                results.append(result)
            slots[slot] = state
    return np.array(results)
