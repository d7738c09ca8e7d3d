"""How a matrix that the matmul kernel reads lies in 32-bit words. Planning needs no JAX."""

import math
from typing import NamedTuple

from octavo.backends.sizes import round_up
from octavo.backends.tpu.pages import LANES, SUBLANES
from octavo.spec.formats import Encoding
from octavo.spec.weights import Weight, WeightFormat

_DEPTH = 1024  # about the columns in a tile

Shape = tuple[int, ...]


def for_kernel(weight: Weight) -> bool:
    """Whether the kernel finds it in its stack. XLA takes the others out, and multiplies them."""
    return bool(weight.format or weight.experts)


class Grid(NamedTuple):
    """Rows lie along the lanes. A word holds consecutive columns, or consecutive groups' scales."""

    format: WeightFormat
    rows: int
    columns: int

    @classmethod
    def of(cls, weight: Weight, dtype: Encoding) -> "Grid":
        """A matrix in the model's dtype is one group of codes, without a scale."""
        columns = weight.columns or 0
        return cls(weight.format or WeightFormat(dtype, columns, dtype), weight.rows, columns)

    @property
    def scaled(self) -> bool:
        return self.format.codes.bits <= 8

    @property
    def groups(self) -> int:
        return self.format.groups(self.columns)

    @property
    def group(self) -> int:
        return min(self.format.group, self.columns)

    @property
    def stride(self) -> int:
        """What zeros pad a group to, so that tiles of whole registers hold whole groups."""
        return round_up(self.group, LANES if self.group > LANES and self.groups > 1 else SUBLANES)

    @property
    def tile(self) -> tuple[int, int]:
        """Several whole groups or a part of one: how many, and the columns of each."""
        if self.groups == 1:  # decoding the two that multiply in float32 takes the most room
            wide = self.format.codes in (Encoding.FLOAT16, Encoding.FLOAT32)
            return 1, min(self.stride, _DEPTH // 2 if wide else _DEPTH)
        if self.stride > LANES:
            return 1, math.gcd(self.stride, _DEPTH)
        return min(self.groups, _DEPTH // self.stride // 8 * 8), self.stride

    def per_word(self, encoding: Encoding) -> int:
        """Of scales or zero points. No two tiles share a word."""
        return 32 // encoding.bits if self.tile[0] > 1 else 1

    @property
    def shapes(self) -> tuple[Shape | None, ...]:
        """Of the codes, scales, zero points, order and factors, where the format has them.

        A row of scales is a tile of its own, which XLA does not pad.
        """
        format, lanes = self.format, round_up(self.rows, LANES)

        def by_group(encoding: Encoding) -> Shape:
            return -(-self.groups // self.per_word(encoding)), 1, lanes

        return (
            (round_up(self.groups * self.stride * format.codes.bits // 32, 8), lanes),
            by_group(format.scales) if self.scaled else None,
            by_group(Encoding.INT8) if format.zero_points else None,
            (self.columns,) if format.reordered else None,
            vector_shape(self.rows) if format.row_factors else None,
        )


def vector_shape(rows: int) -> Shape:
    """Of float32 numbers that the kernel reads one of for each row."""
    return 1, round_up(rows, LANES)
