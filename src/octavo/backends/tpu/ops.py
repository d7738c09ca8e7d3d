"""The operations, as one rank of the mesh sees them. Activations are float32 between matmuls."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from octavo.backends.tpu import attention
from octavo.backends.tpu.attention import Segments
from octavo.backends.tpu.cache import LayerCache, write
from octavo.backends.tpu.matrices import count_rows, look_up, multiply
from octavo.spec.config import Activation
from octavo.spec.model import Tensor
from octavo.spec.plan import Plan

RANKS = "ranks"  # the mesh's axis

_ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    Activation.SILU: jax.nn.silu,
    Activation.GELU: functools.partial(jax.nn.gelu, approximate=False),
    Activation.GELU_TANH: jax.nn.gelu,
    Activation.RELU: jax.nn.relu,
}


class Rows(NamedTuple):
    """An item for each token of a step."""

    tokens: Array
    positions: Array
    blocks: Array  # that its key and value go to


class Matmuls:
    """The operations that need to know nothing of the step."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def norm(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        if bias is not None:
            x = x - x.mean(axis=-1, keepdims=True)
        x = x * lax.rsqrt((x * x).mean(axis=-1, keepdims=True) + self._plan.config.norm_epsilon)
        return x * weight if bias is None else x * weight + bias

    def linear(self, x: Array, weight: Tensor, bias: Array | None = None) -> Array:
        y = multiply(self._plan, x, weight)
        return y if bias is None else y + bias


class Head(Matmuls):
    def __init__(self, plan: Plan, selected: Array) -> None:
        super().__init__(plan)
        self._selected = selected

    def select(self, x: Array) -> Array:
        return x[self._selected]

    def logits(self, x: Array, weight: Tensor) -> Array:
        logits = lax.all_gather(self.linear(x, weight), RANKS, axis=1, tiled=True)
        return logits[:, : self._plan.config.vocab_size]


class Body(Matmuls):
    def __init__(self, plan: Plan, rows: Rows, segments: Segments) -> None:
        super().__init__(plan)
        self._config = config = plan.config.shard(plan.tensor_parallel)
        self._rows = rows
        self._segments = segments
        self.heads: list[Array] = []  # the last Q, K and V
        if rope := config.rope:
            angles = rows.positions[:, None, None] * jnp.array(rope.frequencies, jnp.float32)
            self._cos, self._sin = jnp.cos(angles) * rope.scale, jnp.sin(angles) * rope.scale

    def embed(self, tokens: Tensor, positions: Tensor | None = None) -> Array:
        count = count_rows(tokens)
        ids = self._rows.tokens - lax.axis_index(RANKS) * count
        own = ids.clip(0, count - 1)
        x = lax.psum(jnp.where((own == ids)[:, None], look_up(tokens, own), 0), RANKS)
        return x if positions is None else x + look_up(positions, self._rows.positions)

    def attend(
        self,
        qkv: Array,
        cache: LayerCache,
        scale: float,
        window: int | None = None,
        q_norm: Array | None = None,
        k_norm: Array | None = None,
    ) -> tuple[Array, LayerCache]:
        plan, config, rows = self._plan, self._config, self._rows
        # Or XLA folds the reshape into the matmul, and copies the layer's weights to do so.
        heads = lax.optimization_barrier(qkv).reshape(len(qkv), -1, config.head_size)
        q, k, v = jnp.split(heads, [config.heads, config.heads + config.kv_heads], axis=1)
        q, k = self._norm_and_rope(q, q_norm), self._norm_and_rope(k, k_norm)
        self.heads = [q, k, v]
        cache = write(cache, rows.blocks, rows.positions % plan.block_size, k, v)
        out = attention.attend(plan, q, cache, self._segments, scale, window)
        return out.reshape(len(qkv), -1), cache

    def expand(
        self, x: Array, weight: Tensor, bias: Array | None, activation: Activation, gated: bool
    ) -> Array:
        wide = self.linear(x, weight, bias)
        if not gated:
            return _ACTIVATIONS[activation](wide)
        gate, up = jnp.split(wide, 2, axis=1)
        return _ACTIVATIONS[activation](gate) * up

    def project(self, x: Array, weight: Tensor, bias: Array | None, residual: Array) -> Array:
        y = residual + lax.psum(self.linear(x, weight), RANKS)
        return y if bias is None else y + bias

    def _norm_and_rope(self, x: Array, weight: Array | None) -> Array:
        if weight is not None:
            x = self.norm(x, weight)
        if self._config.rope is None:
            return x
        (a, b), cos, sin = jnp.split(x, 2, axis=-1), self._cos, self._sin
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)
