"""NumPy's arrays, as messages carry them."""

from typing import Any

from octavo.distributed.messages import Array


def pack(values: Any) -> Array:
    return Array(values.shape, values.astype("<f4").tobytes())


def unpack(array: Array) -> Any:
    import numpy as np  # which counts its cores, so a rank must have taken its own

    return np.frombuffer(array.data, "<f4").reshape(array.shape).copy()
