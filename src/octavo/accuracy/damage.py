"""What a cache format does to one layer's attention, by the reference codecs."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from octavo.accuracy.watching import Heads
from octavo.backends.arrays import NUMPY_TYPES, split_heads
from octavo.backends.reference.cache import Centred, Store, is_fine
from octavo.spec.config import ModelConfig
from octavo.spec.formats import Encoding, LayerFormat
from octavo.spec.plan import Plan


class Damage(NamedTuple):
    """Each is a norm, as a share of the whole's."""

    error: float  # in attention's output
    clipped: float  # what is cut off the keys or the values, whichever lose more


class Attention:
    """A layer's for the last `count` tokens of a sequence, which are the ones that read far."""

    def __init__(self, config: ModelConfig, layer: int, heads: np.ndarray, count: int) -> None:
        self.finite = bool(np.isfinite(heads).all())
        self._layer, self._spec = layer, (spec := config.specs[layer])
        self._rope, self._positions = config.graph.key_rope(layer), np.arange(len(heads))
        q, k, v, *latent = split_heads(spec, heads)
        self._k, self._v, askers = k.copy(), v.copy(), self._positions[-count:]
        shape, scale = (len(askers), spec.kv_heads, spec.heads // spec.kv_heads, -1), spec.scale
        self._queries = [  # for the keys, and for a latent
            x[askers].reshape(shape).transpose(1, 2, 0, 3) * np.float32(scale) for x in (q, *latent)
        ]
        age = askers[:, None] - self._positions
        self._visible = (age >= 0) & (age < (spec.window or len(heads)))
        self._fine = is_fine(askers, self._positions)
        self._exact = self._attend(self._k, self._v, self._visible)

    def damage(self, plan: Plan) -> Damage:
        """That of the plan's format, scales and statistics. NaN unless the layer is `finite`."""
        format, scales = plan.kv_format.layers[self._layer], plan.scales(self._layer)
        parts = [(format, self._visible)]
        if fine := format.fine:
            parts = [(format, self._visible & ~self._fine), (fine, self._visible & self._fine)]
        read = (self._read(plan, *each) for each in parts)
        k, v, visible = map(np.concatenate, zip(*read, strict=True))
        error = _share(self._attend(k, v, visible.T) - self._exact, self._exact)
        return Damage(error, max(map(_clipped, (self._k, self._v), format, scales)))

    @np.errstate(all="ignore")
    def _read(self, plan: Plan, format: LayerFormat, visible: np.ndarray) -> list[np.ndarray]:
        """The keys and values that some query sees, as a cache gives them back, and who sees it."""
        at = self._positions[visible.any(axis=0)]
        slots, sides = np.arange(len(at)), format.sides(self._spec)
        stored, values = (
            Store(encoding, len(at), self._spec.kv_heads, size, static if encoding.static else None)
            for (encoding, size), static in zip(sides, plan.scales(self._layer), strict=True)
        )
        keys = Centred(stored, plan.statistics(self._layer), self._rope)
        keys.write(slots, at, self._k[at])
        values.write(slots, self._v[at])
        return [keys.read(slots, at), values.read(slots), visible[:, at].T]

    @np.errstate(all="ignore")
    def _attend(self, k: np.ndarray, v: np.ndarray, visible: np.ndarray) -> np.ndarray:
        pairs = zip(self._queries, (k, v), strict=False)
        scores = np.sum([q @ x.transpose(1, 2, 0)[:, None] for q, x in pairs], axis=0)
        if softcap := self._spec.softcap:
            scores = softcap * np.tanh(scores / softcap)
        scores += np.where(visible, 0, -np.inf).astype(np.float32)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return weights @ v.transpose(1, 0, 2)[:, None] / weights.sum(axis=-1, keepdims=True)


def attentions(config: ModelConfig, heads: Heads, count: int) -> dict[int, Attention]:
    return {layer: Attention(config, layer, each, count) for layer, each in heads.items()}


@np.errstate(all="ignore")
def _clipped(x: np.ndarray, encoding: Encoding, scales: tuple[float, ...]) -> float:
    if encoding.scaled:
        return 0.0
    static = np.array(scales if encoding.static else (1.0,))
    limit = float(ml_dtypes.finfo(NUMPY_TYPES[encoding]).max) * static[:, None]
    return _share(np.maximum(np.abs(x) - limit, 0), x)


@np.errstate(all="ignore")
def _share(part: np.ndarray, whole: np.ndarray) -> float:
    squares = [np.square(each, dtype=np.float64).sum() for each in (part, whole)]
    return float(np.sqrt(squares[0] / (squares[1] or 1)))
