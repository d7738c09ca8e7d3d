"""Weights on the device, dense or packed, and the launches that read them."""

from functools import partial
from typing import Any

import numpy as np
import torch
from triton import cdiv

from octavo.backends.arrays import NUMPY_TYPES
from octavo.backends.gpu import layout
from octavo.backends.gpu.kernels import matrices
from octavo.backends.gpu.kernels.numbers import TYPES, Code
from octavo.backends.gpu.runtime import TORCH_TYPES, Runtime
from octavo.backends.sizes import power_of_two
from octavo.spec.plan import Plan
from octavo.spec.weights import Quantized, ReadWeight, Tensor, Weight

_READ_AT_ONCE = 2**24  # values
_MOST_PARTS = 8


class Matrix:
    """Or a stack of them. Each array has a first axis for the experts."""

    def __init__(self, runtime: Runtime, plan: Plan, weight: Weight, columns: int) -> None:
        self._runtime, self._plan, self._format = runtime, plan, weight.format
        rows, format, device = weight.rows, weight.format, plan.device
        padded, depth, words = layout.chunks(columns, format)
        self.scales = self.zeros = self.factors = self.order = None
        empty, scales, scale_code = partial(runtime.empty, weight.depth), plan.dtype, None
        if format is None:
            self.codes = empty(rows, columns, dtype=TORCH_TYPES[plan.dtype])
        else:
            chunks = padded * format.codes.bits // (16 * words)
            self.codes = empty(chunks, rows, 2 * words, dtype=torch.uint8)
            groups = format.groups(columns)
            self.scales = empty(groups, rows, dtype=TORCH_TYPES.get(format.scales, torch.uint8))
            if format.zero_points:
                self.zeros = empty(groups, rows, dtype=torch.int8)
            if format.reordered:
                self.order = empty(columns, dtype=torch.int32)
            if format.row_factors:
                self.factors, scale_code = empty(rows), Code.of(format.scales, device)
            else:
                scales = format.scales
        group = format.group if format and format.group < columns else power_of_two(padded)
        code = Code.of(format.codes if format else plan.dtype, device, runtime.takes_ptx)
        scaling = TYPES[layout.scaling_type(scales, device)]
        self.shape = matrices.Shape(
            code, rows, columns, padded, depth, words, group, group & -group, scaling, scale_code
        )
        self._in_layer = weight.layer is not None  # and so in every step
        self._arrays = self.codes, self.scales, self.zeros, self.factors
        self._rounds = layout.rounds_activations(weight, plan.dtype, device)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (*self._arrays, self.order) if each is not None)

    def fill(self, member: Weight, read: ReadWeight) -> None:
        step = max(_READ_AT_ONCE // self.shape.inputs, 1)
        for start in range(0, member.rows, step):
            span = slice(start, min(start + step, member.rows))
            found = read(member, span.start, span.stop)
            if self._format is None:
                plain = found.astype(NUMPY_TYPES[self._plan.dtype], copy=False)
                _copy(plain, self.codes[member.expert, span])
            else:
                self._fill_packed(found, member.expert, span)

    def _fill_packed(self, found: Quantized, expert: int, span: slice) -> None:
        bits, codes = self.shape.code.bits, found.codes
        codes = (codes + 8 if bits == 4 and not self.shape.code.mantissa else codes).view(np.uint8)
        codes = np.pad(codes, [(0, 0), (0, self.shape.padded - self.shape.inputs)])
        planes = codes.reshape(len(codes), -1, 16 // bits, self.shape.words)
        if bits == 4:
            planes = planes[:, :, ::2] | planes[:, :, 1::2] << 4
        words = planes[:, :, 0] | planes[:, :, 1].astype(np.uint16) << 8
        _copy(words.swapaxes(0, 1), self.codes[expert, :, span])
        for array, there in ((found.scales, self.scales), (found.zeros, self.zeros)):
            if there is not None:
                _copy(array.T, there[expert, :, span])
        if self.order is not None:
            _copy(found.order, self.order[expert])
        if self.factors is not None:
            _copy(found.factors, self.factors[expert, span])

    def times(self, x: Tensor, dtype: Any = torch.float32) -> Tensor:
        """`x` times the transposed matrix, in `dtype` or in float32."""
        runtime, shape, tokens = self._runtime, self.shape, len(x)
        if self._format is None:
            return runtime.multiply(x, self.codes[0], dtype)
        if self.order is not None:
            x = x.index_select(1, self.order[0])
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
            *(*self.operands(x), out, tokens),
            shape=shape,
            rows=tile.rows,
            outputs=tile.outputs,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return out.sum(0) if parts > 1 else out[0]

    def tile(self, tokens: int) -> layout.MatmulTile | None:
        return layout.matmul_tile(tokens, self._rounds, self._plan.dtype, self._plan.device)

    def expert_tile(self, rows: float) -> layout.MatmulTile:
        return layout.expert_tile(rows, self._format, self._plan.dtype, self._plan.device)

    def operands(self, x: Tensor) -> tuple[Tensor, ...]:
        """The first arguments of a matmul's kernel."""
        return *(self._rounded(x) if self._rounds else (x, None)), *self._arrays

    def _rounded(self, x: Tensor) -> tuple[Tensor, Tensor]:
        runtime, width = self._runtime, power_of_two(self.shape.padded)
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
        shape, dtype = self.shape, TORCH_TYPES[self._plan.dtype]
        make = self._runtime.scratch if self._in_layer else self._runtime.empty
        out = make(shape.outputs * shape.inputs, dtype=dtype).view(shape.outputs, -1)
        self._runtime.launch(
            matrices.dequantize,
            (self.codes.shape[1] * cdiv(shape.outputs, 32),),
            *(*self._arrays, out),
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
            *(ids, drawn, *self._arrays, out, count, first),
            shape=shape,
            rows=rows,
            columns=columns,
        )
        if self.order is None:
            return out
        return torch.empty_like(out).index_copy_(1, self.order[0].long(), out)


def load(runtime: Runtime, plan: Plan, weight: Weight, read: ReadWeight | None) -> Tensor:
    """A `Matrix` or a vector. With no reader, it has a shape and no values."""
    if weight.columns is not None:
        matrix = Matrix(runtime, plan, weight, weight.columns)
        for member in weight.members:
            if read:
                matrix.fill(member, read)
        return matrix
    vectors = runtime.empty(weight.depth, weight.rows)
    for member in weight.members:
        if read:
            _copy(read(member, 0, weight.rows).astype(np.float32), vectors[member.expert])
    return vectors.view(-1)


def _copy(array: np.ndarray, there: Tensor) -> None:
    """By way of bytes, since torch does not know ml_dtypes' types."""
    plain = np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8)
    there.copy_(torch.from_numpy(plain).view(there.dtype).view(there.shape))
