"""The paged cache, and the definition of each format."""

import copy
from dataclasses import replace

import ml_dtypes
import numpy as np

from octavo.backends.arrays import NUMPY_TYPES, rotate
from octavo.backends.reference.rope import rope
from octavo.spec.formats import (
    CENTRED_TOKENS,
    FIRST_TOKENS,
    GROUP,
    INT4_DIVISORS,
    LATEST_GROUP,
    LATEST_TOKENS,
    Encoding,
    KeyStatistics,
)
from octavo.spec.ops import Rope


class Store:
    """The keys or the values of one layer, as [slot, head, channel]."""

    def __init__(
        self,
        encoding: Encoding,
        slots: int,
        heads: int,
        head_size: int,
        static: tuple[float, ...] | None = None,
    ) -> None:
        self.encoding = encoding
        groups = encoding.groups(head_size)
        self.codes = np.zeros((slots, heads, head_size), NUMPY_TYPES[encoding])
        self.scales = np.zeros((slots, heads, groups), ml_dtypes.bfloat16)
        self._static = np.array(static or [1], np.float32)[:, None]
        self._group_of = np.minimum(np.arange(head_size) // GROUP, groups - 1)

    @property
    def bytes(self) -> int:
        """As the format packs them. Here a 4-bit code has a byte to itself."""
        slots, heads, size = self.codes.shape
        return slots * heads * self.encoding.vector_bytes(size)

    def part(self, slots: slice, static: tuple[float, ...]) -> "Store":
        """Another store on some of the same memory."""
        part = copy.copy(self)
        part.codes, part.scales = self.codes[slots], self.scales[slots]
        part._static = np.array(static, np.float32)[:, None]
        return part

    def write(self, slots: np.ndarray, x: np.ndarray) -> None:
        x = x / self._static
        x = rotate(x) if self.encoding.rotated else x
        if not self.encoding.scaled:
            self.codes[slots] = _saturate(x, self.codes.dtype)
            return
        for group in range(self.scales.shape[-1]):
            channels = np.flatnonzero(self._group_of == group)
            span = slice(channels[0], channels[-1] + 1)
            codes, scale = _QUANTIZERS[self.encoding](x[..., span])
            self.codes[slots, :, span], self.scales[slots, :, group] = codes, scale[..., 0]

    def read(self, slots: np.ndarray) -> np.ndarray:
        x: np.ndarray = self.codes[slots].astype(np.float32)
        if self.encoding.scaled:
            x = x * self.scales[slots].astype(np.float32)[..., self._group_of]
        return (rotate(x) if self.encoding.rotated else x) * self._static


class Centred:
    """A store of keys, which are centred and balanced on their way in."""

    def __init__(self, store: Store, statistics: KeyStatistics | None, rope: Rope | None) -> None:
        self._store, self._rope = store, rope and replace(rope, scale=1.0)
        shape = store.codes.shape[1:]
        self._mean, self._balance = np.zeros(shape, np.float32), np.ones(shape, np.float32)
        if statistics:
            self._mean, self._balance = (np.frombuffer(x, "f").reshape(shape) for x in statistics)

    def write(self, slots: np.ndarray, positions: np.ndarray, keys: np.ndarray) -> None:
        self._store.write(slots, (keys - self._centres(positions)) * self._balance)

    def read(self, slots: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return self._store.read(slots) / self._balance + self._centres(positions)

    def _centres(self, positions: np.ndarray) -> np.ndarray:
        means = np.broadcast_to(self._mean, (len(positions), *self._mean.shape))
        firsts = positions - positions % CENTRED_TOKENS
        return rope(self._rope, firsts, means) if self._rope else means


def is_fine(queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """For positions: whether each query reads each key, and its value, from the 8-bit copy."""
    latest = queries - queries % LATEST_GROUP + LATEST_GROUP - LATEST_TOKENS
    return (keys < FIRST_TOKENS) | (keys >= latest[:, None])


def _saturate(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    limit = float(ml_dtypes.finfo(dtype).max)
    return x.clip(-limit, limit).astype(dtype)


def _divide(x: np.ndarray, by: np.ndarray) -> np.ndarray:
    return np.nan_to_num(x / np.where(by != 0, by, 1))  # a scale of NaN carries a NaN on


def _by_largest(x: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    scale = (np.abs(x).max(axis=-1, keepdims=True) / np.float32(limit)).astype(ml_dtypes.bfloat16)
    return _divide(x, scale.astype(np.float32)), scale


def _int8(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    x, scale = _by_largest(x, 127)
    return np.rint(x).clip(-127, 127), scale


def _scaled_e4m3(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    x, scale = _by_largest(x, 448)
    return _saturate(x, NUMPY_TYPES[Encoding.E4M3]), scale


def _int4(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Codes run from -8 to 7, so the largest value is flipped to the negative side. Of a few ways
    to stretch the values, the first with the least squared error wins."""
    high, low = x.max(axis=-1, keepdims=True), x.min(axis=-1, keepdims=True)
    extreme = np.where(high >= -low, high, low)
    unit = _divide(x, extreme)
    codes = np.rint(np.multiply.outer(-np.array(INT4_DIVISORS, np.float32), unit)).clip(-8, 7)
    along = (codes * unit).sum(axis=-1, keepdims=True)
    fit = along / np.maximum((codes * codes).sum(axis=-1, keepdims=True), 1)
    best = (fit * along).argmax(axis=0)[None]
    return np.take_along_axis(codes, best, 0)[0], np.take_along_axis(fit, best, 0)[0] * extreme


_QUANTIZERS = {Encoding.INT8: _int8, Encoding.SCALED_E4M3: _scaled_e4m3, Encoding.INT4: _int4}
