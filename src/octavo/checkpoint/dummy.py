"""Small random weights that depend only on a value's place, not on how the rows are read."""

import zlib
from functools import partial

import ml_dtypes
import numpy as np

from octavo.backends.arrays import NUMPY_TYPES
from octavo.spec.formats import Encoding
from octavo.spec.weights import Part, Quantized, Role, Weight, WeightFormat

_PERIOD = 1_000_003  # a prime, so that rows do not repeat
_LARGEST = 0.03
_CODE_RANGES = {Encoding.INT4: 8, Encoding.INT8: 128, Encoding.E4M3: 448, Encoding.E2M1: 6}


class Dummy:
    def __init__(self) -> None:
        self._noises: dict[tuple[float, float, np.dtype], np.ndarray] = {}

    def plain(self, weight: Weight, part: Part, rows: np.ndarray) -> np.ndarray:
        if weight.columns is None:
            return np.full(len(rows), weight.role is Role.NORM, np.float32)
        dtype = np.dtype(ml_dtypes.bfloat16)
        return self._noise(weight.tensor(part), rows, weight.columns, -_LARGEST, _LARGEST, dtype)

    def quantized(
        self, weight: Weight, part: Part, format: WeightFormat, rows: np.ndarray
    ) -> Quantized:
        columns, top = weight.columns or 0, _CODE_RANGES[format.codes]
        noise, groups = partial(self._noise, weight.tensor(part), rows), format.groups(columns)
        factor = _LARGEST / top / 100 if format.row_factors else 1
        scale = _LARGEST / top / factor
        return Quantized(
            noise(columns, -top, top, NUMPY_TYPES[format.codes]),
            noise(groups, scale / 2, scale * 1.5, NUMPY_TYPES[format.scales]),
            noise(groups, -3, 3, np.dtype("i1")) if format.zero_points else None,
            self.order(weight, part) if format.reordered else None,
            np.full((len(rows), 1), factor, np.float32) if format.row_factors else None,
        )

    def order(self, weight: Weight, part: Part) -> np.ndarray:
        random = np.random.default_rng(zlib.crc32(weight.tensor(weight.parts[0]).encode()))
        return random.permutation(weight.columns or 0).astype(np.int32)

    def _noise(
        self, name: str, rows: np.ndarray, width: int, low: float, high: float, dtype: np.dtype
    ) -> np.ndarray:
        key = (low, high, dtype)
        if key not in self._noises:
            self._noises[key] = np.random.default_rng(0).uniform(low, high, _PERIOD).astype(dtype)
        if len(self._noises[key]) < _PERIOD + width:
            self._noises[key] = np.resize(self._noises[key][:_PERIOD], _PERIOD + width)
        windows = np.lib.stride_tricks.sliding_window_view(self._noises[key], width)
        return windows[(zlib.crc32(name.encode()) + rows.astype(np.int64) * width) % _PERIOD]
