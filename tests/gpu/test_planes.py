"""Every field of every 16-bit word. Without a GPU, the PTX runs as NVIDIA's manual defines it."""

import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import triton
import triton.language as tl
from gpu import rig
from triton.runtime.interpreter import TensorHandle

from octavo.backends.arrays import NUMPY_TYPES
from octavo.backends.gpu.kernels.numbers import Code
from octavo.backends.gpu.kernels.planes import decode_plane
from octavo.spec.formats import Encoding

CODES = [Encoding.INT4, Encoding.INT8, Encoding.E2M1, Encoding.E4M3, Encoding.E5M2]


def _lop3(a, b, c, table):
    bits = (((a >> i & 1) * 4 + (b >> i & 1) * 2 + (c >> i & 1), i) for i in range(32))
    return sum((table >> index & 1) << i for index, i in bits)


def _convert(pair):
    numbers = pair.astype(np.uint16).view(ml_dtypes.float8_e4m3fn)
    return numbers.astype(np.float16).view(np.uint32).astype(np.int64)


_INSTRUCTIONS = {
    "shl.b32": lambda a, n: a << n & 0xFFFFFFFF,
    "shr.b32": lambda a, n: a >> n,
    "lop3.b32": _lop3,
    "prmt.b32": lambda a, _, c: sum((a >> 8 * (c >> 4 * i & 15) & 255) << 8 * i for i in range(4)),
    "cvt.rn.f16x2.e4m3x2": _convert,
}


def _run_ptx(text, constraints, arguments, dtype, is_pure, pack):
    [words] = arguments
    registers = {"$1": words.handle.data.view(np.uint32).astype(np.int64)}
    for line in filter(str.strip, re.sub(r"[{},]|\.reg[^;]*", "", text).split(";")):
        name, target, *sources = line.split()
        if name == "mov.b32":
            registers[sources[0]], registers[target] = np.divmod(registers[sources[1]], 2**16)
        else:
            values = (registers[each] if each in registers else int(each, 0) for each in sources)
            registers[target] = _INSTRUCTIONS[name](*values)
    data = registers["$0"].astype(np.uint32).view(np.float16 if dtype == tl.float16 else np.uint16)
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


@triton.jit
def _decode(x, out, code: tl.constexpr, dtype: tl.constexpr, nans: tl.constexpr):
    index = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    words = tl.load(x.to(tl.pointer_type(tl.uint16)) + index)
    for plane in tl.static_range(16 // code.bits):
        found = decode_plane(words, plane, code, dtype, nans)
        tl.store(out + index * (16 // code.bits) + plane, found.to(tl.float32))


@pytest.mark.parametrize("ptx", [False, True])
@pytest.mark.parametrize("encoding", CODES, ids=str)
def test_every_word_decodes_exactly(encoding, ptx, monkeypatch):
    plan = rig.plan_for(rig.config())
    runtime = rig.runtime_for(plan)
    code = Code.of(encoding, plan.device, ptx and rig.KIND == "cuda")
    stored = np.random.default_rng(0).permutation(2**16).astype(np.uint16).view(np.uint8)
    fields = np.stack([stored & 15, stored >> 4], 1).ravel() if encoding.bits == 4 else stored
    wanted = fields.view(NUMPY_TYPES[encoding]).astype(np.float32) - 8 * (encoding is Encoding.INT4)
    cases = [(code, False)] + [(code, True), (replace(code, native=None), True)] * bool(code.native)
    with runtime.active(), monkeypatch.context() as patches:
        if not rig.PRESENT:
            patches.setattr(tl, "inline_asm_elementwise", _run_ptx)
        [words], out = runtime.upload([stored]), runtime.empty(len(fields))
        for dtype in (tl.float16, tl.bfloat16):
            for code, nans in cases:
                runtime.launch(_decode, (16,), words, out, code=code, dtype=dtype, nans=nans)
                checked = nans | ~np.isnan(wanted)
                np.testing.assert_array_equal(rig.numbers(out)[checked], wanted[checked])
