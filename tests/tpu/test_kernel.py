"""The kernel in the interpreter that models DMA and finds races, against the reference back end."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.experimental.pallas import tpu as pltpu
from support import FORMATS
from tpu.rig import case, heads, plan_for

from octavo.backends.arrays import NUMPY_TYPES
from octavo.backends.reference.cache import Store
from octavo.backends.reference.ops import ReferenceOps
from octavo.backends.tpu import attention, cache, packing
from octavo.backends.tpu.layout import Bucket
from octavo.spec.batch import Batch, Segment
from octavo.spec.formats import Encoding

PAGES = 24
# Start and length: decodes in one chunk and in three, and prefills that cross tiles and chunks.
RAGGED = [(0, 1), (70, 1), (21, 19), (31, 1), (0, 5)]


def _attend(name, dtype, shape, window=None, spans=RAGGED, spoil=None, page=16, **tiles):
    """The kernel's outputs and the reference's. Every byte that is not in use is 0xFF."""
    flags = {"dtype": dtype, "kv_cache_dtype": name, "block_size": page, "max_model_len": 6 * page}
    plan = plan_for("tpu-v6e", heads(*shape), **flags)
    plan = replace(plan, tiles=plan.tiles._replace(queries=16, pages=2, **tiles))
    (count, kv_heads, size), encoding, random = shape, Encoding(name), np.random.default_rng(0)
    free = random.permutation(np.arange(1, PAGES)).tolist()
    tables = [[free.pop() for _ in range(0, start + n, page)] for start, n in spans]
    whole = [Segment(0, start + n, table) for (start, n), table in zip(spans, tables, strict=True)]
    step = [Segment(*span, table) for span, table in zip(spans, tables, strict=True)]
    positions = np.concatenate([np.arange(each.length) for each in whole])
    owners = np.repeat(np.arange(len(whole)), [each.length for each in whole])
    new = positions >= np.array([start for start, _ in spans])[owners]
    qkv = random.normal(size=(len(positions), count + 2 * kv_heads, size)).astype(np.float32)
    qkv[:, :count] = qkv[:, :count].astype(NUMPY_TYPES[Encoding.BFLOAT16])
    qkv[owners == spoil] = np.nan

    stores = tuple(Store(encoding, PAGES * page, kv_heads, size) for _ in "kv")
    oracle = ReferenceOps(replace(plan.config, rotary=None), page, Batch(segments=whole))
    expected = oracle.attend(qkv.reshape(len(qkv), -1), stores, size**-0.5, window)[0][new]

    q, k, v = np.split(qkv, [count, count + kv_heads], axis=1)
    pages = jax.tree.map(
        lambda x: np.full(x.size * x.dtype.itemsize, 0xFF, np.uint8).view(x.dtype).reshape(x.shape),
        cache.shapes(encoding, 2 * PAGES, page, kv_heads, size),
    )
    blocks = np.array([tables[s][at // page] for s, at in zip(owners, positions, strict=True)])
    _, segments = packing.pack_tokens(plan, Bucket(48, 8), Batch([0] * new.sum(), step))

    @jax.jit
    def run(pages, q, k, v, segments):
        pages = cache.write(pages, PAGES + blocks, positions % page, k, v)
        return attention.attend(
            plan, q, pages, segments, jax.numpy.int32(PAGES), size**-0.5, window
        )

    padded = np.pad(q[new], ((0, 48 - new.sum()), (0, 0), (0, 0)))
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(detect_races=True)):
        out = np.asarray(run(pages, padded, k, v, segments), np.float32).reshape(48, -1)
    assert not interpret_pallas_call.races.races_found
    assert not out[new.sum() :].any()
    return out[: new.sum()], expected


def _tolerance(dtype):
    """In bfloat16 the weights and the output are each rounded to 8 bits, and values reach 4."""
    return 4 * 2**-7 if dtype == "bfloat16" else 1e-5


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        case(name, dtype, quick=dtype == "float32" or name == "fp8_e5m2")
        for name in FORMATS
        for dtype in ("float32", "bfloat16")
    ],
)
def test_every_format_matches_the_reference_on_a_ragged_batch(name, dtype):
    out, expected = _attend(name, dtype, (6, 2, 64))
    np.testing.assert_allclose(out, expected, rtol=0, atol=_tolerance(dtype))


@pytest.mark.parametrize(
    ("shape", "window", "name"),
    [
        case((3, 3, 80), 7, "int8", quick=True),
        case((7, 1, 192), 40, "fp8_e4m3", quick=True),
        *(
            case(shape, window, name, quick=False)
            for shape, window in (((4, 1, 128), 1), ((2, 2, 256), None), ((20, 1, 100), 33))
            for name in FORMATS
        ),
    ],
)
def test_head_shapes_and_windows_match_the_reference(shape, window, name):
    out, expected = _attend(name, "float32", shape, window, heads=1)
    np.testing.assert_allclose(out, expected, rtol=0, atol=_tolerance("float32"))


@pytest.mark.exhaustive
def test_pages_with_several_rows_of_scales_match_the_reference():
    out, expected = _attend("int8", "float32", (2, 2, 64), spans=[(700, 1), (250, 9)], page=256)
    np.testing.assert_allclose(out, expected, rtol=0, atol=_tolerance("float32"))


def test_a_sequence_of_nans_harms_no_other_in_its_tile():
    spans = [(3, 1), (0, 4), (9, 2)]
    out, expected = _attend("float16", "float32", (2, 1, 64), spans=spans, spoil=1)
    assert np.isnan(out[1:5]).all()
    np.testing.assert_allclose(out, expected, rtol=0, atol=_tolerance("float32"))


@pytest.mark.exhaustive
def test_the_interpreter_notices_a_missing_wait(monkeypatch):
    fetch = attention._Program.fetch
    monkeypatch.setattr(
        attention._Program, "fetch", lambda *place, wait: None if wait else fetch(*place, wait)
    )
    try:
        out, expected = _attend("float32", "float32", (1, 1, 64), spans=[(3, 1)])
    except (AssertionError, jax.errors.JaxRuntimeError):
        pltpu.reset_tpu_interpret_mode_state()
    else:
        assert not np.allclose(out, expected, atol=1e-2)


@pytest.mark.parametrize("name", FORMATS)
def test_writes_saturate_and_round_as_the_reference_does(name):
    encoding, random = Encoding(name), np.random.default_rng(1)
    x = random.normal(size=(16, 8, 64)) * 10.0 ** random.integers(-7, 6, (16, 8, 1))
    x[0, 0, :6], x[1] = [-1e5, 449, 6e4, 1e-30, 1.0625, 1.0625 + 2**-20], 0
    x, slots = x.astype(np.float32), np.arange(16)
    store = Store(encoding, 16, 8, 64)
    store.write(slots, x)
    empty = jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), cache.shapes(encoding, 1, 16, 4, 64))
    written = jax.jit(cache.write)(empty, 0 * slots, slots, x[:, ::2], x[:, 1::2])
    assert written.encoding is encoding
    assert np.asarray(written.codes).tobytes() == store.codes.tobytes()
    if encoding.scaled:
        np.testing.assert_allclose(written.scales[0, :, :16].T, store.scales[..., 0], rtol=2**-23)


def test_every_finite_float16_is_decoded_from_its_bits():
    bits = np.arange(2**16, dtype=np.uint16)
    bits = bits[~np.isinf(bits.view(np.float16))]
    decoded = jax.jit(cache.decode, static_argnums=1)(bits, np.float32)
    np.testing.assert_array_equal(decoded, bits.view(np.float16).astype(np.float32))
