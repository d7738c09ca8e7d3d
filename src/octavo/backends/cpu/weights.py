"""Packs weights for the kernels."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from octavo.backends.arrays import NUMPY_TYPES
from octavo.backends.cpu import layout
from octavo.spec import ops
from octavo.spec.formats import Encoding
from octavo.spec.weights import Quantized, ReadWeight, Tensor, Weight, WeightFormat

_VALUES_PER_READ = 2**21  # so that loading needs little memory beside the packed weights


class Packer:
    def __init__(self, native: Any, program: Any, dtype: Encoding) -> None:
        self._native = native
        self._program = program  # lends its threads
        self._dtype = dtype

    def pack(self, weight: Weight, read: ReadWeight, memory: np.ndarray, gated: bool) -> Tensor:
        """`memory` has `layout.weight_bytes` of zeros. If `gated`, a fused activation takes it.

        A stack of matrices is a tuple, and one of vectors lies end to end.
        """
        shares = zip(weight.members, np.split(memory, weight.depth), strict=True)
        packed = tuple(self._pack(member, read, own, gated) for member, own in shares)
        if weight.columns is None:
            return memory.view(np.float32)
        return packed if weight.experts else packed[0]

    def pack_table(self, weight: Weight, read: ReadWeight, memory: np.ndarray) -> Tensor:
        """A plain matrix that no matmul takes."""
        dtype = self._native.Encoding[self._dtype.name]
        table = self._native.Matrix.table(memory, dtype, weight.rows, weight.columns)
        return self._filled(table, weight, read)

    def pack_heads(self, op: ops.HeadMatmul, read: ReadWeight, memory: np.ndarray) -> Tensor:
        stack, size = layout.by_head(op.weight, op.transposed), op.weight.rows // op.weight.heads

        def read_head(weight: Weight, start: int, stop: int) -> np.ndarray:
            rows = read(op.weight, weight.expert * size, (weight.expert + 1) * size)
            return (rows.T if op.transposed else rows)[start:stop]

        return self.pack(stack, read_head, memory[: layout.weight_bytes(stack, self._dtype)], False)

    def _pack(self, weight: Weight, read: ReadWeight, memory: np.ndarray, gated: bool) -> Tensor:
        if weight.columns is None:
            vector, values = memory.view(np.float32), read(weight, 0, weight.rows)
            # Each tap, or each half of a gated one, is padded by itself.
            runs = (
                values.reshape(-1, weight.taps).T if weight.taps else values.reshape(1 + gated, -1)
            )
            vector.reshape(len(runs), -1)[:, : runs.shape[1]] = runs
            return vector
        native, format, matrix = self._native, weight.format, None
        shape = (native.Encoding[self._dtype.name], weight.rows, weight.columns, gated)
        if format is None:
            return self._filled(native.Matrix(memory, *shape), weight, read)
        for start, rows in _reads(weight, read):
            codes, scales, zeros, order, _ = _in_runs(rows, format)
            run = codes.shape[1] // scales.shape[1] // layout.SIDE
            kind = (native.Encoding[format.codes.name], run, format.zero_points, order)
            matrix = matrix or native.Matrix(memory, *shape, *kind)
            self._program.fill_quantized(matrix, start, codes, scales, zeros)
        return matrix

    def _filled(self, matrix: Tensor, weight: Weight, read: ReadWeight) -> Tensor:
        for start, rows in _reads(weight, read):
            rows = np.ascontiguousarray(rows, NUMPY_TYPES[self._dtype])
            self._program.fill(matrix, start, rows.view(np.uint8))
        return matrix


def _reads(weight: Weight, read: ReadWeight) -> Iterator[tuple[int, Any]]:
    step = layout.round_up(_VALUES_PER_READ // (weight.columns or 1) + 1, layout.SIDE)
    for start in range(0, weight.rows, step):
        yield start, read(weight, start, min(start + step, weight.rows))


def _in_runs(rows: Quantized, format: WeightFormat) -> Quantized:
    """Pads each group to whole micro-tiles, and gives each run the scale of its group."""
    codes, order = rows.codes.view(np.int8), rows.order
    columns = codes.shape[1]
    group, width, run = layout.runs(columns, format)
    if width > columns:
        places = np.arange(columns) + np.arange(columns) // format.group * (group - format.group)
        # Padding must stand for 0, or it would lengthen the row and cost it precision.
        codes = np.zeros((len(codes), width), np.int8)
        if rows.zeros is not None:
            codes[:] = rows.zeros.take(np.arange(width) // group, axis=1)
        codes[:, places] = rows.codes.view(np.int8)
        if order is not None or places[-1] >= columns:
            order = np.full(width, -1)
            order[places] = np.arange(columns) if rows.order is None else rows.order
    group_of, scales = np.arange(0, width, run) // group, rows.scales.astype(np.float32)
    return Quantized(
        np.ascontiguousarray(codes),
        (scales if rows.factors is None else scales * rows.factors).take(group_of, axis=1),
        None if rows.zeros is None else rows.zeros.take(group_of, axis=1),
        None if order is None else np.array(order, np.int32),
    )
