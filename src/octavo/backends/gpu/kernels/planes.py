"""Decodes one field of 16-bit words of codes.

A register holds two words. Triton would shift and mask each by itself, so on NVIDIA's chips those
steps are PTX, which does both at once.
"""

# A kernel grows its tuples as it is unrolled.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from octavo.backends.gpu.kernels.numbers import decode


@triton.constexpr_function
def _ptx(shift: int, mask: int, constant: int) -> str:
    move = f"{'shr' if shift >= 0 else 'shl'}.b32 $0, $1, {abs(shift)};"
    return f"{move} lop3.b32 $0, $0, {mask * 0x10001}, {constant * 0x10001}, 0x6A;"  # a & b ^ c


@triton.constexpr_function
def _convert_ptx(plane: int) -> str:
    sort = "prmt.b32 $0, $1, 0, 0x3120; mov.b32 {h0, h1}, $0;"
    return f"{{ .reg .b16 h<2>; {sort} cvt.rn.f16x2.e4m3x2 $0, h{plane}; }}"


@triton.jit
def _field(
    words: tl.tensor,
    shift: tl.constexpr,
    mask: tl.constexpr,
    constant: tl.constexpr,
    code: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """The number whose bits are `words >> shift & mask ^ constant`."""
    if code.ptx:
        text: tl.constexpr = _ptx(shift, mask, constant)
        x = tl.inline_asm_elementwise(text, "=r,r", [words], tl.uint16, is_pure=True, pack=2)
    else:
        moved = words >> shift if shift >= 0 else words << -shift
        x = moved & mask ^ constant
    return x.to(dtype, bitcast=True)


@triton.jit
def _widen(
    words: tl.tensor, shift: tl.constexpr, code: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """A float's fields make a smaller number in a wider type, also if it is subnormal. The factor
    that makes up for it carries the sign."""
    mantissa: tl.constexpr = 7 if dtype == tl.bfloat16 else 10
    bias: tl.constexpr = 127 if dtype == tl.bfloat16 else 15
    gap: tl.constexpr = mantissa - code.mantissa
    size = _field(words, shift - gap, (2 ** (code.bits - 1) - 1) << gap, 0, code, dtype)
    factor: tl.constexpr = (2 * bias - code.bias) << mantissa
    return size * _field(words, shift + code.bits - 16, 0x8000, factor, code, dtype)


@triton.jit
def decode_plane(
    words: tl.tensor,
    plane: tl.constexpr,
    code: tl.constexpr,
    dtype: tl.constexpr,
    nans: tl.constexpr,
) -> tl.tensor:
    """As `decode`. Without `nans`, an FP8 NaN may become a number."""
    shift: tl.constexpr = plane * code.bits
    if code.bits == 4 and code.mantissa:
        x = _widen(words, shift, code, dtype if code.ptx and dtype != tl.float32 else tl.float16)
    elif code.bits == 4 and dtype == tl.bfloat16:
        x = _field(words, shift, 0xF, 0x4300, code, dtype) - (128.0 + 8)
    elif code.bits == 4:
        x = _field(words, shift, 0xF, 0x6400, code, tl.float16) - (1024.0 + 8)
    elif code.mantissa == 0 and dtype == tl.bfloat16:  # the sign bit doubles what is taken away
        low = _field(words, shift, 0x7F, 0x4300, code, dtype)
        x = low - _field(words, shift, 0x80, 0x4300, code, dtype)
    elif code.mantissa == 0:
        x = _field(words, shift, 0xFF, 0x6480, code, tl.float16) - (1024.0 + 128)
    elif code.mantissa == 2:
        x = _field(words, shift - 8, 0xFF00, 0, code, tl.float16)
    elif code.ptx and code.native is not None and (nans or dtype == tl.float16):
        text: tl.constexpr = _convert_ptx(plane)
        x = tl.inline_asm_elementwise(text, "=r,r", [words], tl.float16, is_pure=True, pack=2)
    elif code.ptx and not nans and dtype != tl.float32:
        x = _widen(words, shift, code, dtype)
    else:
        x = decode((words >> shift).to(tl.uint8), code, dtype)
    return x.to(dtype)


@triton.jit
def split_planes(x: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """Plane p has the columns p, p + count, and so on."""
    planes = (x,)
    if count > 1:
        planes = _even_and_odd(x)
    if count > 2:
        even, odd = _even_and_odd(planes[0]), _even_and_odd(planes[1])
        planes = even[0], odd[0], even[1], odd[1]
    return planes


@triton.jit
def _even_and_odd(x: tl.tensor) -> tl.tensor:
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))


@triton.jit
def join_planes(planes: tl.tensor) -> tl.tensor:
    if len(planes) == 1:
        x = planes[0]
    elif len(planes) == 2:
        x = tl.interleave(planes[0], planes[1])
    else:
        x = tl.interleave(tl.interleave(planes[0], planes[2]), tl.interleave(planes[1], planes[3]))
    return x
