"""The kernels that read weights: a matmul with quantized ones, and the lookup of rows."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from octavo.backends.gpu.kernels.numbers import Code, load_rows, load_within, spread


@dataclass(frozen=True)
class Shape:
    """Codes are [outputs, row]. Scales and zero points are [groups, outputs]."""

    code: Code
    outputs: int
    inputs: int
    row: int  # elements of the array
    group: int
    run: int  # a power of two: so many inputs in a row always share their scale
    scaling: Any  # a type that holds the scales exactly


@triton.jit
def _dequantize(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    output: tl.tensor,
    start: tl.tensor,
    width: tl.constexpr,
    shape: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Some inputs of some outputs' weights, rounded once."""
    code: tl.constexpr = shape.code
    rows = codes + output.to(tl.int64) * shape.row
    if scales is None:
        weights = load_rows(rows, start, width, shape.inputs, code, dtype)
    else:
        exact: tl.constexpr = dtype if shape.scaling == dtype else tl.float32
        run: tl.constexpr = min(shape.run, width)
        first = tl.minimum(start + tl.arange(0, width // run) * run, shape.inputs - 1)
        place = (first // shape.group * shape.outputs)[None, :] + output[:, None]
        weights = load_rows(rows, start, width, shape.inputs, code, exact)
        if zeros is not None:
            weights -= spread(tl.load(zeros + place).to(exact), width)
        weights *= spread(tl.load(scales + place).to(exact), width)
    return weights.to(dtype)


@triton.jit(do_not_specialize=["tokens"])
def matmul(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    tokens: int,
    shape: tl.constexpr,
    rows: tl.constexpr,
    outputs: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    """`out` is [parts of the inputs, tokens, outputs]. The weights are the left operand, which a
    matrix unit takes from the registers where they were dequantized."""
    token = (tl.program_id(0) * rows + tl.arange(0, rows)).to(tl.int64)
    output = tl.program_id(1) * outputs + tl.arange(0, outputs)
    read = output if shape.outputs % outputs == 0 else tl.minimum(output, shape.outputs - 1)
    inputs = x + tl.minimum(token, tokens - 1) * shape.inputs
    tiles: tl.constexpr = (shape.inputs + depth - 1) // depth
    part, share = tl.program_id(2), tl.cdiv(tiles, tl.num_programs(2))
    total = tl.zeros((outputs, rows), tl.float32)
    for tile in range(part * share, tl.minimum(part * share + share, tiles)):
        some = load_within(inputs, tile * depth, depth, shape.inputs)
        weights = _dequantize(codes, scales, zeros, read, tile * depth, depth, shape, some.dtype)
        total = tl.dot(weights, tl.trans(some), total, input_precision="ieee")
    place = (part * tokens + token)[None, :] * shape.outputs + output[:, None]
    tl.store(out + place, total, (token < tokens)[None, :] & (output < shape.outputs)[:, None])


@triton.jit(do_not_specialize=["count", "first"])
def lookup(
    ids: tl.tensor,
    drawn: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    count: int,
    first: int,
    shape: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """Looks up in a table that starts at the id `first`, with zeros for the ids that it lacks.
    An id of ~i stands for drawn[i]."""
    row = (tl.program_id(0) * rows + tl.arange(0, rows)).to(tl.int64)
    wanted = tl.load(ids + row, row < count, other=0)
    carried = tl.maximum(tl.load(drawn + (-1 - wanted), wanted < 0, other=0), 0)
    wanted = tl.where(wanted < 0, carried, wanted) - first
    held = (wanted >= 0) & (wanted < shape.outputs)
    start = tl.program_id(1) * columns
    wanted = tl.where(held, wanted, 0)
    found = _dequantize(codes, scales, zeros, wanted, start, columns, shape, tl.float32)
    column = (start + tl.arange(0, columns))[None, :]
    mask = (row < count)[:, None] & (column < shape.inputs)
    tl.store(out + row[:, None] * shape.inputs + column, tl.where(held[:, None], found, 0.0), mask)
