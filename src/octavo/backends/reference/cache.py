"""The paged cache, and the definition of each format."""

import ml_dtypes
import numpy as np

from octavo.backends.arrays import NUMPY_TYPES
from octavo.spec.formats import Encoding


class Store:
    """The keys or the values of one layer, as [slot, head, channel]."""

    def __init__(self, encoding: Encoding, slots: int, heads: int, head_size: int) -> None:
        self.encoding = encoding
        self.codes = np.zeros((slots, heads, head_size), NUMPY_TYPES[encoding])
        self.scales = np.zeros((slots, heads, int(encoding.scaled)), np.float32)

    def write(self, slots: np.ndarray, x: np.ndarray) -> None:
        if self.encoding.scaled:
            scales = np.abs(x).max(axis=-1, keepdims=True) / np.float32(127)
            self.scales[slots] = scales
            self.codes[slots] = np.rint(x / np.where(scales > 0, scales, 1)).clip(-127, 127)
        else:
            limit = float(ml_dtypes.finfo(self.codes.dtype).max)
            self.codes[slots] = x.clip(-limit, limit).astype(self.codes.dtype)

    def read(self, slots: np.ndarray) -> np.ndarray:
        x: np.ndarray = self.codes[slots].astype(np.float32)
        return x * self.scales[slots] if self.encoding.scaled else x
