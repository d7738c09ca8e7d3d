"""A pooler's head and activation, on the host. A result depends on its own rows alone."""

from typing import Any

import numpy as np

from octavo.backends.reference.ops import activate
from octavo.checkpoint.source import Source
from octavo.checkpoint.tensors import open_head
from octavo.graph.liveness import run
from octavo.spec import ops
from octavo.spec.config import ModelConfig
from octavo.spec.graph import Node
from octavo.spec.pooling import EMBED, TOKEN_EMBED, Pooler, Pooling
from octavo.spec.weights import ReadWeight, Weight

_SHORTEST = 1e-12  # length that an embedding is divided by


class Head:
    def __init__(self, source: Source, config: ModelConfig, pooler: Pooler, dummy: bool) -> None:
        self.pooler = pooler
        self._weights: dict[Any, np.ndarray] = {}
        if pooler.head:
            read = open_head(source, config, pooler.head, dummy)
            self._weights = {each.key: self._load(read, each) for each in pooler.head.weights}

    def __call__(self, rows: np.ndarray, pooling: Pooling) -> np.ndarray | None:
        """A result for each row, or None if any value is not finite."""
        pooler, x = self.pooler, rows
        if pooler.head and np.isfinite(x).all():
            x = run(pooler.head, lambda node, *inputs: self._apply(node, *inputs or [rows]))
        if pooler.verdict and pooler.verdict.contrast:
            x = x[:, 1:2] - x[:, :1]
        if not np.isfinite(x).all():
            return None
        x = x[:, : pooling.dimensions]
        if not pooling.use_activation:
            return x.astype(np.float32)  # a copy, which keeps no step's rows alive
        x = x.astype(np.float64)
        if pooling.task in (EMBED, TOKEN_EMBED):
            x /= np.maximum(np.sqrt((x * x).sum(axis=1, keepdims=True)), _SHORTEST)
        elif pooler.sigmoid:
            x = np.exp(-np.logaddexp(0, -x))
        else:
            x = np.exp(x - np.logaddexp.reduce(x, axis=1, keepdims=True))
        return x.astype(np.float32)

    def _load(self, read: ReadWeight, weight: Weight) -> np.ndarray:
        verdict = self.pooler.verdict
        spans = [(each, each + 1) for each in verdict.tokens] if verdict else [(0, weight.rows)]
        return np.concatenate([read(weight, *span).astype(np.float32) for span in spans])

    def _apply(self, node: Node, x: Any, other: Any = None) -> Any:
        w = self._weights
        match op := node.op:
            case ops.Input():
                return x
            case ops.Matmul(weight, bias):
                # Not `@`: BLAS would wake threads of its own, on the cores of the model's.
                return np.einsum("ij,kj->ik", x, w[weight.key]) + (w[bias.key] if bias else 0)
            case ops.Norm(weight, bias, epsilon):
                x = x - x.mean(axis=1, keepdims=True) if bias else x
                x = x * ((x * x).mean(axis=1, keepdims=True) + epsilon) ** -0.5 * w[weight.key]
                return x + w[bias.key] if bias else x
            case ops.Activate():
                return activate(op, x)
            case ops.Softcap(cap):
                return np.tanh(x / cap) * cap
            case ops.Scale(factor):
                return x * factor
            case ops.Slice():
                return x[:, op.columns]
            case ops.Add():
                return x + other
        raise TypeError(f"no head has {op}")
