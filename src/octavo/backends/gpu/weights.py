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
from octavo.backends.sizes import round_up
from octavo.spec.formats import Encoding
from octavo.spec.plan import Plan
from octavo.spec.weights import Quantized, ReadWeight, Tensor, Weight

_READ_AT_ONCE = 2**24  # values
_MOST_PARTS = 8


class Matrix:
    def __init__(self, runtime: Runtime, plan: Plan, weight: Weight, columns: int) -> None:
        self._runtime, self._plan, self._format = runtime, plan, weight.format
        rows, format, device = weight.rows, weight.format, plan.device
        padded = round_up(columns, layout.MATMUL_DEPTH)
        self.scales = self.zeros = self.order = None
        if format is None:
            self.codes = runtime.empty(rows, columns, dtype=TORCH_TYPES[plan.dtype])
        else:
            chunks = padded * format.codes.bits // (16 * layout.CHUNK_WORDS)
            self.codes = runtime.empty(chunks, rows, 2 * layout.CHUNK_WORDS, dtype=torch.uint8)
            groups = format.groups(columns)
            self.scales = runtime.empty(groups, rows, dtype=TORCH_TYPES[format.scales])
            if format.zero_points:
                self.zeros = runtime.empty(groups, rows, dtype=torch.int8)
            if format.reordered:
                self.order = runtime.empty(columns, dtype=torch.int32)
        group = format.group if format and format.group < columns else layout.power_of_two(padded)
        code = Code.of(format.codes if format else plan.dtype, device, runtime.takes_ptx)
        scaling = TYPES[layout.scaling_type(format.scales if format else plan.dtype, device)]
        self.shape = matrices.Shape(code, rows, columns, padded, group, group & -group, scaling)
        self._rounds = layout.rounds_activations(weight, plan.dtype, device)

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
        bits, codes = self.shape.code.bits, found.codes
        codes = (codes + 8 if bits == 4 else codes).view(np.uint8)
        codes = np.pad(codes, [(0, 0), (0, self.shape.padded - self.shape.inputs)])
        planes = codes.reshape(len(codes), len(self.codes), 16 // bits, layout.CHUNK_WORDS)
        if bits == 4:
            planes = planes[:, :, ::2] | planes[:, :, 1::2] << 4
        words = planes[:, :, 0] | planes[:, :, 1].astype(np.uint16) << 8
        _copy(words.swapaxes(0, 1), self.codes[:, span])
        for array, there in ((found.scales, self.scales), (found.zeros, self.zeros)):
            if there is not None:
                _copy(array.T, there[:, span])
        if self.order is not None:
            _copy(found.order, self.order)

    def times(self, x: Tensor, dtype: Any = torch.float32) -> Tensor:
        """`x` times the transposed matrix, in `dtype` or in float32."""
        runtime, shape, tokens = self._runtime, self.shape, len(x)
        if self._format is None:
            return runtime.multiply(x, self.codes, dtype)
        if self.order is not None:
            x = x.index_select(1, self.order)
        tile = self.tile(tokens)
        if tile is None:
            return runtime.multiply(x, self._dequantized(), dtype)
        grid = cdiv(tokens, tile.rows), cdiv(shape.outputs, tile.outputs)
        # Few tokens make too few tiles to keep the memory busy, so the inputs are split as well.
        parts = tile.programs * runtime.processors // (grid[0] * grid[1])
        parts = max(min(parts, shape.inputs // 256, _MOST_PARTS), 1)
        # Were the type to depend on the parts, each tile would need two kernels.
        out = runtime.empty(
            parts, tokens, shape.outputs, dtype=torch.float32 if tile.programs else dtype
        )
        runtime.launch(
            matrices.matmul,
            (*grid, parts),
            *(self._rounded(x) if self._rounds else (x, None)),
            *(self.codes, self.scales, self.zeros, out, tokens),
            shape=shape,
            rows=tile.rows,
            outputs=tile.outputs,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return out.sum(0) if parts > 1 else out[0]

    def tile(self, tokens: int) -> layout.MatmulTile | None:
        return layout.matmul_tile(tokens, self._rounds, self._plan.dtype, self._plan.device)

    def _rounded(self, x: Tensor) -> tuple[Tensor, Tensor]:
        runtime, width = self._runtime, layout.power_of_two(self.shape.padded)
        codes = runtime.empty(len(x), self.shape.padded, dtype=torch.uint8)
        scales = runtime.empty(len(x))
        runtime.launch(
            matrices.round_rows,
            (len(x),),
            *(x, codes, scales),
            shape=self.shape,
            width=width,
            num_warps=min(max(width // 1024, 1), 16),
        )
        return codes, scales

    def _dequantized(self) -> Tensor:
        shape = self.shape
        out = self._runtime.empty(shape.outputs, shape.inputs, dtype=TORCH_TYPES[self._plan.dtype])
        self._runtime.launch(
            matrices.dequantize,
            (len(self.codes) * cdiv(shape.outputs, 32),),
            *(self.codes, self.scales, self.zeros, out),
            shape=shape,
            outputs=32,
        )
        return out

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
