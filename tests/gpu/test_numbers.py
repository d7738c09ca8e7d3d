"""FP8 against ml_dtypes, bit for bit: in software and, on a GPU that has them, by instruction."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from gpu import rig

from octavo.backends.arrays import NUMPY_TYPES
from octavo.backends.gpu.kernels.numbers import Code, decode, encode
from octavo.spec.formats import Encoding

FP8 = [Encoding.E4M3, Encoding.E4M3FNUZ, Encoding.E5M2]


@triton.jit
def _convert(x, out, code: tl.constexpr, dtype: tl.constexpr, size: tl.constexpr):
    index = tl.arange(0, size)
    if dtype is None:
        tl.store(out + index, encode(tl.load(x + index), code))
    else:
        tl.store(out + index, decode(tl.load(x + index), code, dtype).to(tl.float32))


def convert(x, encoding, native, dtype=None):
    plan = rig.plan_for(rig.config())
    code, runtime = Code.of(encoding, plan.device), rig.runtime_for(plan)
    if native and not (rig.PRESENT and code.native):
        pytest.skip("needs a GPU with that instruction")
    size = triton.next_power_of_2(len(x))
    with runtime.active():
        [there] = runtime.upload([np.resize(x, size)])
        out = runtime.empty(size, dtype=torch.uint8 if dtype is None else torch.float32)
        code = code if native else replace(code, native=None, rounds=False)
        runtime.launch(_convert, (1,), there, out, code=code, dtype=dtype, size=size)
    return out.cpu().numpy()[: len(x)]


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("encoding", FP8, ids=str)
def test_every_code_decodes_exactly(encoding, native):
    codes = np.arange(256, dtype=np.uint8)
    wanted = codes.view(NUMPY_TYPES[encoding]).astype(np.float32)
    for dtype in (tl.float32, tl.float16, tl.bfloat16):
        got = convert(codes, encoding, native, dtype)
        assert (np.isnan(got) == np.isnan(wanted)).all()
        assert (got.view(np.int32) == wanted.view(np.int32))[~np.isnan(wanted)].all()


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("encoding", FP8, ids=str)
def test_encoding_at_and_beside_every_rounding_boundary(encoding, native):
    dtype = NUMPY_TYPES[encoding]
    values = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
    values = np.unique(values[np.isfinite(values)])
    edges = np.concatenate([values, (values[1:] + values[:-1]) / 2])
    far = np.array([0, 1e-45, 1e-30, 464, 465, 61440, 1e5, 3e38, np.inf], np.float32)
    beside = [np.nextafter(edges, np.float32(side)) for side in (-np.inf, np.inf)]
    x = np.concatenate([edges, *beside, far, -far, [np.float32("nan")]])
    limit = float(ml_dtypes.finfo(dtype).max)
    got = convert(x, encoding, native)
    assert (got[:-1] == x[:-1].clip(-limit, limit).astype(dtype).view(np.uint8)).all()
    assert np.isnan(got[-1:].view(dtype).astype(np.float32))


@pytest.mark.parametrize("dtype", [tl.float32, tl.float16, tl.bfloat16], ids=str)
def test_every_integer_decodes_exactly(dtype):
    codes = np.arange(256, dtype=np.uint8)
    assert (convert(codes, Encoding.INT8, False, dtype) == codes.view(np.int8)).all()
    assert (convert(codes[:16], Encoding.INT4, False, dtype) == np.arange(-8, 8)).all()
