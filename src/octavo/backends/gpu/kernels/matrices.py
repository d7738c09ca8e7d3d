"""The kernels that read weights: the tiles of matmuls, and the lookup of rows.

Quantized codes lie in 16-bit words, [chunk, output, word], and field p of a chunk's word w is the
code of its input p * words + w. Words reach a matrix unit's registers as they lie, and a mask then
gives a plane of neighbouring inputs, with no value moved between threads.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from octavo.backends.gpu.kernels.numbers import Code, decode, encode, spread
from octavo.backends.gpu.kernels.planes import decode_plane


@dataclass(frozen=True)
class Shape:
    """Scales and zero points are [groups, outputs]."""

    code: Code
    outputs: int
    inputs: int
    padded: int  # inputs, in whole tiles
    depth: int  # of a tile
    words: int  # in a chunk, and so the inputs in a plane
    group: int
    run: int  # a power of two: so many inputs in a row always share their scale
    scaling: Any  # a type that holds the scales exactly
    scale_code: Code | None = None  # if they are FP8


@triton.jit
def _scales(
    array: tl.tensor, output: tl.tensor, start: tl.tensor, shape: tl.constexpr
) -> tl.tensor:
    """Or zero points: those of a plane, in one column if all its inputs share it."""
    run: tl.constexpr = min(shape.run, shape.words)
    first = start
    if run < shape.words:
        first += tl.arange(0, shape.words // run)[None, :] * run
    if shape.padded != shape.inputs:
        first = tl.minimum(first, shape.inputs - 1)
    found = tl.load(array + first // shape.group * shape.outputs + output[:, None])
    code: tl.constexpr = shape.scale_code
    if code is not None:
        found = decode(found, code, shape.scaling)
    return found if run == shape.words else spread(found, shape.words)


@triton.jit
def _words(codes: tl.tensor, output: tl.tensor, chunk: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    words = codes.to(tl.pointer_type(tl.uint16)) + tl.cast(chunk, tl.int64) * (
        shape.outputs * shape.words
    )
    return tl.load(words + (output * shape.words)[:, None] + tl.arange(0, shape.words)[None, :])


@triton.jit
def _weights(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    output: tl.tensor,
    start: tl.tensor,
    plane: tl.constexpr,
    shape: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """A plane's weights, rounded once."""
    code: tl.constexpr = shape.code
    weights = decode_plane(words, plane, code, dtype, False)
    if zeros is not None:
        weights -= _scales(zeros, output, start, shape).to(dtype)
    if scales is not None:
        exact: tl.constexpr = dtype if shape.scaling == dtype else tl.float32
        weights = weights.to(exact) * _scales(scales, output, start, shape).to(exact)
    return weights.to(dtype)


@triton.jit
def _add_tile(
    total: tl.tensor,
    inputs: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    output: tl.tensor,
    tile: tl.tensor,
    shape: tl.constexpr,
) -> tl.tensor:
    """Where whole planes share a scale, it multiplies their sums, which are fewer."""
    planes: tl.constexpr = 16 // shape.code.bits
    count: tl.constexpr = shape.depth // shape.words
    late: tl.constexpr = scales is not None and shape.run >= 32
    run: tl.constexpr = max(min(shape.run, shape.depth) // shape.words, 1)  # in planes
    sums = tl.zeros_like(total)  # added to `total` itself, ptxas would serialize the matmuls
    for index in tl.static_range(count):
        start = tile * shape.depth + index * shape.words
        first = tile * shape.depth + index // run * run * shape.words
        if index % planes == 0:
            words = _words(codes, output, tile * (count // planes) + index // planes, shape)
        column = (start + tl.arange(0, shape.words))[None, :]
        if shape.padded == shape.inputs:
            some = tl.load(inputs[:, None] + column)
        else:
            some = tl.load(inputs[:, None] + column, column < shape.inputs, other=0)
        weights = _weights(
            words, None if late else scales, zeros, output, first, index % planes, shape, some.dtype
        )
        sums = tl.dot(weights, tl.trans(some), sums, input_precision="ieee")
        if late and (index + 1) % run == 0:
            total += sums * _scales(scales, output, first, shape).to(tl.float32)
            sums = tl.zeros_like(total)
    return total if late else total + sums


@triton.jit
def _add_plain_tile(
    total: tl.tensor, inputs: tl.tensor, rows: tl.tensor, tile: tl.tensor, shape: tl.constexpr
) -> tl.tensor:
    column = (tile * shape.depth + tl.arange(0, shape.depth))[None, :]
    if shape.inputs % shape.depth == 0:
        weights, some = tl.load(rows[:, None] + column), tl.load(inputs[:, None] + column)
    else:
        weights = tl.load(rows[:, None] + column, column < shape.inputs, other=0)
        some = tl.load(inputs[:, None] + column, column < shape.inputs, other=0)
    return tl.dot(weights, tl.trans(some), total, input_precision="ieee")


@triton.jit
def _add_rounded_tile(
    total: tl.tensor,
    inputs: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    output: tl.tensor,
    tile: tl.tensor,
    shape: tl.constexpr,
) -> tl.tensor:
    kind: tl.constexpr = shape.code.native if shape.code.mantissa else tl.int8
    size: tl.constexpr = 2 * shape.words
    column = tl.arange(0, shape.depth)[None, :]
    place = output[:, None] * size + (column // size * (shape.outputs * size) + column % size)
    place += tl.cast(tile, tl.int64) * (shape.outputs * shape.depth)
    weights = tl.load(codes.to(tl.pointer_type(kind)) + place)
    some = tl.trans(
        tl.load((inputs[:, None] + tile * shape.depth + column).to(tl.pointer_type(kind)))
    )
    if scales is None and shape.code.mantissa:  # Hopper's FP8 sums keep only about 14 bits
        total += tl.dot(weights, some)
    elif scales is None:
        total = tl.dot(weights, some, total, out_dtype=tl.int32)
    else:
        scale = _scales(scales, output, tile * shape.depth, shape).to(tl.float32)
        total += tl.dot(weights, some).to(tl.float32) * scale
    return total


@triton.jit
def multiply_tile(
    x: tl.tensor,
    x_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    factors: tl.tensor,
    row: tl.tensor,
    output: tl.tensor,
    part: tl.tensor,
    parts: tl.tensor,
    shape: tl.constexpr,
) -> tl.tensor:
    """[output, row], summed over a part of the inputs. With `x_scales`, `x` is from `round_rows`.

    The weights are the left operand, which a matrix unit takes from the registers where they were
    dequantized.
    """
    inputs = x + row * (shape.inputs if x_scales is None else shape.padded)
    tiles: tl.constexpr = shape.padded // shape.depth
    by_row: tl.constexpr = scales is not None and shape.group >= shape.inputs
    whole: tl.constexpr = by_row and x_scales is not None and shape.code.mantissa == 0
    share = (tiles + parts - 1) // parts
    total = tl.zeros((output.shape[0], row.shape[0]), tl.int32 if whole else tl.float32)
    for tile in range(part * share, tl.minimum(part * share + share, tiles)):
        if scales is None:
            total = _add_plain_tile(total, inputs, codes + output * shape.inputs, tile, shape)
        elif x_scales is None:
            total = _add_tile(
                total, inputs, codes, None if by_row else scales, zeros, output, tile, shape
            )
        else:
            total = _add_rounded_tile(
                total, inputs, codes, None if by_row else scales, output, tile, shape
            )
    result = total.to(tl.float32)
    if by_row:
        result *= _scales(scales, output, 0, shape).to(tl.float32)
    if factors is not None:
        result *= tl.load(factors + output)[:, None]
    if x_scales is not None:
        result *= tl.load(x_scales + row)[None, :]
    return result


@triton.jit(do_not_specialize=["tokens"])
def matmul(
    x: tl.tensor,
    x_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    tokens: int,
    shape: tl.constexpr,
    rows: tl.constexpr,
    outputs: tl.constexpr,
) -> None:
    """`out` is [parts of the inputs, tokens, outputs]."""
    token = (tl.program_id(0) * rows + tl.arange(0, rows)).to(tl.int64)
    output, part = tl.program_id(1) * outputs + tl.arange(0, outputs), tl.program_id(2)
    read = output if shape.outputs % outputs == 0 else tl.minimum(output, shape.outputs - 1)
    held = tl.minimum(token, tokens - 1)
    result = multiply_tile(
        x, x_scales, codes, scales, zeros, factors, held, read, part, tl.num_programs(2), shape
    )
    place = (part * tokens + token)[None, :] * shape.outputs + output[:, None]
    tl.store(out + place, result, (token < tokens)[None, :] & (output < shape.outputs)[:, None])


@triton.jit
def round_rows(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, shape: tl.constexpr, width: tl.constexpr
) -> None:
    """Quantizes a row of activations to the weights' codes, and puts them in the same order."""
    code: tl.constexpr = shape.code
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, width)
    values = tl.load(x + row * shape.inputs + column, column < shape.inputs, other=0).to(tl.float32)
    # Integer codes cannot hold a NaN, so their scale has to.
    scale = tl.div_rn(tl.max(tl.abs(values), 0), code.largest) + tl.sum(values * 0.0, 0)
    tl.store(scales + row, scale)
    codes = encode(values * tl.div_rn(1.0, tl.maximum(scale, 1e-30)), code)
    planes = tl.reshape(codes, (width // (2 * shape.words), 2, shape.words))
    codes = tl.reshape(tl.permute(planes, (0, 2, 1)), (width,))
    tl.store(out + row * shape.padded + column, codes, column < shape.padded)


@triton.jit
def dequantize(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    shape: tl.constexpr,
    outputs: tl.constexpr,
) -> None:
    """A program takes a chunk of some outputs."""
    planes: tl.constexpr = 16 // shape.code.bits
    chunks: tl.constexpr = shape.padded // (planes * shape.words)
    chunk = tl.program_id(0) % chunks
    output = tl.program_id(0) // chunks * outputs + tl.arange(0, outputs)
    read = tl.minimum(output, shape.outputs - 1)
    words = _words(codes, read, chunk, shape)
    for plane in tl.static_range(planes):
        start = (chunk * planes + plane) * shape.words
        weights = _weights(words, scales, zeros, read, start, plane, shape, out.dtype.element_ty)
        if factors is not None:
            weights = weights.to(tl.float32) * tl.load(factors + read)[:, None]
        column = (start + tl.arange(0, shape.words))[None, :]
        inside = (output < shape.outputs)[:, None] & (column < shape.inputs)
        tl.store(out + output.to(tl.int64)[:, None] * shape.inputs + column, weights, inside)


@triton.jit(do_not_specialize=["count", "first"])
def lookup(
    ids: tl.tensor,
    drawn: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    count: int,
    first: int,
    shape: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """Looks up in a table that starts at the id `first`, with zeros for the ids that it lacks.
    An id of ~i stands for drawn[i]."""
    code: tl.constexpr = shape.code
    row = (tl.program_id(0) * rows + tl.arange(0, rows)).to(tl.int64)
    wanted = tl.load(ids + row, row < count, other=0)
    carried = tl.maximum(tl.load(drawn + (-1 - wanted), wanted < 0, other=0), 0)
    wanted = tl.where(wanted < 0, carried, wanted) - first
    held = (wanted >= 0) & (wanted < shape.outputs)
    output = tl.where(held, wanted, 0).to(tl.int64)[:, None]
    column = (tl.program_id(1) * columns + tl.arange(0, columns))[None, :]
    real = column < shape.inputs
    if scales is None:
        found = tl.load(codes + output * shape.inputs + column, real).to(tl.float32)
    else:
        planes: tl.constexpr = 16 // code.bits
        word = (
            (column // (planes * shape.words)).to(tl.int64) * shape.outputs + output
        ) * shape.words
        words = tl.load(codes.to(tl.pointer_type(tl.uint16)) + word + column % shape.words, real)
        field = (words >> (column // shape.words % planes * code.bits)) & ((1 << code.bits) - 1)
        found = decode(field.to(tl.uint8), code, tl.float32)
        place = column // shape.group * shape.outputs + output
        if zeros is not None:
            found -= tl.load(zeros + place, real).to(tl.float32)
        scale = tl.load(scales + place, real)
        scale_code: tl.constexpr = shape.scale_code
        if scale_code is not None:
            scale = decode(scale, scale_code, tl.float32)
        found *= scale.to(tl.float32)
        if factors is not None:
            found *= tl.load(factors + output)
    mask = (row < count)[:, None] & real
    tl.store(out + row[:, None] * shape.inputs + column, tl.where(held[:, None], found, 0.0), mask)
