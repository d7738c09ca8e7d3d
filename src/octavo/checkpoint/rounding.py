"""Quantizes rows of a matrix as they are loaded, with no calibration."""

import numpy as np

from octavo.backends.arrays import NUMPY_TYPES
from octavo.spec.formats import Encoding
from octavo.spec.model import Quantized, WeightFormat

_VALUES_AT_A_TIME = 2**16  # so that the many passes stay in a core's cache
_INT4_PEAKS = (7.4, 8.1, 8.8)  # the codes that the search tries for a group's largest value
_E4M3_MAX = 448


def quantize(values: np.ndarray, format: WeightFormat) -> Quantized:
    """Symmetric. A group that holds NaN or infinity gets such a scale."""
    rows, columns = values.shape
    if padding := -columns % format.group:
        values = np.pad(values, ((0, 0), (0, padding)))
    groups = values.reshape(-1, format.group)
    codes = np.empty(groups.shape, NUMPY_TYPES[format.codes])
    scales = np.empty(len(groups), NUMPY_TYPES[format.scales])
    step = max(_VALUES_AT_A_TIME // format.group, 1)
    with np.errstate(all="ignore"):
        for start in range(0, len(groups), step):
            span = slice(start, start + step)
            _ROUNDERS[format.codes](groups[span].astype(np.float32), codes[span], scales[span])
    return Quantized(codes.reshape(rows, -1)[:, :columns], scales.reshape(rows, -1))


def _int8(groups: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> None:
    x = np.ascontiguousarray(groups.T)  # NumPy is slow along a short last axis
    scales[:] = np.abs(x).max(axis=0) / 127
    codes[:] = _rounded(x, scales.astype(np.float32), -127, 127).astype(np.int8).T


def _int4(groups: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> None:
    """The largest value goes to the longer, negative side. Least squares then fit the scale."""
    x = np.ascontiguousarray(groups.T)
    high, low = x.max(axis=0), x.min(axis=0)
    peak = np.where(high > -low, high, low)
    best, best_gain = -peak / 8, np.zeros_like(peak)
    for code in _INT4_PEAKS:
        tried = _rounded(x, -peak / code, -8, 7)
        overlap = np.einsum("ij,ij->j", tried, x)
        scale = overlap / np.einsum("ij,ij->j", tried, tried)
        gain = scale * overlap  # by how much the squared error is below that of all zeros
        best, best_gain = np.where(gain > best_gain, scale, best), np.fmax(gain, best_gain)
    scales[:] = best
    codes[:] = _rounded(x, scales.astype(np.float32), -8, 7).astype(np.int8).T


def _e4m3(groups: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> None:
    scales[:] = np.abs(groups).max(axis=1) / _E4M3_MAX
    codes[:] = np.clip(groups * _inverse(scales)[:, None], -_E4M3_MAX, _E4M3_MAX)


def _rounded(x: np.ndarray, scales: np.ndarray, low: int, high: int) -> np.ndarray:
    codes: np.ndarray = x * _inverse(scales)
    return np.clip(np.rint(codes, out=codes), low, high, out=codes)


def _inverse(scales: np.ndarray) -> np.ndarray:
    inverse = 1 / scales
    return np.where(np.isfinite(inverse), inverse, 0)


_ROUNDERS = {Encoding.INT8: _int8, Encoding.INT4: _int4, Encoding.E4M3: _e4m3}
