"""Quantizes rows of a matrix as they are loaded, with no calibration."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from octavo.backends.arrays import NUMPY_TYPES
from octavo.spec.formats import Encoding
from octavo.spec.weights import Quantized, WeightFormat

_VALUES_AT_A_TIME = 60_000  # to stay in a core's cache; a power of two would transpose slowly
_MOST_THREADS = 4  # more would wait for the GIL
_INT4_PEAKS = (7.4, 8.1, 8.8)  # the codes that the search tries for a group's largest value
_E4M3_MAX = 448


def quantize(
    values: np.ndarray, format: WeightFormat, importance: np.ndarray | None = None
) -> Quantized:
    """Symmetric. A group that holds NaN or infinity gets such a scale.

    The search of int4 weighs each column's squared error by its `importance`.
    """
    rows, columns = values.shape
    if padding := -columns % format.group:
        values = np.pad(values, ((0, 0), (0, padding)))
    groups = values.reshape(-1, format.group)
    codes = np.empty(groups.shape, NUMPY_TYPES[format.codes])
    scales = np.empty(len(groups), NUMPY_TYPES[format.scales])
    rows_at_a_time = max(_VALUES_AT_A_TIME // values.shape[1], 1)
    step = rows_at_a_time * format.groups(columns)
    rounder = _int8 if format.codes is Encoding.INT8 else _e4m3
    if format.codes is Encoding.INT4:
        row = np.ones(columns, np.float32) if importance is None else importance
        weights = np.tile(np.pad(row, (0, padding)).reshape(-1, format.group).T, rows_at_a_time)
        rounder = functools.partial(_int4, weights=weights)

    def round_span(start: int) -> None:
        span = slice(start, start + step)
        with np.errstate(all="ignore"):
            rounder(groups[span].astype(np.float32, copy=False), codes[span], scales[span])

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with ThreadPoolExecutor(min(cores or 1, _MOST_THREADS)) as pool:
        list(pool.map(round_span, range(0, len(groups), step)))
    return Quantized(codes.reshape(rows, -1)[:, :columns], scales.reshape(rows, -1))


def _int8(groups: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> None:
    # Magnitudes sort as their bits do, and this is NumPy's quickest way along a short axis.
    bits = np.abs(groups).view(np.int32).ravel()
    peaks = np.maximum.reduceat(bits, np.arange(0, bits.size, groups.shape[1])).view(np.float32)
    scales[:] = peaks / 127
    codes[:] = _rounded(groups, scales.astype(np.float32)[:, None], -127, 127)


def _int4(groups: np.ndarray, codes: np.ndarray, scales: np.ndarray, weights: np.ndarray) -> None:
    """The largest value goes to the longer, negative side. Least squares then fit the scale."""
    x = groups.T.copy()  # so that the many passes run along a long axis
    high, low = x.max(axis=0), x.min(axis=0)
    peak = np.where(high > -low, high, low)
    best, best_gain = -peak / 8, np.zeros_like(peak)
    weights = weights[:, : len(groups)]
    weighted, tried = x * weights, np.empty_like(x)
    x *= _inverse(-peak)
    for code in _INT4_PEAKS:
        np.rint(np.multiply(x, code, out=tried), out=tried).clip(-8, 7, out=tried)
        overlap = np.einsum("ij,ij->j", tried, weighted)
        scale = overlap / np.einsum("ij,ij->j", np.square(tried, out=tried), weights)
        gain = scale * overlap  # by how much the squared error is below that of all zeros
        best, best_gain = np.where(gain > best_gain, scale, best), np.fmax(gain, best_gain)
    scales[:] = best
    codes[:] = _rounded(groups, scales.astype(np.float32)[:, None], -8, 7)


def _e4m3(groups: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> None:
    scales[:] = np.abs(groups).max(axis=1) / _E4M3_MAX
    bits = (groups * _inverse(scales)[:, None]).view(np.uint32)
    # Of the lower half, rounding needs to know only whether any bit is set.
    codes[:] = _e4m3_table().take((bits | (bits & 0xFFFF) + 0xFFFF) >> 16).view(codes.dtype)


@functools.cache
def _e4m3_table() -> np.ndarray:
    """The code for each upper half of a float32. Looking up is quicker than converting."""
    values = (np.arange(2**16, dtype=np.uint32) << 16).view(np.float32)
    return np.clip(values, -_E4M3_MAX, _E4M3_MAX).astype(NUMPY_TYPES[Encoding.E4M3]).view(np.uint8)


def _rounded(x: np.ndarray, scales: np.ndarray, low: int, high: int) -> np.ndarray:
    codes: np.ndarray = x * _inverse(scales)
    return np.clip(np.rint(codes, out=codes), low, high, out=codes)


def _inverse(scales: np.ndarray) -> np.ndarray:
    inverse = 1 / scales
    return np.where(np.isfinite(inverse), inverse, 0)
