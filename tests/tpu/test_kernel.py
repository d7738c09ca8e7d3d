"""The kernel in the interpreter that models DMA and finds races, against the reference back end."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.experimental.pallas import tpu as pltpu
from tpu.rig import (
    ENCODINGS,
    beside,
    case,
    heads,
    layer_cache,
    layer_tables,
    plan_for,
    random_statistics,
)

from octavo.backends.arrays import NUMPY_TYPES, flatten
from octavo.backends.reference import ops
from octavo.backends.reference.cache import Centred, Store
from octavo.backends.tpu import attention, cache, encoding, packing, words, writing
from octavo.backends.tpu.attention_kernel import Walker
from octavo.backends.tpu.layout import Bucket
from octavo.spec.batch import Batch, Segment
from octavo.spec.formats import Encoding, LayerScales
from octavo.spec.layers import LayerSpec

PAGES = 56
# Start and length: decodes in one chunk and in three, and prefills that cross tiles and chunks.
RAGGED = [(0, 1), (70, 1), (21, 19), (31, 1), (0, 5)]


def _stored(format, x):
    store, slots = Store(format, *x.shape), np.arange(len(x))
    store.write(slots, x)
    return store.read(slots)


def _attend(
    name,
    dtype,
    shape,
    window=None,
    spans=RAGGED,
    spoil=None,
    page=16,
    sinks=None,
    other=None,
    causal=True,
    drafts=0,
    **tiles,
):
    """The kernel's outputs and the reference's. Every byte that is not in use is 0xFF."""
    flags = {"dtype": dtype, "kv_cache_dtype": name, "block_size": page, "max_model_len": 12 * page}
    plan = plan_for("tpu-v6e", heads(*shape), **flags)
    plan = replace(plan, tiles=plan.tiles._replace(queries=16, pages=2, **tiles), blocks=PAGES - 1)
    plan = replace(plan, draft_tokens=drafts)
    plan = beside(plan, other) if other else plan
    last, random = plan.config.layers - 1, np.random.default_rng(0)
    (count, kv_heads, size), sides = shape, plan.kv_format.layers[last]
    if sides.fine:  # or no token would be read at 4 bits
        spans, window = [(start and start + 80, n) for start, n in spans], window and window + 64
    spec = plan.config.specs[last]._replace(window=window, causal=causal)

    free, whole, step = random.permutation(np.arange(1, PAGES)).tolist(), [], []
    for start, n in spans:
        tables = [[free.pop() for _ in range(0, start + n, page)] for _ in plan.groups]
        whole.append(Segment(0, start + n, tables))
        step.append(Segment(start, n, [list(each) for each in tables]))
        for group, table in zip(plan.groups, step[-1].block_tables, strict=True):
            group = group if group.fine else group._replace(window=window)
            gone = slice(group.pinned(page), group.first_block(start, page))
            table[gone] = [0] * len(table[gone])
    positions = np.concatenate([np.arange(each.length) for each in whole])
    owners = np.repeat(np.arange(len(whole)), [each.length for each in whole])
    new = positions >= np.array([start for start, _ in spans])[owners]

    rope = plan.config.graph.key_rope(last)
    statistics = random_statistics(spec, rope, random) if sides.k.rotated else None
    static = [tuple(random.uniform(0.5, 2, kv_heads) ** each.static) for each in sides]
    scales = (*map(plan.scales, range(last)), LayerScales(*static))
    plan = replace(plan, kv_scales=scales, key_statistics={last: statistics})
    q = random.normal(size=(len(positions), count, size)).astype(np.float32)
    q[owners == spoil] = np.nan
    flat, written, parts = flatten(Batch([], whole), page, len(plan.groups)), [], []
    # The copy gets other numbers, so that reading a key from the wrong part shows.
    for group, format in enumerate(plan.kv_format.parts([last]).values()):
        k, v = random.normal(size=(2, len(q), kv_heads, size)).astype(np.float32)
        pairs, slots = (
            zip(format, static, strict=True),
            flat.blocks[:, group] * page + positions % page,
        )
        stores = [Store(each, PAGES * page, kv_heads, size, by) for each, by in pairs]
        keys = Centred(stores[0], statistics, rope)
        keys.write(slots, positions, k)
        k = keys.read(slots, positions) if format.k.scaled else k  # so that none is near a tie
        v = _stored(format.v, v) if format.v.scaled else v
        k[owners == spoil] = v[owners == spoil] = np.nan
        keys.write(slots, positions, k)
        stores[1].write(slots, v)
        written.append((k, v))
        parts.append((group, stores))
    own = 0, sinks, parts[1] if sides.fine else None, (statistics, rope)
    expected = ops.attend(spec, q.reshape(len(q), -1), parts[0][1], flat, page, *own)[new]

    poisoned = jax.tree.map(lambda x: np.full(x.shape, -1, x.dtype), cache.shapes(plan))
    rows, _ = packing.pack_tokens(plan, Bucket(len(k), 8), Batch([0] * len(k), whole))
    _, segments = packing.pack_tokens(plan, Bucket(48, 8), Batch([0] * new.sum(), step))
    writes, segments = layer_tables(plan, rows.writes, segments)

    @jax.jit
    def run(stores, q, written, segments):
        for part, runs, (k, v) in zip(layer_cache(plan, None).parts, writes, written, strict=True):
            part = part._replace(stores=stores, fine=None)
            stores = writing.write(part, [runs], rows.positions, k, v).stores
        return attention.attend(plan, q, layer_cache(plan, stores), segments, spec, sinks)

    padded = np.pad(q[new], ((0, 48 - new.sum()), (0, 0), (0, 0)))
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(detect_races=True)):
        out = np.asarray(run(poisoned, padded, written, segments), np.float32).reshape(48, -1)
    assert not interpret_pallas_call.races.races_found
    assert not out[new.sum() :].any()
    return out[: new.sum()], expected


def _tolerance(dtype):
    """In bfloat16 the operands and the output are each rounded to 8 bits, and values reach 4."""
    return 4 * 2**-7 if dtype == "bfloat16" else 1e-5


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        case("k=bfloat16,v=fp8_per_token_head", "float32", quick=True),
        case("k=fp8_e5m2,v=int4", "bfloat16", quick=True),
        case("k=int8,v=bfloat16", "bfloat16", quick=False),
        # With the other tests, each format holds keys and holds values.
        case("float32", "float32", quick=False),
        case("int8", "float32", quick=False),
    ],
)
def test_every_format_matches_the_reference_on_a_ragged_batch(name, dtype):
    out, expected = _attend(name, dtype, (6, 2, 64))
    np.testing.assert_allclose(out, expected, rtol=0, atol=_tolerance(dtype))


@pytest.mark.parametrize(
    ("shape", "window", "name"),
    [
        case((3, 3, 80), 7, "k=int4,v=int8", quick=True),
        case((2, 1, 64), 7, "float16", quick=True),
        case((7, 1, 192), 40, "k=fp8_per_token_head,v=fp8_e4m3", quick=True),
        case((4, 1, 128), 1, "k=float16,v=bfloat16", quick=False),
        case((4, 2, 128), None, "int4", quick=False),
        case((2, 2, 256), None, "k=fp8_e4m3,v=int4", quick=False),
        case((2, 2, 256), 20, "k=float32,v=fp8_e5m2", quick=False),
        case((20, 1, 100), 33, "k=int8,v=int4", quick=False),
        case((3, 3, 48), None, "k=int4,v=float16", quick=False),
    ],
)
def test_head_shapes_and_windows_match_the_reference(shape, window, name):
    out, expected = _attend(name, "float32", shape, window, heads=1)
    np.testing.assert_allclose(out, expected, rtol=0, atol=_tolerance("float32"))


@pytest.mark.parametrize(
    ("shape", "other", "name", "tile"),
    [
        case((6, 2, 512), (1, 256), "k=int8,v=int4", 1, quick=False),  # a head is two slabs
        case((4, 4, 256), (1, 512), "fp8_per_token_head", 1, quick=False),  # a slab is two heads
        case((6, 6, 64), (4, 64), "k=bfloat16,v=int4", 3, quick=False),  # a tile ends in a slab
        *[case((2, 1, 512), (1, 256), name, 1, quick=name == "float32") for name in ENCODINGS],
    ],
)
def test_sinks_and_heads_of_512_beside_other_heads_match_the_reference(shape, other, name, tile):
    sinks = np.linspace(5, -3, shape[0], dtype=np.float32)
    other = LayerSpec(other[0], *other, 1.0)
    spans = [(40, 1), (14, 3)]
    out, expected = _attend(name, "float32", shape, 20, spans, sinks=sinks, other=other, heads=tile)
    np.testing.assert_allclose(out, expected, rtol=0, atol=_tolerance("float32"))


@pytest.mark.parametrize(
    ("page", "shape", "name"),
    [
        case(256, (3, 3, 64), "k=int8,v=int4", quick=False),
        case(128, (4, 4, 128), "k=int4,v=fp8_per_token_head", quick=False),
        case(64, (5, 5, 64), "k=bfloat16,v=int8", quick=False),
    ],
)
def test_large_pages_match_the_reference(page, shape, name):
    out, expected = _attend(
        name, "float32", shape, spans=[(2 * page + 37, 1), (page - 6, 9)], page=page
    )
    np.testing.assert_allclose(out, expected, rtol=0, atol=_tolerance("float32"))


@pytest.mark.parametrize(
    "name", [case("float16", quick=True), case("int8", quick=False), case("int4", quick=False)]
)
def test_a_sequence_of_nans_harms_no_other_in_its_tile(name):
    spans = [(3, 1), (0, 4), (9, 2)]
    out, expected = _attend(name, "float32", (2, 1, 64), spans=spans, spoil=1)
    assert np.isnan(out[1:5]).all()
    np.testing.assert_allclose(out, expected, rtol=0, atol=_tolerance("float32"))


@pytest.mark.exhaustive
def test_the_interpreter_notices_a_missing_wait(monkeypatch):
    fetch = Walker.fetch
    monkeypatch.setattr(Walker, "fetch", lambda *place, wait: None if wait else fetch(*place, wait))
    try:
        out, expected = _attend("float32", "float32", (1, 1, 64), spans=[(3, 1)])
    except (AssertionError, jax.errors.JaxRuntimeError):
        pltpu.reset_tpu_interpret_mode_state()
    else:
        assert not np.allclose(out, expected, atol=1e-2)


def _awkward_vectors():
    random = np.random.default_rng(1)
    x = random.normal(size=(256, 2, 64)) * 10.0 ** random.integers(-7, 6, (256, 2, 1))
    x[0, 0, :6], x[1] = [-1e5, 449, 6e4, 1e-30, 1.0625, 1.0625 + 2**-20], 0
    return x.astype(np.float32)


_encode = jax.jit(encoding.encode, static_argnums=0)


@pytest.mark.parametrize("format", [each for each in map(Encoding, ENCODINGS) if not each.rotated])
def test_writes_saturate_and_round_as_the_reference_does(format):
    x = _awkward_vectors()
    store = Store(format, *x.shape)
    store.write(np.arange(len(x)), x)
    codes, scales = _encode(format, x)
    bits = store.codes.view(f"u{store.codes.itemsize}")
    np.testing.assert_array_equal(np.asarray(codes).view(np.uint32), bits)
    if format.scaled:
        np.testing.assert_array_equal(scales, store.scales.view(np.uint16))


@pytest.mark.parametrize("format", [Encoding.INT8, Encoding.INT4])
def test_rotated_writes_differ_from_the_references_only_at_ties(format):
    """The order of a sum may tip a tie, which changes the error only by a scale's rounding."""
    x, shift = _awkward_vectors(), 32 - format.bits
    store, (codes, scales) = Store(format, *x.shape), _encode(format, x)
    store.codes[:] = codes << shift >> shift
    store.scales[:] = np.array(scales, np.uint16).view(store.scales.dtype)
    got, wanted = store.read(np.arange(len(x))), _stored(format, x)
    assert (got == wanted).all(axis=-1).mean() > 0.997
    errors = [np.linalg.norm(each - x, axis=-1) for each in (got, wanted)]
    np.testing.assert_allclose(*errors, rtol=2**-8)


@pytest.mark.parametrize("format", [Encoding.FLOAT16, Encoding.E4M3, Encoding.E2M1])
def test_every_small_float_but_infinity_is_decoded_from_its_bits(format):
    dtype = NUMPY_TYPES[format]
    bits = np.arange(2**format.bits).astype(f"u{dtype.itemsize}")
    bits = bits[~np.isinf(bits.view(dtype))]
    decoded = jax.jit(lambda x: words.field(x, 0, format))(bits.astype(np.int32))
    np.testing.assert_array_equal(decoded, bits.view(dtype).astype(np.float32))


@pytest.mark.parametrize("window", [case(each, quick=False) for each in (None, 2, 19)])
def test_an_encoder_sees_ahead_across_tiles_and_chunks(window):
    spans = [(0, 3), (0, 1), (0, 41), (0, 2)]
    got, wanted = _attend("k=float32,v=int8", "float32", (4, 2, 64), window, spans, causal=False)
    np.testing.assert_allclose(got, wanted, atol=_tolerance("float32"), equal_nan=False)


@pytest.mark.exhaustive
def test_drafts_take_the_few_rows_of_a_decode():
    spans = [(70, 3), (31, 4), (0, 1), (14, 4), (5, 2), (62, 4), (21, 19), (9, 4)]
    got, wanted = _attend("float32", "float32", (7, 1, 64), spans=spans, drafts=3)
    np.testing.assert_allclose(got, wanted, atol=_tolerance("float32"), equal_nan=False)
