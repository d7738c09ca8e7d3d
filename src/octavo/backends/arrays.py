"""NumPy's view of the encodings."""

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
    Encoding.INT8: np.dtype(np.int8),
}
