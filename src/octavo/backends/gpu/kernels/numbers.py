"""Conversions between numbers and the bits that store them, and the Hadamard transform."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from octavo.spec.devices import Device
from octavo.spec.formats import Encoding

TYPES = {
    Encoding.FLOAT32: tl.float32,
    Encoding.BFLOAT16: tl.bfloat16,
    Encoding.FLOAT16: tl.float16,
}
_LARGEST = {
    Encoding.FLOAT32: (2 - 2**-23) * 2**127,
    Encoding.BFLOAT16: (2 - 2**-7) * 2**127,
    Encoding.FLOAT16: 65504.0,
    Encoding.INT8: 127.0,
    Encoding.INT4: 7.0,
}
_FP8 = {  # the largest value, the bits of the mantissa, the exponent's bias, and Triton's type
    Encoding.E4M3: (448.0, 3, 7, tl.float8e4nv),
    Encoding.E4M3FNUZ: (240.0, 3, 8, tl.float8e4b8),
    Encoding.E5M2: (57344.0, 2, 15, tl.float8e5),
}


@dataclass(frozen=True)
class Code:
    """An encoding as kernels see it. Codes of eight bits and fewer are held in uint8."""

    bits: int
    largest: float
    mantissa: int = 0  # of FP8 and FP4, and 0 for all else
    bias: int = 0
    native: Any = None  # the FP8 type, if the chip converts it
    rounds: bool = False  # whether Triton's conversion to that type is exact too
    ptx: bool = False  # whether kernels may hold NVIDIA's assembly

    @classmethod
    def of(cls, encoding: Encoding, device: Device, ptx: bool = False) -> "Code":
        encoding = Encoding.E4M3 if encoding is Encoding.SCALED_E4M3 else encoding
        if encoding is Encoding.E2M1:
            return cls(4, 6.0, 1, 1, ptx=ptx)
        if encoding not in _FP8:
            return cls(encoding.bits, _LARGEST[encoding], ptx=ptx)
        largest, mantissa, bias, native = _FP8[encoding]
        if encoding not in device.native:
            return cls(8, largest, mantissa, bias, ptx=ptx)
        # For sm_89, Triton 3.6 cuts float32 down to float16 first, and so rounds twice.
        return cls(8, largest, mantissa, bias, native, device.isa != "sm_89", ptx)


@triton.jit
def clip(x: tl.tensor, low: tl.constexpr, high: tl.constexpr) -> tl.tensor:
    """Keeps a NaN."""
    return tl.where(x > high, high, tl.where(x < low, low, x))


@triton.jit
def rint(x: tl.tensor) -> tl.tensor:
    """Rounds small numbers half to even: beside 1.5 * 2**23, float32 has no room for a fraction."""
    return (x + 12582912.0) - 12582912.0


@triton.jit
def encode(x: tl.tensor, code: tl.constexpr) -> tl.tensor:
    """Saturates float32, and rounds it to a byte if the code has eight bits."""
    x = clip(x, -code.largest, code.largest)
    if code.bits > 8:
        result = x
    elif code.mantissa == 0:
        result = rint(x).to(tl.int8).to(tl.uint8, bitcast=True)
    elif code.rounds:
        result = x.to(code.native).to(tl.uint8, bitcast=True)
    else:
        result = _to_fp8(x, code.mantissa, code.bias)
    return result


@triton.jit
def _to_fp8(x: tl.tensor, mantissa: tl.constexpr, bias: tl.constexpr) -> tl.tensor:
    dropped: tl.constexpr = 23 - mantissa
    size = tl.abs(x)
    bits = size.to(tl.int32, bitcast=True)
    rounded = (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped
    # The last place of this power of two is a subnormal's, so adding it rounds to one.
    subnormal = (size + 2.0 ** (dropped + 1 - bias)).to(tl.int32, bitcast=True) & 0xFF
    byte = tl.where(size < 2.0 ** (1 - bias), subnormal, rounded - ((127 - bias) << mantissa))
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    if bias == 8:  # fnuz: its NaN is where the others have a negative zero
        byte = tl.where(x != x, 0x80, tl.where(byte == 0, 0, byte | sign))
    else:
        byte = tl.where(x != x, 0x7F, byte | sign)
    return byte.to(tl.uint8)


@triton.jit
def decode(stored: tl.tensor, code: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Exact. A 4-bit code comes in the low half of a byte, with 8 added to an integer."""
    if code.bits > 8:
        x = stored
    elif code.bits == 4 and code.mantissa:
        bits = stored.to(tl.uint16)
        x = ((bits & 7) << 9 | (bits & 8) << 12).to(tl.float16, bitcast=True) * 2.0**14
    elif code.bits == 4:
        x = _from_nibble(stored, dtype)
    elif code.mantissa == 0:
        x = _from_int8(stored, dtype)
    elif code.native is not None:
        x = stored.to(code.native, bitcast=True).to(tl.float16)
    else:
        x = _from_fp8(stored, code.mantissa, code.bias)
    return x.to(dtype)


@triton.jit
def _from_fp8(byte: tl.tensor, mantissa: tl.constexpr, bias: tl.constexpr) -> tl.tensor:
    bits = byte.to(tl.uint16)
    if mantissa == 2:
        x = (bits << 8).to(tl.float16, bitcast=True)
    else:
        # The same fields in a float16 make a smaller number, also if it is subnormal.
        fields = (bits + (bits & 0x80)) << 7
        nan = bits == 0x80 if bias == 8 else (bits & 0x7F) == 0x7F
        x = tl.where(nan, 0x7E00, fields).to(tl.float16, bitcast=True) * 2.0 ** (15 - bias)
    return x


# Converting an integer is slow, so these two put it into the last places of a power of two.


@triton.jit
def _from_nibble(nibble: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.bfloat16:
        x = (nibble.to(tl.uint16) | 0x4300).to(tl.bfloat16, bitcast=True) - (128.0 + 8)
    else:
        x = (nibble.to(tl.uint16) | 0x6400).to(tl.float16, bitcast=True) - (1024.0 + 8)
    return x


@triton.jit
def _from_int8(byte: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.bfloat16:  # too short for it, but the compiler has a way of its own
        x = byte.to(tl.int8, bitcast=True).to(tl.bfloat16)
    else:
        x = (byte.to(tl.uint16) ^ 0x6480).to(tl.float16, bitcast=True) - (1024.0 + 128)
    return x


@triton.jit
def spread(x: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """Repeats each column in place, to make `width` of them."""
    rows: tl.constexpr = x.shape[0]
    columns: tl.constexpr = x.shape[1]
    repeated = tl.broadcast_to(x[:, :, None], (rows, columns, width // columns))
    return tl.reshape(repeated, (rows, width))


@triton.jit
def hadamard(x: tl.tensor, stages: tl.constexpr) -> tl.tensor:
    """Transforms float32 in blocks of 2**stages. A sum over pairs moves no data between warps."""
    first = (tl.arange(0, 2) == 0)[None, :, None]
    y = x
    for stage in tl.static_range(stages):
        pairs = tl.reshape(y, (x.numel >> (stage + 1), 2, 1 << stage))
        total = tl.sum(pairs, 1, keep_dims=True)
        difference = tl.sum(tl.where(first, pairs, -pairs), 1, keep_dims=True)
        y = tl.reshape(tl.where(first, total, difference), x.shape)
    return y * 0.5 ** (stages / 2)
