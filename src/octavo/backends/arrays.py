"""NumPy's view of the encodings."""

import functools

import ml_dtypes
import numpy as np

from octavo.spec.formats import Encoding

NUMPY_TYPES: dict[Encoding, np.dtype] = {
    Encoding.FLOAT32: np.dtype(np.float32),
    Encoding.BFLOAT16: np.dtype(ml_dtypes.bfloat16),
    Encoding.FLOAT16: np.dtype(np.float16),
    Encoding.E4M3: np.dtype(ml_dtypes.float8_e4m3fn),
    Encoding.E4M3FNUZ: np.dtype(ml_dtypes.float8_e4m3fnuz),
    Encoding.E5M2: np.dtype(ml_dtypes.float8_e5m2),
    Encoding.SCALED_E4M3: np.dtype(ml_dtypes.float8_e4m3fn),
    Encoding.INT8: np.dtype(np.int8),
    Encoding.INT4: np.dtype(np.int8),
}


@functools.cache
def hadamard(size: int) -> np.ndarray:
    """Sylvester's matrix, scaled to be its own inverse. `size` is a power of two."""
    index = np.arange(size)
    return ((-1.0) ** np.bitwise_count(index[:, None] & index) / size**0.5).astype(np.float32)


def rotate(x: np.ndarray) -> np.ndarray:
    """Transforms the last axis, in blocks of the largest power of two that divides it."""
    block = x.shape[-1] & -x.shape[-1]
    return (x.reshape(-1, block) @ hadamard(block)).reshape(x.shape)
