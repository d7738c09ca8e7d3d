"""The operations, as their definitions read."""

import math

import numpy as np
from numpy import ndarray as Array  # noqa: N812

from octavo.backends.reference.cache import Store
from octavo.spec.batch import Batch
from octavo.spec.config import Activation, ModelConfig

_ACTIVATIONS = {
    Activation.SILU: lambda x: x / 2 * (1 + np.tanh(x / 2)),
    Activation.GELU: lambda x: x / 2 * (1 + np.vectorize(math.erf, "f")(x / math.sqrt(2))),
    Activation.GELU_TANH: lambda x: (
        x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    ),
    Activation.RELU: lambda x: np.maximum(x, 0),
}


class ReferenceOps:
    def __init__(
        self, config: ModelConfig, block_size: int, batch: Batch, watched: bool = False
    ) -> None:
        self.heads: list[Array] = []  # each layer's Q, K and V, if they are watched
        self._watched = watched
        self._config = config
        self._block_size = block_size
        self._batch = batch
        self._positions = np.concatenate([s.start + np.arange(s.length) for s in batch.segments])

    def embed(self, tokens: Array, positions: Array | None = None) -> Array:
        x = tokens[self._batch.tokens]
        return x if positions is None else x + positions[self._positions]

    def norm(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        if bias is not None:
            x = x - x.mean(axis=-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + self._config.norm_epsilon) * weight
        return x if bias is None else x + bias

    def linear(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        return x @ weight.T if bias is None else x @ weight.T + bias

    def attend(
        self,
        qkv: Array,
        cache: tuple[Store, Store],
        scale: float,
        window: int | None = None,
        q_norm: Array | None = None,
        k_norm: Array | None = None,
    ) -> tuple[Array, tuple[Store, Store]]:
        config, (keys, values) = self._config, cache
        heads = qkv.reshape(len(qkv), -1, config.head_size)
        q, k, v = np.split(heads, [config.heads, config.heads + config.kv_heads], axis=1)
        q, k = self._norm_and_rope(q, q_norm), self._norm_and_rope(k, k_norm)
        if self._watched:
            self.heads.append(np.concatenate([q, k, v], axis=1).astype(np.float32))

        contexts, row, size = [], 0, self._block_size
        for start, length, blocks in self._batch.segments:
            seen = np.arange(start + length)
            slots, rows = (
                np.array(blocks)[seen // size] * size + seen % size,
                slice(row, row + length),
            )
            keys.write(slots[start:], k[rows])
            values.write(slots[start:], v[rows])
            contexts.append((slots, rows))
            row += length

        out = np.empty_like(q)
        for slots, rows in contexts:
            age = self._positions[rows, None] - np.arange(len(slots))
            visible = (age >= 0) & (age < (window or len(slots)))
            k, v = keys.read(slots), values.read(slots)
            for head in range(config.heads):
                shared = head * config.kv_heads // config.heads
                scores = np.where(visible, q[rows, head] @ k[:, shared].T * scale, -np.inf)
                weights = np.exp(scores - scores.max(axis=1, keepdims=True))
                out[rows, head] = weights / weights.sum(axis=1, keepdims=True) @ v[:, shared]
        return out.reshape(len(qkv), -1), cache

    def expand(
        self, x: Array, weight: Array, bias: Array | None, activation: Activation, gated: bool
    ) -> Array:
        wide = self.linear(x, weight, bias)
        gate, up = np.split(wide, 2, axis=1) if gated else (wide, 1)
        return np.asarray(_ACTIVATIONS[activation](gate) * up)

    def project(self, x: Array, weight: Array, bias: Array | None, residual: Array) -> Array:
        return np.asarray(residual + self.linear(x, weight, bias))

    def select(self, x: Array) -> Array:
        return x[[wanted.row for wanted in self._batch.logits_requests]]

    def logits(self, x: Array, weight: Array) -> Array:
        return self.linear(x, weight)

    def _norm_and_rope(self, x: Array, weight: Array | None) -> Array:
        if weight is not None:
            x = self.norm(x, weight)
        if (rope := self._config.rope) is None:
            return x
        frequencies = np.array(rope.frequencies, np.float32)
        angles = self._positions.astype(np.float32)[:, None, None] * frequencies
        cos, sin = np.cos(angles) * rope.scale, np.sin(angles) * rope.scale
        a, b = np.split(x, 2, axis=-1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)
