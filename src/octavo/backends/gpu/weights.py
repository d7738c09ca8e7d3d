"""Weights on the device, dense or packed, and the launches that read them."""

from typing import Any

import numpy as np
import torch
from triton import cdiv

from octavo.backends.arrays import NUMPY_TYPES
from octavo.backends.gpu import layout
from octavo.backends.gpu.kernels import matrices
from octavo.backends.gpu.kernels.numbers import TYPES, Code
from octavo.backends.gpu.runtime import TORCH_TYPES, Runtime
from octavo.spec.devices import KIB
from octavo.spec.formats import Encoding
from octavo.spec.plan import Plan
from octavo.spec.weights import Quantized, ReadWeight, Tensor, Weight

MATMUL_ROWS = (16, 64, 128)  # the tokens in a quantized matmul's tiles
_READ_AT_ONCE = 2**24  # values
_MOST_PARTS = 8


class Matrix:
    def __init__(self, runtime: Runtime, plan: Plan, weight: Weight, columns: int) -> None:
        self._runtime, self._plan, self._format = runtime, plan, weight.format
        rows, format = weight.rows, weight.format
        self.scales = self.zeros = self.order = None
        if format is None:
            self.codes = runtime.empty(rows, columns, dtype=TORCH_TYPES[plan.dtype])
        else:
            self.codes = runtime.empty(
                rows, cdiv(columns * format.codes.bits, 8), dtype=torch.uint8
            )
            groups = format.groups(columns)
            self.scales = runtime.empty(groups, rows, dtype=TORCH_TYPES[format.scales])
            if format.zero_points:
                self.zeros = runtime.empty(groups, rows, dtype=torch.int8)
            if format.reordered:
                self.order = runtime.empty(columns, dtype=torch.int32)
        group = format.group if format and format.group < columns else layout.power_of_two(columns)
        code = Code.of(format.codes if format else plan.dtype, plan.device)
        scaling = TYPES[layout.scaling_type(format.scales if format else plan.dtype, plan.device)]
        row = self.codes.shape[1]
        self.shape = matrices.Shape(code, rows, columns, row, group, group & -group, scaling)

    @property
    def nbytes(self) -> int:
        arrays = self.codes, self.scales, self.zeros, self.order
        return sum(each.nbytes for each in arrays if each is not None)

    def fill(self, weight: Weight, read: ReadWeight) -> None:
        step = max(_READ_AT_ONCE // self.shape.inputs, 1)
        for start in range(0, weight.rows, step):
            span = slice(start, min(start + step, weight.rows))
            found = read(weight, span.start, span.stop)
            if self._format is None:
                _copy(found.astype(NUMPY_TYPES[self._plan.dtype], copy=False), self.codes[span])
            else:
                self._fill_packed(found, span)

    def _fill_packed(self, found: Quantized, span: slice) -> None:
        codes = found.codes
        if self.shape.code.bits == 4:
            codes = np.pad(codes + 8, [(0, 0), (0, codes.shape[1] % 2)]).view(np.uint8)
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        _copy(codes, self.codes[span])
        for array, there in ((found.scales, self.scales), (found.zeros, self.zeros)):
            if there is not None:
                _copy(array.T, there[:, span])
        if self.order is not None:
            _copy(found.order, self.order)

    def times(self, x: Tensor, dtype: Any = torch.float32) -> Tensor:
        """`x` times the transposed matrix. A packed one always gives float32."""
        runtime, shape, tokens = self._runtime, self.shape, len(x)
        if self._format is None:
            return runtime.multiply(x, self.codes, dtype)
        if self.order is not None:
            x = x.index_select(1, self.order)
        tile = self._tile(tokens)
        grid = cdiv(tokens, tile["rows"]), cdiv(shape.outputs, tile["outputs"])
        # Few tokens make too few tiles to keep the memory busy, so the inputs are split as well.
        parts = min(4 * runtime.processors // (grid[0] * grid[1]), shape.inputs // 256, _MOST_PARTS)
        out = runtime.empty(max(parts, 1), tokens, shape.outputs)
        arrays = x, self.codes, self.scales, self.zeros, out
        runtime.launch(matrices.matmul, (*grid, len(out)), *arrays, tokens, shape=shape, **tile)
        return out.sum(0) if parts > 1 else out[0]

    def _tile(self, tokens: int) -> dict[str, int]:
        device = self._plan.device
        if not layout.has_matrix_units(device, self._plan.dtype):
            return {"rows": 16, "outputs": 64, "depth": 32, "num_warps": 4, "num_stages": 1}
        rows = next((each for each in MATMUL_ROWS if each >= tokens), MATMUL_ROWS[-1])
        large = rows == MATMUL_ROWS[-1]
        return {
            "rows": rows,
            "outputs": 128 if large else 64,
            "depth": 128 if rows == MATMUL_ROWS[0] and self.shape.run >= 16 else 64,
            "num_warps": 8 if large else 4,
            "num_stages": 3 if device.on_chip_bytes > 96 * KIB else 1,
        }

    def look_up(self, ids: Tensor, drawn: Tensor, first: int = 0) -> Tensor:
        shape, count = self.shape, len(ids)
        out = self._runtime.empty(count, shape.inputs)
        columns = min(layout.padded(shape.inputs), 512)
        rows = 2048 // columns
        self._runtime.launch(
            matrices.lookup,
            (cdiv(count, rows), cdiv(shape.inputs, columns)),
            *(ids, drawn, self.codes, self.scales, self.zeros, out, count, first),
            shape=shape,
            rows=rows,
            columns=columns,
        )
        if self.order is None:
            return out
        return torch.empty_like(out).index_copy_(1, self.order.long(), out)


def load(runtime: Runtime, plan: Plan, weight: Weight, read: ReadWeight | None) -> Tensor:
    """A `Matrix` or a vector. With no reader, it has a shape and no values."""
    if weight.columns is not None:
        matrix = Matrix(runtime, plan, weight, weight.columns)
        if read:
            matrix.fill(weight, read)
        return matrix
    vector = runtime.empty(weight.rows)
    if read:
        _copy(read(weight, 0, weight.rows).astype(NUMPY_TYPES[Encoding.FLOAT32]), vector)
    return vector


def _copy(array: np.ndarray, there: Tensor) -> None:
    """By way of bytes, since torch does not know ml_dtypes' types."""
    plain = np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8)
    there.copy_(torch.from_numpy(plain).view(there.dtype).view(there.shape))
