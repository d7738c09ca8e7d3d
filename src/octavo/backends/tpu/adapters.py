"""LoRA. Neighbouring slots fill the matrix unit together, and a mask keeps each row to its own.

A loop visits the pairs of a tile of tokens and a group of slots that a step has. So slots that are
not in use cost nothing, and neither does a site that the step's adapters lack.
"""

from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from octavo.backends.arrays import NUMPY_TYPES
from octavo.backends.tpu import layout, matmul
from octavo.backends.tpu.matrices import Stacked
from octavo.backends.tpu.pages import LANES
from octavo.spec.adapters import Factors
from octavo.spec.ops import Embed, Matmul
from octavo.spec.plan import Plan


class Slots(NamedTuple):
    """Of one site. In a stack each has another axis first."""

    a: Any  # [section, slot and rank, input]
    b: Any  # [slot and rank, output]
    held: Any  # [slot]: 1 if its adapter has the site


_AXES = Slots(2, 1, 1)  # along which a stack has its slots


def stack_of(op: Matmul | Embed) -> str:
    """A site outside the layers has its own."""
    name = op.lora.site if op.lora and op.weight.layer is None else f"layers' {op.weight.name}"
    return f"{name} {layout.site_shape(op)}"


def shapes(plan: Plan, op: Matmul | Embed) -> Slots:
    (slots, rank, inputs, sizes), dtype = layout.site_shape(op), NUMPY_TYPES[plan.dtype]
    return Slots(
        ShapeDtypeStruct((len(sizes), slots * rank, inputs), dtype),
        ShapeDtypeStruct((slots * rank, sum(sizes)), dtype),
        ShapeDtypeStruct((slots,), np.int32),
    )


def member(plan: Plan, op: Matmul | Embed, factors: Factors | None) -> Slots:
    """For one slot."""
    (_, rank, inputs, sizes), dtype = layout.site_shape(op), NUMPY_TYPES[plan.dtype]
    a, b = np.zeros((len(sizes), rank, inputs), dtype), np.zeros((rank, sum(sizes)), dtype)
    if factors:
        own = factors.b.shape[1]
        with np.errstate(over="ignore"):
            a[:, :own], b[:own] = factors.a, factors.b.T
        if not np.isfinite(b).all():  # its group's rows multiply `b` by zero, but only its own `a`
            a[:], b[:] = np.nan, 0
    return Slots(a, b, np.array([factors is not None], np.int32))


def one_slot(stack: Slots, count: int) -> Slots:
    """From the shapes of a stack of so many."""

    def cut(x: Any, axis: int) -> Any:
        return x.update(shape=(*x.shape[:axis], x.shape[axis] // count, *x.shape[axis + 1 :]))

    return Slots(*map(cut, stack, _AXES))


def insert(stack: Slots, new: Slots, slot: Array) -> Slots:
    def put(whole: Array, own: Array, axis: int) -> Array:
        return lax.dynamic_update_slice_in_dim(whole, own, slot * own.shape[axis], axis)

    return Slots(*map(put, stack, new, _AXES))


def add(plan: Plan, op: Matmul | Embed, site: Stacked, slots: Array, x: Array, y: Array) -> Array:
    """`y` with each row's adapter. For a table, `x` has ids, and those outside it add nothing."""
    (count, rank, inputs, sizes), (stack, index) = layout.site_shape(op), site
    group, tile = min(max(LANES // rank, 1), count), min(len(y), layout.ADAPTER_TOKENS)
    width, rows = group * rank, jnp.arange(len(y))
    x = x if isinstance(op, Embed) else matmul.operand(plan, x)

    def visit(state: tuple[Array, Array]) -> tuple[Array, Array]:
        y, left = state
        row = left.argmax()
        start = jnp.minimum(row // tile * tile, len(y) - tile)
        first = jnp.minimum(slots[row] // group * group, count - group)
        own = left & (rows < start + tile) & (slots >= first) & (slots < first + group)
        some, before, slot, mine = (
            lax.dynamic_slice_in_dim(each, start, tile) for each in (x, y, slots, own)
        )
        if isinstance(op, Embed):  # for a gather, XLA would transpose the factors
            some = matmul.operand(plan, jax.nn.one_hot(some, inputs))
        a = lax.dynamic_slice(stack.a, (index, 0, first * rank, 0), (1, len(sizes), width, inputs))
        b = lax.dynamic_slice(stack.b, (index, first * rank, 0), (1, width, sum(sizes)))
        low = matmul.dot(some, a.reshape(-1, inputs), 1)
        kept = slot[:, None] == first + np.tile(np.arange(width) // rank, len(sizes))
        lows = jnp.split(matmul.operand(plan, jnp.where(kept, low, 0)), len(sizes), axis=1)
        pairs = zip(lows, jnp.split(b[0], np.cumsum(sizes[:-1]), axis=1), strict=True)
        added = jnp.concatenate([matmul.dot(*pair, 0) for pair in pairs], axis=1)
        after = jnp.where(mine[:, None], before + added, before)
        return lax.dynamic_update_slice_in_dim(y, after, start, 0), left & ~own

    wanted = ((slots[:, None] == jnp.arange(count)) & (stack.held[index] > 0)).any(axis=1)
    return cast(Array, lax.while_loop(lambda state: state[1].any(), visit, (y, wanted))[0])
