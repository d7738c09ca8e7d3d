"""A mixture of experts: the router, and the experts' MLPs over tokens that are sorted for them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from octavo.backends.tpu import matmul
from octavo.backends.tpu.activations import activate
from octavo.spec import ops
from octavo.spec.plan import Plan
from octavo.spec.weights import Tensor, Weight


def route(op: ops.Route, logits: Array, bias: Array | None, scales: Array | None) -> Array:
    """A row of NaN chooses experts like any other, and gives them weights of NaN."""
    scores = jax.nn.sigmoid(logits) if op.sigmoid else jax.nn.softmax(logits)
    merits = scores if bias is None else scores + bias
    merits = jnp.where(jnp.isnan(merits), -jnp.inf, merits)
    if op.top_groups < op.groups:
        merits = merits.reshape(len(logits), op.groups, -1)
        strengths = lax.top_k(merits, min(merits.shape[2], 2))[0].sum(axis=2)
        kept = _marks(lax.top_k(strengths, op.top_groups)[1], op.groups).any(axis=1)
        merits = jnp.where(kept[..., None], merits, -jnp.inf).reshape(logits.shape)
    chosen = lax.top_k(merits, op.top)[1]

    def of_chosen(x: Array) -> Array:  # a TPU gathers single values slowly
        return jnp.where(_marks(chosen, logits.shape[1]), x[:, None], 0).sum(axis=2)

    weights = of_chosen(scores if scales is None else scores * scales) * op.scale
    if op.normalize:
        weights /= of_chosen(scores).sum(axis=1, keepdims=True) + 1e-20
    return jnp.concatenate([chosen.astype(jnp.float32), weights], axis=1)


def mix(
    plan: Plan,
    op: ops.Experts,
    weight: Callable[[Weight], Tensor],
    x: Array,
    routes: Array,
    count: Any,
    first_rank: Any,
) -> Array:
    """The rows from `count` on are padding, which goes to no expert and gets zeros."""
    chosen, shares = jnp.split(routes, 2, axis=1)
    real = jnp.arange(len(x))[:, None] < count
    # In the order [choice, token], so that the sum at the end is of whole arrays.
    experts = jnp.where(real, chosen.astype(jnp.int32), op.up.experts).T.ravel()
    order = jnp.argsort(experts)
    y = matmul.operand(plan, x)[order % len(x)]
    by = matmul.schedule(y, _marks(experts, op.up.experts).sum(axis=0))
    up_bias, down_bias = (weight(each) if each else None for each in (op.up_bias, op.down_bias))
    y = activate(op.activation, matmul.multiply_grouped(plan, y, weight(op.up), by, up_bias))
    y = matmul.multiply_grouped(plan, y, weight(op.down), by, down_bias, first_rank)
    y = y[jnp.argsort(order)].reshape(op.top, *x.shape)
    return jnp.where(real, (y * shares.T[..., None]).sum(axis=0), 0)


def _marks(indexes: Array, count: int) -> Array:
    return indexes[..., None] == jnp.arange(count)
