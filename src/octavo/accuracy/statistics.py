"""Finds the centre and the balance of each layer's keys, from the heads of a short text."""

import numpy as np

from octavo.accuracy.watching import Heads
from octavo.backends.arrays import split_heads
from octavo.spec.config import ModelConfig
from octavo.spec.formats import CENTRED_TOKENS, KeyStatistics
from octavo.spec.layers import LayerSpec
from octavo.spec.ops import Rope

_LEAST_TOKENS = 8
_QUIET = 0.01  # of a usual channel's mean square: one that is quieter here may not be elsewhere
_MOST_BALANCE = 2.0**10


def key_statistics(config: ModelConfig, heads: Heads) -> dict[int, KeyStatistics]:
    """Tokens whose heads are not finite are left out, and so is a layer that has too few others."""
    found = {}
    for layer, spec in config.specs.items():
        # Attention rests on the first token, whose key is like no other.
        positions = 1 + np.flatnonzero(np.isfinite(heads[layer][1:]).all(axis=1))
        if len(positions) >= _LEAST_TOKENS and not spec.rope_size:
            rope = config.graph.key_rope(layer) or Rope(spec.head_size, ())
            found[layer] = _of_layer(spec, rope, positions, heads[layer][positions])
    return found


def _of_layer(
    spec: LayerSpec, rope: Rope, positions: np.ndarray, rows: np.ndarray
) -> KeyStatistics:
    """A pair of channels is a complex number here, which RoPE multiplies by e^(i angle)."""
    q, k, _ = split_heads(spec, rows)
    first, second = rope.pairs
    frequencies = np.array(rope.frequencies, np.float64)

    def rotation(at: np.ndarray) -> np.ndarray:
        return np.exp(1j * at[:, None, None] * frequencies)

    def pooled(squares: np.ndarray) -> np.ndarray:
        squares[:, first] = squares[:, second] = (squares[:, first] + squares[:, second]) / 2
        return squares

    k = k.astype(np.float64)
    unrotated = (k[..., first] + 1j * k[..., second]) * rotation(-positions)
    # A centre serves a group of positions, so a pair that goes round within them has none.
    centre = unrotated.mean(axis=0) * rotation(np.arange(CENTRED_TOKENS)).mean(axis=0)
    mean = k.mean(axis=0)
    mean[:, first], mean[:, second] = centre.real, centre.imag

    centred = k - mean
    rest = unrotated * rotation(positions % CENTRED_TOKENS) - centre
    centred[..., first], centred[..., second] = rest.real, rest.imag
    by_kv_head = q.reshape(len(q), spec.kv_heads, -1, spec.head_size)
    queries = np.square(by_kv_head, dtype=np.float64).mean(axis=(0, 2))
    balance = _balance(pooled(queries), pooled(np.square(centred).mean(axis=0)))
    return KeyStatistics(*(each.astype(np.float32).tobytes() for each in (mean, balance)))


@np.errstate(all="ignore")
def _balance(queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """From mean squares. Rounding spreads the error evenly over a rotated key, so a score's error
    is as the norm of query / balance times that of key * balance. This makes that least."""
    q, k = (each / np.median(each, axis=1, keepdims=True) for each in (queries, keys))
    # A channel that is small in one because it is large in the other is not quiet.
    q, k = np.maximum(q, _QUIET / np.maximum(k, 1)), np.maximum(k, _QUIET / np.maximum(q, 1))
    balance = np.sqrt(np.sqrt(q / k)).clip(1 / _MOST_BALANCE, _MOST_BALANCE)
    return np.where(np.isfinite(balance).all(axis=1, keepdims=True), balance, 1)
