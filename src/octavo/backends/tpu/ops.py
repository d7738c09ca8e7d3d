"""The operations, as one rank of the mesh sees them. Activations are float32 between matmuls."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from octavo.backends import plain
from octavo.backends.arrays import split_heads
from octavo.backends.tpu import adapters, attention, experts, recurrence
from octavo.backends.tpu.activations import activate
from octavo.backends.tpu.layout import Bucket
from octavo.backends.tpu.matmul import multiply
from octavo.backends.tpu.matrices import Stacked, look_up
from octavo.backends.tpu.states import StateRows
from octavo.backends.tpu.writing import Writes, write
from octavo.spec import ops
from octavo.spec.graph import Node
from octavo.spec.plan import Plan
from octavo.spec.weights import Role, Split, Tensor, Weight

RANKS = "ranks"  # the mesh's axis


class Rows(NamedTuple):
    """The tokens of a step."""

    tokens: Array
    positions: Array
    writes: Writes  # where their keys and values go, with a first axis for the cache groups
    states: StateRows | None = None
    # These are None unless the model reads them.
    adapters: Any = None  # each row's slot
    token_types: Any = None
    inputs: Any = None


@dataclass
class Ops:
    """Runs a part of the graph, and has only what that part reads."""

    plan: Plan
    weight: Callable[[Weight], Tensor]
    site: Callable[[ops.Matmul | ops.Embed], Stacked]
    adapters: Any  # each row's slot, which `Select` keeps to its rows
    rows: Any = None
    selected: Any = None
    angles: dict[ops.Rope, tuple[Array, Array]] = field(default_factory=dict)
    segments: Any = None
    cache: Any = None  # a layer's, which its attention replaces
    states: Any = None  # of all the recurrent layers, which this one's operations replace
    first_slot: Any = None  # of this one among them
    writes: tuple[Writes, ...] = ()  # for each of that cache's parts
    heads: Array | None = None  # that attention's Q, K and V, if the cache is its own

    def __call__(self, node: Node, x: Any = None, *others: Array) -> Array:
        match op := node.op:
            case ops.Embed(weight) if weight.role is Role.POSITIONS:
                return look_up(self.weight(weight), self.rows.positions)
            case ops.Embed(weight) if weight.role is Role.TOKEN_TYPES:
                return look_up(self.weight(weight), self.rows.token_types)
            case ops.Embed(weight):
                ids = self.rows.tokens - lax.axis_index(RANKS) * weight.rows
                own = ids.clip(0, weight.rows - 1)
                y = jnp.where((own == ids)[:, None], look_up(self.weight(weight), own), 0)
                return self._adapted(op, ids, y)
            case ops.Input():
                return jnp.asarray(self.rows.inputs)
            case ops.Norm():
                return self._norm(op, x, *others)
            case ops.Matmul(weight, bias):
                y = self._adapted(op, x, multiply(self.plan, x, self.weight(weight)))
                adds = lax.axis_index(RANKS) == 0 if weight.split is Split.COLUMNS else True
                return y + jnp.where(adds, self.weight(bias), 0) if bias else y
            case ops.HeadMatmul(weight):
                matrix = self.weight(weight)
                exact = {"precision": "highest", "preferred_element_type": jnp.float32}
                return plain.by_head(jnp, op, matrix, x.astype(matrix.dtype), **exact)
            case ops.Convolution():
                return self._convolve(op, x)
            case ops.Recurrence():
                return self._recur(op, x, *others)
            case ops.Activate():
                return activate(op, x)
            case ops.Route(bias=bias, expert_scales=scales):
                return experts.route(op, x, self._optional(bias), self._optional(scales))
            case ops.Experts():
                # In the head, padding repeats a real row.
                count = self.segments.bounds[-1] if self.segments else len(x)
                first = lax.axis_index(RANKS) == 0
                return experts.mix(self.plan, op, self.weight, x, others[0], count, first)
            case ops.ScaleByWeight(weight):
                return x * self.weight(weight)
            case ops.Rope():
                return plain.rope(jnp, op, *self.angles[op], x)
            case ops.Attention():
                return self._attend(op, x)
            case ops.Select():
                self.adapters = None if self.adapters is None else self.adapters[self.selected]
                return x[self.selected]
            case ops.AllReduce():
                return lax.psum(x, RANKS)
            case ops.AllGather():
                return lax.all_gather(x, RANKS, axis=1, tiled=True)[:, : node.width]
        return plain.apply(jnp, op, self.rows and self.rows.positions, x, *others)

    def _adapted(self, op: ops.Matmul | ops.Embed, x: Array, y: Array) -> Array:
        return adapters.add(self.plan, op, self.site(op), self.adapters, x, y) if op.lora else y

    def _optional(self, weight: Weight | None) -> Tensor:
        return None if weight is None else self.weight(weight)

    def _norm(self, op: ops.Norm, *inputs: Array) -> Array:
        return plain.norm(jnp, op, self.weight(op.weight), self._optional(op.bias), *inputs)

    def _convolve(self, op: ops.Convolution, x: Array) -> Array:
        weights = self.weight(op.weight), self._optional(op.bias)
        place = self.states.history, self.first_slot, self.rows.states.windows
        y, history = recurrence.convolve(op, x, *weights, *place)
        self.states = self.states._replace(history=history)
        return y

    def _recur(self, op: ops.Recurrence, qkv: Array, gates: Array) -> Array:
        vectors = self.weight(op.a_log), self.weight(op.dt_bias), self._optional(op.skip)
        place = self.states.matrices, self.first_slot, self.rows.states.pieces
        tile = Bucket(len(qkv), len(self.segments.starts), self.plan.draft_tokens).state_tile
        y, matrices = recurrence.recur(
            op.spec, qkv, gates, vectors, *place, tile, self.plan.interpret
        )
        self.states = self.states._replace(matrices=matrices)
        return y

    def _attend(self, op: ops.Attention, x: Array) -> Array:
        def prepared(x: Array, norm: ops.Norm | None) -> Array:
            x = self._norm(norm, x) if norm else x
            return plain.rope(jnp, op.rope, *self.angles[op.rope], x) if op.rope else x

        spec, shape = op.spec, (len(x), -1, op.spec.sizes[0])
        # Or XLA folds the reshape into the matmul, and copies the layer's weights to do so.
        x = lax.optimization_barrier(x)
        q = prepared(x[:, : spec.sections[0]], op.q_norm)
        latent: list[Array] = []
        if op.source is None:
            _, k, rest = jnp.split(x, np.cumsum(spec.sections[:2]), axis=1)
            k = prepared(k, op.k_norm)
            self.heads = jnp.concatenate([q, k, rest], axis=1)
            _, _, v, *latent = split_heads(spec, x)
            self.cache = write(self.cache, self.writes, self.rows.positions, k.reshape(shape), v)
        inputs = q.reshape(shape), self.cache, self.segments, spec, self._optional(op.sinks)
        out = attention.attend(self.plan, *inputs, *latent)
        return out.reshape(len(x), -1)
