"""The operations, as their definitions read. Nothing is fused."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray as Array  # noqa: N812

from octavo.backends.arrays import FlatBatch, flatten
from octavo.backends.reference.cache import Store
from octavo.spec import ops
from octavo.spec.batch import Batch
from octavo.spec.graph import Node
from octavo.spec.ops import Activation, LayerSpec
from octavo.spec.plan import Plan
from octavo.spec.weights import Role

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
        self,
        plan: Plan,
        weights: Mapping[tuple[int | None, str], Array],
        caches: Mapping[int, tuple[int, Sequence[Store]]],
        batch: Batch,
        watched: bool,
    ) -> None:
        """`caches` has each layer's group, and its keys and values."""
        self.heads: list[Array] = []  # each attention's Q, K and V, if they are watched
        self._watched = watched
        self._weights, self._caches, self._batch = weights, caches, batch
        self._block_size = plan.block_size
        self._flat = flatten(batch, plan.block_size, len(plan.groups))

    def __call__(self, node: Node, *inputs: Array) -> Array:
        return np.asarray(self._apply(node, *inputs), np.float32)

    def _apply(self, node: Node, x: Any = None, *others: Array) -> Any:
        w, positions = self._weights, self._flat.positions
        match op := node.op:
            case ops.Embed(weight):
                return w[weight.key][
                    positions if weight.role is Role.POSITIONS else self._batch.tokens
                ]
            case ops.Norm(weight, bias, epsilon):
                y = x.reshape(-1, weight.rows)
                y = y - y.mean(axis=1, keepdims=True) if bias else y
                y = y / np.sqrt((y * y).mean(axis=1, keepdims=True) + epsilon) * w[weight.key]
                return (y + w[bias.key] if bias else y).reshape(x.shape)
            case ops.Matmul(weight, bias):
                return x @ w[weight.key].T + (w[bias.key] if bias else 0)
            case ops.Activate(function, gated):
                gate, up = np.split(x, 2, axis=1) if gated else (x, 1)
                return _ACTIVATIONS[function](gate) * up
            case ops.Rope():
                return rope(op, positions, x)
            case ops.Attention(spec):
                self.heads += [x.reshape(len(x), -1, spec.head_size)] * self._watched
                group, stores = self._caches[node.layer]
                return attend(spec, x, stores, self._flat, self._block_size, group)
            case ops.Add():
                return x + others[0]
            case ops.Mul():
                return x * others[0]
            case ops.Scale(factor):
                return x * factor
            case ops.ScaleByPosition(beta, period):
                return x * (1 + beta * np.log1p(positions // period))[:, None]
            case ops.Softcap(cap):
                return cap * np.tanh(x / cap)
            case ops.Slice():
                return x[:, op.columns]
            case ops.Concat():
                return np.concatenate([x, *others], axis=1)
            case ops.Select():
                return x[[each.row for each in self._batch.logits_requests]]
        raise TypeError(f"no family can trace {op}")


def rope(op: ops.Rope, positions: Array, x: Array) -> Array:
    pairs = np.arange(len(op.frequencies))
    first, second = (2 * pairs, 2 * pairs + 1) if op.interleaved else (pairs, pairs + len(pairs))
    angles = positions.astype(np.float32)[:, None, None] * np.array(op.frequencies, np.float32)
    cos, sin = np.cos(angles) * op.scale, np.sin(angles) * op.scale
    heads = x.reshape(len(x), -1, op.head_size).copy()
    a, b = heads[..., first], heads[..., second]
    heads[..., first], heads[..., second] = a * cos - b * sin, b * cos + a * sin
    return heads.reshape(x.shape)


def attend(
    spec: LayerSpec,
    qkv: Array,
    stores: Sequence[Store],
    batch: FlatBatch,
    block_size: int,
    group: int = 0,
) -> Array:
    keys, values = stores
    heads = qkv.reshape(len(qkv), -1, spec.head_size)
    q, k, v = np.split(heads, [spec.heads, spec.heads + spec.kv_heads], axis=1)
    slots = batch.blocks[:, group] * block_size + batch.positions % block_size
    keys.write(slots, k)
    values.write(slots, v)

    out = np.empty_like(q)
    tables = np.split(batch.tables[:, group], batch.entries.cumsum()[:-1])
    for rows, table in zip(
        np.split(np.arange(len(q)), batch.lengths.cumsum()[:-1]), tables, strict=True
    ):
        positions = batch.positions[rows]
        window = spec.window or positions[-1] + 1
        seen = np.arange(max(positions[0] + 1 - window, 0), positions[-1] + 1)
        slots = table[seen // block_size] * block_size + seen % block_size
        k, v, age = keys.read(slots), values.read(slots), positions[:, None] - seen
        for head in range(spec.heads):
            shared = head * spec.kv_heads // spec.heads
            scores = q[rows, head] @ k[:, shared].T * spec.scale
            if spec.softcap:
                scores = spec.softcap * np.tanh(scores / spec.softcap)
            scores = np.where((age >= 0) & (age < window), scores, -np.inf)
            weights = np.exp(scores - scores.max(axis=1, keepdims=True))
            out[rows, head] = weights / weights.sum(axis=1, keepdims=True) @ v[:, shared]
    return out.reshape(len(qkv), -1)
