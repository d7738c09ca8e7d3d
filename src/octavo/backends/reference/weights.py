"""The definition of the quantized weight formats."""

import numpy as np

from octavo.spec.weights import Quantized, WeightFormat


def dequantize(rows: Quantized, format: WeightFormat) -> np.ndarray:
    """The rows as a plain float32 matrix has them."""
    group_of = np.arange(rows.codes.shape[1]) // format.group
    values: np.ndarray = rows.codes.astype(np.float32)
    if rows.zeros is not None:
        values -= rows.zeros[:, group_of]
    values *= rows.scales.astype(np.float32)[:, group_of]
    if rows.factors is not None:
        values *= rows.factors
    return values if rows.order is None else values[:, np.argsort(rows.order)]
