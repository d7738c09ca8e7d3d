"""The recurrent layers' two operations, over a ragged batch.

The recurrence is a Pallas kernel. The host cuts the step into pieces: the tokens of a segment that
lie in one tile and before one save. A point of the grid takes a piece by matmuls, for some heads,
and Pallas moves the states between their slots and vector memory as the pieces name other slots.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from octavo.backends.tpu import layout
from octavo.backends.tpu.words import iota
from octavo.spec import ops
from octavo.spec.layers import RecurrenceSpec

NAME = "ragged_recurrence"
CARRIED, ZEROS, LOADED = range(3)  # where a piece's state comes from

Ref = Any


class Pieces(NamedTuple):
    """Padding repeats the last one's tile and slots, and has no tokens."""

    tile: Array
    start: Array  # within the tile
    stop: Array
    origin: Array
    source: Array  # the slot of its segment
    target: Array  # the slot of the next save


class Windows(NamedTuple):
    """The convolution's inputs, as rows of: each segment's state, then the step's tokens."""

    sources: Array  # the slot of each segment, or -1 for zeros
    earlier: Array  # [tap, token], for all taps but the token's own
    saved: Array  # [save, tap]
    slots: Array  # of each save, or -1


def convolve(
    op: ops.Convolution,
    x: Array,
    weight: Array,
    bias: Array | None,
    states: Array,
    first: Array,
    windows: Windows,
) -> tuple[Array, Array]:
    """`states` has a row for each layer, slot and input. The layer's slots begin at `first`."""
    history = len(windows.earlier)

    def rows_of(slots: Array) -> Array:
        own = (first + slots)[:, None] * history + jnp.arange(history)
        return jnp.where(slots[:, None] < 0, len(states), own).ravel()

    before = states.at[rows_of(windows.sources)].get(mode="fill", fill_value=0)
    inputs, taps = jnp.concatenate([before, x]), weight.reshape(-1, history + 1).T
    y = x * taps[-1] + (inputs[windows.earlier] * taps[:-1, None]).sum(axis=0)
    y = y if bias is None else y + bias
    states = states.at[rows_of(windows.slots)].set(inputs[windows.saved.ravel()], mode="drop")
    return jax.nn.silu(y) if op.silu else y, states


def recur(
    spec: RecurrenceSpec,
    qkv: Array,
    gates: Array,
    vectors: tuple[Array, Array, Array | None],
    states: Array,
    first: Array,
    pieces: Pieces,
    tile: int,
    interpret: bool,
) -> tuple[Array, Array]:
    """`states` is [layer and slot, head, value channel, key channel]. Padding gets any values."""
    (a_log, dt_bias, skip), tokens = vectors, len(qkv)
    parts = jnp.split(qkv, [spec.sections[0], 2 * spec.sections[0]], axis=1)
    q, k, v = (x.reshape(tokens, -1, n) for x, n in zip(parts, spec.sizes, strict=True))
    dt = jax.nn.softplus(gates[:, : spec.heads] + dt_bias)
    if skip is None:
        q, k = (x * lax.rsqrt((x * x).sum(axis=2, keepdims=True) + ops.L2_EPSILON) for x in (q, k))
        q = q * spec.key_size**-0.5
    beta = jax.nn.sigmoid(gates[:, spec.heads :]) if skip is None else dt
    heads, group = layout.recurrent_heads(spec), spec.heads // spec.key_heads
    factors = [x.reshape(tokens, -1, heads) for x in (-dt * jnp.exp(a_log), beta)]
    inputs = [x.swapaxes(0, 1) for x in (q, k, v, *factors)]

    def rows(count: int, width: int, sharing: int = 1) -> Any:
        return pl.BlockSpec((count, tile, width), lambda h, i, p: (h // sharing, p.tile[i], 0))

    def slot(field: str) -> Any:
        shape = (None, heads, spec.value_size, spec.key_size)
        return pl.BlockSpec(shape, lambda h, i, p: (getattr(p, field)[i], h, 0, 0))

    keys, values = rows(1, spec.key_size, group // heads), rows(heads, spec.value_size)
    y, states = pl.pallas_call(
        functools.partial(_kernel, skip is None),
        (
            ShapeDtypeStruct(inputs[2].shape, jnp.float32),
            ShapeDtypeStruct(states.shape, states.dtype),
        ),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(spec.heads // heads, len(pieces.tile)),
            in_specs=[keys, keys, values, rows(1, heads), rows(1, heads), slot("source")],
            out_specs=(values, slot("target")),
            scratch_shapes=[pltpu.VMEM((heads, spec.value_size, spec.key_size), jnp.float32)],
        ),
        input_output_aliases={len(pieces) + len(inputs): 1},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=interpret,
        name=NAME,
    )(pieces._replace(source=first + pieces.source, target=first + pieces.target), *inputs, states)
    y = y.swapaxes(0, 1)
    return (y if skip is None else y + skip[:, None] * v).reshape(tokens, -1), states


def _kernel(delta: bool, pieces: Pieces, *refs: Ref) -> None:
    q, k, v, log_decays, betas, source, y, target, state = refs
    index, tokens = pl.program_id(1), q.shape[1]
    start, stop, origin = pieces.start[index], pieces.stop[index], pieces.origin[index]

    @pl.when(origin != CARRIED)
    def load() -> None:
        state[...] = jnp.where(origin == LOADED, source[...].astype(jnp.float32), 0)

    @pl.when(start < stop)
    def advance() -> None:
        live = (iota((tokens, 1), 0) >= start) & (iota((tokens, 1), 0) < stop)
        queries, keys = jnp.where(live, q[0], 0), jnp.where(live, k[0], 0)
        products = _dot(queries, keys, 1, 1), _dot(keys, keys, 1, 1) if delta else None

        @pl.loop(0, len(state))
        def each_head(head: Array) -> None:
            own = live & (iota(betas.shape[1:], 1) == head)
            gates = (
                jnp.where(own, x[0], 0).sum(axis=1, keepdims=True) for x in (log_decays, betas)
            )
            inputs = queries, keys, jnp.where(live, v[head], 0), *gates
            state[head], result = _chunk(state[head], inputs, products, stop - start)
            y[head] = jnp.where(live, result, y[head])

    target[...] = state[...].astype(target.dtype)


def _chunk(state: Array, inputs: Any, products: Any, count: Array) -> tuple[Array, Array]:
    """Each token sees the state from before the piece, and what the earlier ones add to it, both
    as they have decayed. Under the delta rule, their u solve (1 + A) u = b."""
    (q, k, v, log_decay, beta), (scores, overlaps) = inputs, products
    i, j = (iota(scores.shape, axis) for axis in (0, 1))
    across = jnp.where(i <= j, log_decay, 0).sum(axis=0, keepdims=True)
    down = jnp.where(i == j, across, 0).sum(axis=1, keepdims=True)
    between, u = jnp.where(j <= i, jnp.exp(jnp.minimum(down - across, 0)), 0), v * beta
    if overlaps is not None:
        a = jnp.where(j < i, overlaps * between * beta, 0)

        def double(level: Array, inverse: Array) -> Array:
            """The inverse of blocks on the diagonal gives that of blocks of twice the size."""
            corner = jnp.where((i ^ j) >> level == 1, a, 0)
            return inverse - _dot(_dot(inverse, corner, 1, 0), inverse, 1, 0)

        levels = jnp.where(count > 1, (len(a) - 1).bit_length(), 0)
        inverse = lax.fori_loop(0, levels, double, (i == j).astype(jnp.float32))
        u = _dot(inverse, u - _dot(k, state, 1, 1) * (jnp.exp(down) * beta), 1, 0)
    y = _dot(q, state, 1, 1) * jnp.exp(down) + _dot(scores * between, u, 1, 0)
    total = log_decay.sum()
    return state * jnp.exp(total) + _dot(u * jnp.exp(total - down), k, 0, 0), y


def _dot(a: Array, b: Array, axis: int, other: int) -> Array:
    axes = (((axis,), (other,)), ((), ()))
    return lax.dot_general(a, b, axes, lax.Precision.HIGHEST, jnp.float32)
