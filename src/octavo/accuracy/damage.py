"""What a cache format does to one layer's attention, by the reference codecs."""

from collections.abc import Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np

from octavo.backends.arrays import NUMPY_TYPES, split_heads
from octavo.backends.reference.cache import Store
from octavo.spec.batch import INSPECTED_TOKENS, Backend, Batch, LogitsRequest, Segment
from octavo.spec.formats import Encoding
from octavo.spec.layers import LayerSpec
from octavo.spec.plan import Plan


class Damage(NamedTuple):
    """Each is a norm, as a share of the whole's."""

    error: float  # in attention's output
    clipped: float  # what is cut off the keys or the values, whichever lose more


class Attention:
    """A layer at the start of a sequence. `heads` is its item of an `Inspection`."""

    def __init__(self, spec: LayerSpec, layer: int, heads: np.ndarray) -> None:
        self.finite = bool(np.isfinite(heads).all())
        self._layer, self._softcap = layer, spec.softcap
        tokens, scale = len(heads), np.float32(spec.scale)
        q, self._k, self._v, *latent = split_heads(spec, heads.reshape(tokens, -1))
        self._queries = [  # for the keys, and for a latent
            x.reshape(tokens, spec.kv_heads, -1, x.shape[2]).transpose(1, 2, 0, 3) * scale
            for x in (q, *latent)
        ]
        age = np.arange(tokens)[:, None] - np.arange(tokens)
        visible = (age >= 0) & (age < (spec.window or tokens))
        self._mask = np.where(visible, 0, -np.inf).astype(np.float32)
        self._exact = self._attend(self._k, self._v)

    def damage(self, plan: Plan) -> Damage:
        """That of the plan's format and scales. NaN unless the layer is `finite`."""
        format = plan.kv_format.layers[self._layer]
        static = plan.scales(self._layer)
        k, k_clipped = _stored(self._k, format.k, static.k)
        v, v_clipped = _stored(self._v, format.v, static.v)
        error = _share(self._attend(k, v) - self._exact, self._exact)
        return Damage(error, max(k_clipped, v_clipped))

    @np.errstate(all="ignore")
    def _attend(self, k: np.ndarray, v: np.ndarray) -> np.ndarray:
        pairs = zip(self._queries, (k, v), strict=False)
        scores = np.sum([q @ x.transpose(1, 2, 0)[:, None] for q, x in pairs], axis=0)
        if self._softcap:
            scores = self._softcap * np.tanh(scores / self._softcap)
        scores += self._mask
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return weights @ v.transpose(1, 0, 2)[:, None] / weights.sum(axis=-1, keepdims=True)


def batches(plan: Plan, tokens: list[int], scored: bool) -> Iterator[Batch]:
    """A sequence in steps that can be inspected. Each scores its last row, or all."""
    step = min(INSPECTED_TOKENS, plan.max_num_batched_tokens)
    tables = plan.lone_tables(len(tokens))
    for start in range(0, len(tokens), step):
        rows = tokens[start : start + step]
        logits_requests = [
            LogitsRequest(row, 0) for row in range(0 if scored else len(rows) - 1, len(rows))
        ]
        yield Batch(rows, [Segment(start, len(rows), tables)], logits_requests)


def watch(plan: Plan, backend: Backend, tokens: list[int]) -> dict[int, Attention]:
    """Runs a sequence through the first blocks of the cache, and keeps each layer's attention."""
    steps = [backend.inspect(each, heads=True).heads for each in batches(plan, tokens, False)]
    layers = zip(plan.config.specs.items(), zip(*steps, strict=True), strict=True)
    return {layer: Attention(spec, layer, np.concatenate(heads)) for (layer, spec), heads in layers}


@np.errstate(all="ignore")
def _stored(
    x: np.ndarray, encoding: Encoding, scales: tuple[float, ...]
) -> tuple[np.ndarray, float]:
    """The values as a cache gives them back, and the share that it clipped."""
    static = scales if encoding.static else (1.0,)
    tokens, heads, size = x.shape
    store, slots = Store(encoding, tokens, heads, size, static), np.arange(tokens)
    store.write(slots, x)
    if encoding.scaled:
        return store.read(slots), 0.0
    limit = float(ml_dtypes.finfo(NUMPY_TYPES[encoding]).max) * np.array(static)[:, None]
    return store.read(slots), _share(np.maximum(np.abs(x) - limit, 0), x)


@np.errstate(all="ignore")
def _share(part: np.ndarray, whole: np.ndarray) -> float:
    squares = [np.square(each, dtype=np.float64).sum() for each in (part, whole)]
    return float(np.sqrt(squares[0] / (squares[1] or 1)))
