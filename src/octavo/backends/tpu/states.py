"""The recurrent states' arrays, and the integers that tell a step where its own are."""

from typing import Any, NamedTuple

import jax
import numpy as np

from octavo.backends.arrays import (
    NUMPY_TYPES,
    SAVES,
    FlatStates,
    flatten_states,
    padded_rows,
    ragged,
)
from octavo.backends.tpu import layout
from octavo.backends.tpu.layout import Bucket
from octavo.backends.tpu.recurrence import CARRIED, LOADED, ZEROS, Pieces, Windows
from octavo.backends.tpu.transfers import Extent
from octavo.spec.batch import Batch
from octavo.spec.layers import StateSpec
from octavo.spec.plan import Plan


class States(NamedTuple):
    """Of all the layers, layer after layer and slot after slot. Ranks share the second axis."""

    history: Any
    matrices: Any  # None without a recurrence


class StateRows(NamedTuple):
    windows: Windows
    pieces: Pieces | None


def spec_of(plan: Plan) -> StateSpec:
    """As one rank has it."""
    graph = layout.program(plan.config, plan.tensor_parallel, range(plan.config.layers))
    return next(iter(graph.states.values()))


def shapes(plan: Plan) -> States | None:
    if plan.states is None:
        return None
    spec, count = spec_of(plan), len(plan.states.layers) * plan.states.slots
    history = jax.ShapeDtypeStruct((count * spec.history, spec.channels), np.float32)
    if spec.recurrence is None:
        return States(history, None)
    heads, _, keys, values = spec.recurrence
    dtype = NUMPY_TYPES[plan.states.dtype]
    return States(history, jax.ShapeDtypeStruct((count, heads, values, keys), dtype))


def extents(plan: Plan) -> States | None:
    """Of a slot, in each array that `shapes` has."""
    if plan.states is None:
        return None
    spec, shelves = spec_of(plan), (len(plan.states.layers), plan.states.slots)
    return States(Extent(spec.history, *shelves), Extent(1, *shelves) if spec.recurrence else None)


def held_bytes(plan: Plan, states: States | None) -> int:
    """On one rank, with the padding of the chip's tiles."""
    if plan.states is None or states is None:
        return 0
    spec = spec_of(plan)
    return len(states.history) // spec.history * layout.state_bytes(spec, plan.states.dtype)


def pack(plan: Plan, bucket: Bucket, batch: Batch) -> StateRows | None:
    if plan.states is None:
        return None
    spec, flat = spec_of(plan), flatten_states(batch)
    pieces = _pieces(flat, bucket) if spec.recurrence else None
    return StateRows(_windows(flat, bucket, spec.history), pieces)


def _windows(flat: FlatStates, bucket: Bucket, history: int) -> Windows:
    def before(segment: np.ndarray, offset: np.ndarray) -> np.ndarray:
        back = offset[:, None] + np.arange(-history, 0)
        own = bucket.requests * history + flat.rows[segment]
        return np.where(back < 0, (segment[:, None] + 1) * history, own[:, None]) + back

    def padded(x: np.ndarray, length: int, filler: int) -> Any:
        return padded_rows(x, length, filler).astype(np.int32)

    saved = before(np.arange(len(flat.rows)).repeat(SAVES), flat.counts.ravel())
    return Windows(
        padded(flat.sources, bucket.requests, -1),
        padded(before(*ragged(flat.lengths)), bucket.tokens, 0).T,
        padded(saved, SAVES * bucket.requests, 0),
        padded(flat.slots.ravel(), SAVES * bucket.requests, -1),
    )


def _pieces(flat: FlatStates, bucket: Bucket) -> Pieces:
    size, (segment, save) = bucket.state_tile, np.nonzero(flat.slots >= 0)
    start = flat.rows[segment] + np.where(save, flat.counts[segment, save - 1], 0)
    stop = flat.rows[segment] + flat.counts[segment, save]
    first = np.minimum(start, bucket.tokens - 1) // size
    run, step = ragged(np.maximum(-(-stop // size) - first, 1))  # a save may have no new tokens
    tile, source = first[run] + step, flat.sources[segment[run]]
    origin = np.where((step > 0) | (save[run] > 0), CARRIED, np.where(source < 0, ZEROS, LOADED))
    within = (np.clip(each[run] - tile * size, 0, size) for each in (start, stop))
    fields = [tile, *within, origin, source.clip(0), flat.slots[segment, save][run]]
    most = bucket.tokens // size + SAVES * bucket.requests
    packed = np.pad(np.array(fields, np.int32), [(0, 0), (0, most - len(run))], "edge")
    packed[1:4, len(run) :] = [[0], [0], [CARRIED]]
    return Pieces(*packed)
