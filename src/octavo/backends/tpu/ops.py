"""The operations, as one rank of the mesh sees them. Activations are float32 between matmuls."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from octavo.backends import plain
from octavo.backends.tpu import attention
from octavo.backends.tpu.matrices import look_up, multiply
from octavo.backends.tpu.writing import Writes, write
from octavo.spec import ops
from octavo.spec.graph import Node
from octavo.spec.ops import Activation
from octavo.spec.plan import Plan
from octavo.spec.weights import Role, Split, Tensor, Weight

RANKS = "ranks"  # the mesh's axis

_ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    Activation.SILU: jax.nn.silu,
    Activation.GELU: functools.partial(jax.nn.gelu, approximate=False),
    Activation.GELU_TANH: jax.nn.gelu,
    Activation.RELU: jax.nn.relu,
}


class Rows(NamedTuple):
    """The tokens of a step."""

    tokens: Array
    positions: Array
    writes: Writes  # where their keys and values go, with a first axis for the cache groups


@dataclass
class Ops:
    """Runs a part of the graph, and has only what that part reads."""

    plan: Plan
    weight: Callable[[Weight], Tensor]
    rows: Any = None
    selected: Any = None
    angles: dict[ops.Rope, tuple[Array, Array]] = field(default_factory=dict)
    segments: Any = None
    cache: Any = None  # a layer's, which its attention replaces
    heads: Array | None = None  # that attention's Q, K and V

    def __call__(self, node: Node, x: Any = None, *others: Array) -> Array:
        match op := node.op:
            case ops.Embed(weight) if weight.role is Role.POSITIONS:
                return look_up(self.weight(weight), self.rows.positions)
            case ops.Embed(weight):
                ids = self.rows.tokens - lax.axis_index(RANKS) * weight.rows
                own = ids.clip(0, weight.rows - 1)
                return jnp.where((own == ids)[:, None], look_up(self.weight(weight), own), 0)
            case ops.Norm():
                return self._norm(op, x, *others)
            case ops.Matmul(weight, bias):
                y = multiply(self.plan, x, self.weight(weight))
                adds = lax.axis_index(RANKS) == 0 if weight.split is Split.COLUMNS else True
                return y + jnp.where(adds, self.weight(bias), 0) if bias else y
            case ops.Activate(function, gated):
                gate, up = jnp.split(x, 2, axis=1) if gated else (x, 1)
                return _ACTIVATIONS[function](gate) * up
            case ops.Rope():
                return plain.rope(jnp, op, *self.angles[op], x)
            case ops.Attention():
                return self._attend(op, x)
            case ops.Select():
                return x[self.selected]
            case ops.AllReduce():
                return lax.psum(x, RANKS)
            case ops.AllGather():
                return lax.all_gather(x, RANKS, axis=1, tiled=True)[:, : node.width]
        return plain.apply(jnp, op, self.rows and self.rows.positions, x, *others)

    def _norm(self, op: ops.Norm, *inputs: Array) -> Array:
        return plain.norm(
            jnp, op, self.weight(op.weight), op.bias and self.weight(op.bias), *inputs
        )

    def _attend(self, op: ops.Attention, qkv: Array) -> Array:
        spec, tokens = op.spec, len(qkv)
        # Or XLA folds the reshape into the matmul, and copies the layer's weights to do so.
        q, k, v = jnp.split(lax.optimization_barrier(qkv), np.cumsum(spec.sections[:2]), axis=1)
        if op.q_norm and op.k_norm:
            q, k = self._norm(op.q_norm, q), self._norm(op.k_norm, k)
        if op.rope:
            q, k = (plain.rope(jnp, op.rope, *self.angles[op.rope], x) for x in (q, k))
        self.heads = jnp.concatenate([q, k, v], axis=1)
        q, k, v = (x.reshape(tokens, -1, spec.head_size) for x in (q, k, v))
        self.cache = write(self.cache, self.rows.writes, k, v)
        return attention.attend(self.plan, q, self.cache, self.segments, spec).reshape(tokens, -1)
