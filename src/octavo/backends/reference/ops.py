"""The operations, as their definitions read. Nothing is fused."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray as Array  # noqa: N812

from octavo.backends.arrays import FlatBatch, flatten, split_heads
from octavo.backends.reference.cache import Centred, Store, is_fine
from octavo.backends.reference.recurrence import State, convolve, recur
from octavo.backends.reference.rope import rope
from octavo.spec import ops
from octavo.spec.adapters import NO_ADAPTER, Factors
from octavo.spec.batch import Batch
from octavo.spec.formats import KeyStatistics
from octavo.spec.graph import Node
from octavo.spec.layers import LayerSpec
from octavo.spec.ops import Activation
from octavo.spec.plan import Plan
from octavo.spec.weights import Role, Weight

_ACTIVATIONS = {
    Activation.SILU: lambda x: x * _sigmoid(x),
    Activation.GELU: lambda x: x / 2 * (1 + np.vectorize(math.erf, "f")(x / math.sqrt(2))),
    Activation.GELU_TANH: lambda x: (
        x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    ),
    Activation.QUICK_GELU: lambda x: x * _sigmoid(ops.QUICK_GELU_SLOPE * x),
    Activation.RELU: lambda x: np.maximum(x, 0),
    Activation.RELU2: lambda x: np.maximum(x, 0) ** 2,
}


class ReferenceOps:
    def __init__(
        self,
        plan: Plan,
        weights: Mapping[tuple[int | None, str], Array],
        caches: Mapping[int, tuple[int, Sequence[Store]]],
        states: Mapping[int, State],
        adapters: Mapping[int, Mapping[str, Factors]],
        batch: Batch,
        watched: bool,
    ) -> None:
        """`caches` has the group, keys and values of each of `KVFormat.parts`."""
        self.heads: list[Array] = []  # each attention's Q, K and V, if they are watched
        self.hidden: Any = None  # what the head took
        self._watched, self._states, self._adapters = watched, states, adapters
        self._weights, self._caches, self._batch = weights, caches, batch
        self._plan = plan
        self._flat = flatten(batch, plan.block_size, len(plan.groups))
        slots = batch.adapters or [NO_ADAPTER] * len(batch.segments)
        self._slots = np.repeat(slots, self._flat.lengths)  # for each row

    def __call__(self, node: Node, *inputs: Array) -> Array:
        return np.asarray(self._apply(node, *inputs), np.float32)

    def _apply(self, node: Node, x: Any = None, *others: Array) -> Any:
        w, positions = self._weights, self._flat.positions
        match op := node.op:
            case ops.Embed(weight) if weight.role is Role.POSITIONS:
                return w[weight.key][positions]
            case ops.Embed(weight) if weight.role is Role.TOKEN_TYPES:
                return w[weight.key][self._batch.token_types or [0] * len(positions)]
            case ops.Embed(weight):
                tokens = np.array(self._batch.tokens)
                return w[weight.key][tokens] + self._adapted(op, tokens, node.width)
            case ops.Input(width):
                values = self._batch.inputs or bytes(4 * len(positions) * width)
                return np.frombuffer(values, np.float32).reshape(-1, width)
            case ops.Norm(weight, bias, epsilon):
                y = x.reshape(-1, weight.rows)
                y = y - y.mean(axis=1, keepdims=True) if bias else y
                y = y / np.sqrt((y * y).mean(axis=1, keepdims=True) + epsilon) * w[weight.key]
                return (y + w[bias.key] if bias else y).reshape(x.shape)
            case ops.Matmul(weight, bias):
                self.hidden = x
                y = x @ w[weight.key].T + (w[bias.key] if bias else 0)
                return y + self._adapted(op, x, node.width)
            case ops.HeadMatmul(weight, transposed):
                matrices = w[weight.key].reshape(weight.heads, -1, weight.columns or 0)
                matrices = matrices if transposed else matrices.swapaxes(1, 2)
                heads = x.reshape(len(x), weight.heads, 1, matrices.shape[1])
                return (heads @ matrices).reshape(len(x), node.width)
            case ops.Convolution(weight, bias, silu):
                taps, history = w[weight.key].reshape(-1, weight.taps), self._states[node.layer][0]
                y = convolve(x, taps, history, self._batch) + (w[bias.key] if bias else 0)
                return y * _sigmoid(y) if silu else y
            case ops.Recurrence(heads, a_log, dt_bias, skip):
                vectors = w[a_log.key], w[dt_bias.key], w[skip.key] if skip else None
                return recur(
                    heads, x, others[0], self._states[node.layer][1], self._batch, *vectors
                )
            case ops.Activate():
                return activate(op, x)
            case ops.Route(bias=bias, expert_scales=scales):
                return route(op, x, w[bias.key] if bias else 0, w[scales.key] if scales else 1)
            case ops.Experts():
                return self._experts(op, x, *others)
            case ops.Rope():
                return rope(op, positions, x)
            case ops.Attention(spec, sinks=sinks, source=source):
                if self._watched and source is None:
                    self.heads.append(x.reshape(len(x), -1, spec.unit))
                layer, plan = node.layer if source is None else source, self._plan
                (group, stores), fine = self._caches[layer], self._caches.get(~layer)
                centring = plan.statistics(layer), plan.config.graph.key_rope(layer)
                own = group, w[sinks.key] if sinks else None, fine, centring
                return attend(spec, x, stores, self._flat, plan.block_size, *own)
            case ops.Add():
                return x + others[0]
            case ops.Mul():
                return x * others[0]
            case ops.Scale(factor):
                return x * factor
            case ops.ScaleByWeight(weight):
                return x * w[weight.key]
            case ops.SigmoidGate():
                return x * _sigmoid(others[0])
            case ops.ScaleByPosition(beta, period):
                return x * (1 + beta * np.log1p(positions // period))[:, None]
            case ops.Softcap(cap):
                return cap * np.tanh(x / cap)
            case ops.Slice():
                return x[:, op.columns]
            case ops.Concat():
                return np.concatenate([x, *others], axis=1)
            case ops.Select():
                rows = [each.row for each in self._batch.logits_requests] + self._batch.hidden_rows
                self._slots = self._slots[rows]
                return x[rows]
        raise TypeError(f"no family can trace {op}")

    def _adapted(self, op: ops.Matmul | ops.Embed, x: Array, width: int) -> Array:
        """What each row's adapter adds. For a table, `x` has the tokens."""
        out = np.zeros((len(x), width), np.float32)
        for slot, adapter in self._adapters.items():
            if op.lora and (factors := adapter.get(op.lora.site)):
                rows, ends = self._slots == slot, np.cumsum(op.weight.sections)[:-1]
                if isinstance(op, ops.Embed):
                    out[rows] = factors.a[0].T[x[rows]] @ factors.b.T
                else:
                    pairs = zip(factors.a, np.split(factors.b, ends), strict=True)
                    out[rows] = np.hstack([x[rows] @ a.T @ b.T for a, b in pairs])
        return out

    def _experts(self, op: ops.Experts, x: Array, routes: Array) -> Array:
        def linear(x: Array, weight: Weight, bias: Weight | None) -> Any:
            return x @ w[weight.key][expert].T + (w[bias.key][expert] if bias else 0)

        w, out = self._weights, np.zeros_like(x)
        chosen, shares = np.split(routes, 2, axis=1)
        for expert in np.unique(chosen).astype(int):
            rows, places = np.nonzero(chosen == expert)
            wide = activate(op.activation, linear(x[rows], op.up, op.up_bias))
            out[rows] += linear(wide, op.down, op.down_bias) * shares[rows, places, None]
        return out


def _sigmoid(x: Array) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def activate(op: ops.Activate, x: Array) -> Any:
    gate, up = np.split(x, 2, axis=1) if op.gated else (x, 1)
    if op.limit:
        gate, up = np.minimum(gate, op.limit), np.clip(up, -op.limit, op.limit) + 1
    return _ACTIVATIONS[op.function](gate) * up


def route(op: ops.Route, logits: Array, bias: Any = 0, scales: Any = 1) -> Array:
    def best(x: Array, count: int) -> Array:
        return np.argsort(-x, axis=1, kind="stable")[:, :count]

    total = np.logaddexp.reduce(logits, axis=1, keepdims=True)
    scores = _sigmoid(logits) if op.sigmoid else np.exp(logits - total)
    merits = (scores + bias).reshape(len(logits), op.groups, logits.shape[1] // op.groups)
    losers = best(np.sort(merits, axis=2)[..., -2:].sum(axis=2), op.groups)[:, op.top_groups :]
    np.put_along_axis(merits, losers[..., None], -np.inf, axis=1)
    chosen = best(merits.reshape(logits.shape), op.top)
    weights = np.take_along_axis(scores * scales, chosen, axis=1) * op.scale
    if op.normalize:
        weights /= np.take_along_axis(scores, chosen, axis=1).sum(axis=1, keepdims=True) + 1e-20
    return np.concatenate([chosen, weights], axis=1)


def attend(
    spec: LayerSpec,
    qkv: Array,
    stores: Sequence[Store],
    batch: FlatBatch,
    block_size: int,
    group: int = 0,
    sinks: Array | None = None,
    fine: tuple[int, Sequence[Store]] | None = None,
    centring: tuple[KeyStatistics | None, ops.Rope | None] = (None, None),
) -> Array:
    """`fine` is the group and the stores of any 8-bit copy."""
    q, k, v, *latent = split_heads(spec, qkv)
    parts = [
        (at, Centred(keys, *centring), values)
        for at, (keys, values) in filter(None, [(group, stores), fine])
    ]
    for at, keys, values in parts if k.size else ():
        slots = batch.blocks[:, at] * block_size + batch.positions % block_size
        keys.write(slots, batch.positions, k)
        values.write(slots, v)

    out = np.empty((len(q), spec.heads, spec.head_size), q.dtype)
    tables = np.split(batch.tables, batch.entries.cumsum()[:-1])
    for rows, table in zip(
        np.split(np.arange(len(q)), batch.lengths.cumsum()[:-1]), tables, strict=True
    ):
        positions = batch.positions[rows]
        window, pieces = spec.window or positions[-1] + 1, []
        for index, (at, keys, values) in enumerate(parts):
            age = positions[:, None] - (seen := np.arange(positions[-1] + 1))
            visible = ((age >= 0) | (not spec.causal)) & (abs(age) < window)
            visible &= is_fine(positions, seen) == index if fine else True
            seen = seen[visible.any(axis=0)]
            slots = table[seen // block_size, at] * block_size + seen % block_size
            pieces.append((keys.read(slots, seen), values.read(slots), visible[:, seen].T))
        k, v, visible = map(np.concatenate, zip(*pieces, strict=True))
        for head in range(spec.heads):
            shared = head * spec.kv_heads // spec.heads
            scores = q[rows, head] @ k[:, shared].T
            scores = (
                sum((each[rows, head] @ v[:, shared].T for each in latent), scores) * spec.scale
            )
            if spec.softcap:
                scores = spec.softcap * np.tanh(scores / spec.softcap)
            scores = np.where(visible.T, scores, -np.inf)
            sink = -np.inf if sinks is None else sinks[head]
            top = np.maximum(scores.max(axis=1, keepdims=True), sink)
            weights = np.exp(scores - top)
            total = weights.sum(axis=1, keepdims=True) + np.exp(sink - top)
            out[rows, head] = weights / total @ v[:, shared]
    return out.reshape(len(qkv), -1)
