"""The kernels that write the cache and attend to it, against the reference back end."""

import numpy as np
import pytest
from gpu import rig
from gpu.layer import Layer

from octavo.backends.gpu.cache import QKTransform
from octavo.spec.batch import Batch, Segment
from octavo.spec.formats import LayerScales

exhaustive = pytest.mark.exhaustive


@pytest.mark.parametrize("format", rig.FORMATS)
def test_every_format_on_ragged_batches_in_poisoned_blocks(format):
    Layer(format, size=64, dtype="bfloat16").check()


@pytest.mark.parametrize("format", ["k=fp8_per_token_head,v=fp8", "k=int4,v=int8"])
def test_conversion_in_software_to_float32s_precision(format):
    Layer(format, "w7900", size=64).check()


@exhaustive
@pytest.mark.parametrize("format", [*rig.FORMATS, "fp8"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("chip", ["t4", "h100", "mi300x"])
def test_every_format_with_every_dtype(format, dtype, chip):
    Layer(format, chip, size=128, group=4, dtype=dtype).check([(70, 5), (1, 20), (1, 1)])


@pytest.mark.parametrize(
    ("size", "group", "format"),
    [(25, 1, "int4"), (25, 1, "fp8"), (80, 7, "int4"), (100, 3, "k=int8,v=int4"), (48, 20, "int8")],
)
def test_awkward_heads(size, group, format):
    Layer(format, size=size, group=group, dtype="float16").check([(9, 1), (1, 3)])


@exhaustive
@pytest.mark.parametrize("format", rig.FORMATS)
@pytest.mark.parametrize(("size", "group"), [(48, 1), (80, 3), (96, 7), (100, 3), (256, 1)])
def test_awkward_heads_in_every_format(size, group, format):
    Layer(format, size=size, group=group, dtype="bfloat16").check()


@pytest.mark.parametrize(("chip", "format"), [("mi300x", "fp8"), ("a100", "fp8_e5m2")])
def test_static_scales_apply_to_each_head(chip, format):
    Layer(format, chip, scales=LayerScales((0.05, 0.004), (3.0, 0.02))).check([(9, 1), (1, 3)])


@pytest.mark.parametrize(
    ("window", "block_size"), [(None, 48), pytest.param(7, 16, marks=exhaustive), (140, 16)]
)
def test_long_contexts_are_split_and_windows_slide(window, block_size):
    layer = Layer(
        "fp8", group=1, dtype="bfloat16", processors=132, block_size=block_size, window=window
    )
    *_, decodes = rig.conversation(layer.plan, (300, 3), (1, 1))
    [work] = layer.packer.pack(decodes).work.values()
    assert work.decodes[:, 2].tolist() == [{None: 3, 7: 1, 140: 2}[window], 1]
    layer.check([(300, 3), (1, 1)])


@pytest.mark.parametrize("format", rig.FORMATS)
def test_extreme_vectors_give_finite_results_and_zeros_stay(format):
    layer = Layer(format, group=1, dtype="bfloat16")
    sizes = np.array([0, 1e-30, -1e5, 449, 6e4, 1], np.float32)
    qkv = sizes[:, None] * np.random.default_rng(0).choice([1, 1, 0.5], (6, 6 * 32))
    prefill, decode = rig.conversation(layer.plan, (5,), (1,))
    got, _ = layer.step(prefill, qkv[:5].astype(np.float32))
    assert np.isfinite(got).all()
    assert not got[0].any()
    assert np.isfinite(layer.step(decode, qkv[5:].astype(np.float32))[0]).all()


@pytest.mark.parametrize("format", ["fp8", "int8", "int4", "fp8_per_token_head"])
def test_a_nan_spoils_its_own_sequence_only(format):
    layer = Layer(format, "a100", group=1, dtype="bfloat16")
    qkv = np.ones((3, 6 * 32), np.float32)
    qkv[0, 2 * 32], qkv[1, -1] = np.nan, np.nan  # a key and a value
    got, _ = layer.step(*rig.conversation(layer.plan, (1, 1, 1)), qkv)
    assert np.isnan(got).any(axis=1).tolist() == [True, True, False]


@pytest.mark.skipif(not rig.PRESENT, reason="takes 9 GiB of a GPU")
def test_blocks_beyond_four_gigabytes():
    layer = Layer("fp8", size=128, group=1, num_gpu_blocks_override=2**20 + 99, dtype="float16")
    qkv = np.random.default_rng(0).normal(size=(20, 6 * 128)).astype(np.float32)
    near, far = ([Segment(0, 20, [[first, first + 1]])] for first in (1, 2**20 + 50))
    wanted, _ = layer.step(Batch([0] * 20, near), qkv)
    k_codes, _, v_codes, _ = layer.cache.own.arrays
    k_codes[:81], v_codes[:81] = 0xFF, 0xFF
    step = layer.packer.pack(Batch([0] * 20, far)).upload(layer.runtime)
    queries = layer.cache.write(step, *layer.runtime.upload([qkv]), QKTransform())
    assert (rig.numbers(layer.cache.attend(step, queries)) == wanted).all()
    assert (k_codes[:81] == 0xFF).all()
