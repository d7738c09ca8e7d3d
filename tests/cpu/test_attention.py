import itertools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FORMATS

from octavo.backends.arrays import NUMPY_TYPES, flatten
from octavo.backends.reference import ops
from octavo.backends.reference.cache import Store
from octavo.backends.reference.rope import rope
from octavo.spec.batch import Batch, Segment
from octavo.spec.formats import Encoding, KeyStatistics, cache_sides
from octavo.spec.layers import LayerSpec
from octavo.spec.ops import Rope


def parts(format):
    """With any 8-bit copy."""
    return list(dict.fromkeys([format, format.replace("int4", "int8")]))


class Centring:
    def __init__(self, kv_heads, size, interleaved):
        rng = np.random.default_rng(2)
        self.mean = rng.normal(size=(kv_heads, size)).astype("f")
        self.balance = rng.uniform(0.7, 1.4, self.mean.shape).astype("f")
        self.rope = Rope(size, tuple(0.3 ** np.arange(size // 3)), 1.0, interleaved)
        self.statistics = KeyStatistics(self.mean.tobytes(), self.balance.tobytes())

    def undo(self, qkv):
        """Rows whose keys are stored as those of these would be without it."""
        qkv, (count, width) = qkv.copy(), (len(qkv), self.mean.size)
        means = np.tile(self.mean.ravel(), (count, 1))
        keys = qkv[:, -2 * width : -width]
        keys[:] = keys / self.balance.ravel() + rope(self.rope, np.arange(count) // 64 * 64, means)
        return qkv

    def apply(self, r, cache):
        angles = np.float32(np.arange(0, 600, 64))[:, None] * np.float32(self.rope.frequencies)
        rows, _ = r.rows(np.hstack([np.cos(angles), np.sin(angles)]))
        padding = (0, 0), (0, 0), (0, -self.mean.shape[1] % 16)
        both = np.pad([self.mean, self.balance], padding)
        both[1][both[1] == 0] = 1
        cache.centre(both.ravel(), rows, self.rope.interleaved)


def attend(
    r,
    format,
    shape,
    qkv,
    tables,
    chunk,
    window=None,
    block_size=16,
    scales=None,
    centring=None,
    refined=True,
):
    """Feeds each sequence's rows through a poisoned cache, `chunk` of them a step."""
    heads, kv_heads, size = shape
    total, width = sum(map(len, qkv)), heads * size
    sizes = 1 + max(map(max, tables)), block_size, kv_heads, size, scales
    cache, *fine = (r.cache(each, *sizes) for each in parts(format))
    if fine and refined:
        cache.refine(*fine)
    if centring:
        centring.apply(r, cache)
    rows, staged = r.rows(np.concatenate(qkv))
    out = r.operand(total, width)
    r.program.attend(rows, cache, size**-0.5, window, None, None, 0.0, None, False, out)
    seen, results = r.watch(out, total), [[] for _ in qkv]
    for start in range(0, max(map(len, qkv)), chunk):
        live = [(i, x[start : start + chunk]) for i, x in enumerate(qkv) if len(x) > start]
        inputs = np.concatenate([x for _, x in live])
        staged[: len(inputs)] = inputs
        r.program.run([0] * len(inputs), [Segment(start, len(x), [tables[i]]) for i, x in live], [])
        pieces = np.split(seen[: len(inputs)].copy(), np.cumsum([len(x) for _, x in live]))
        for (i, _), part in zip(live, pieces, strict=False):
            results[i].append(part)
    return np.concatenate([part for pieces in results for part in pieces])


def off_the_boundaries(qkv, format, shape, scales):
    """A Hadamard transform's last bit depends on the order of its sums, and could tip a value into
    another code. So tokens whose codes a nudge would change are replaced by one that is safe."""
    heads, kv_heads, size = shape
    sides = np.split(qkv[:, heads * size :].reshape(len(qkv), -1, size), 2, axis=1)
    safe, rng, slots = np.ones(len(qkv), bool), np.random.default_rng(1), np.arange(len(qkv))
    named = (zip(cache_sides(each), sides, scales, strict=True) for each in parts(format))
    for name, x, static in itertools.chain(*named):
        stores = [Store(Encoding(name), len(x), kv_heads, size, static) for _ in range(9)]
        # Two of int4's scales can tie within float32, and it takes more to tip that.
        nudge = 5e-5 if name == "int4" else 2e-6
        for index, store in enumerate(stores if Encoding(name).rotated else []):
            store.write(slots, x + np.float32(bool(index) * rng.normal(0, nudge, x.shape)))
            safe &= (store.codes == stores[0].codes).all((1, 2))
            safe &= (store.scales == stores[0].scales).all((1, 2))
    return np.where(safe[:, None], qkv, qkv[safe.argmax()])


def reference(format, shape, qkv, tables, window, block_size, scales, centring):
    heads, kv_heads, size = shape
    spec = LayerSpec(heads, kv_heads, size, size**-0.5, window)
    batch = Batch([], [Segment(0, len(x), [table]) for x, table in zip(qkv, tables, strict=True)])
    slots = (1 + max(map(max, tables))) * block_size
    cache, *fine = (
        [
            Store(Encoding(name), slots, kv_heads, size, static)
            for name, static in zip(cache_sides(each), scales, strict=True)
        ]
        for each in parts(format)
    )
    return ops.attend(
        *(spec, np.concatenate(qkv), cache, flatten(batch, block_size, 1), block_size),
        fine=(0, *fine) if fine else None,
        centring=(centring.statistics, centring.rope) if centring else (None, None),
    )


@pytest.mark.parametrize("format", [*FORMATS, "k=int8,v=int4", "k=int4,v=float16"])
@settings(max_examples=12)
@given(
    dtype=st.sampled_from(["float32", "bfloat16"]),
    group=st.sampled_from([3, 1, 4, 7, 13]),
    kv_heads=st.sampled_from([2, 1]),
    size=st.sampled_from([22, 5, 64, 80]),
    lengths=st.lists(
        st.sampled_from([530, 1, 5, 16, 33, 257]), min_size=1, max_size=3, unique=True
    ),
    window=st.sampled_from([None, 1, 20, 300]),
    block_size=st.sampled_from([16, 48]),
    chunk=st.sampled_from([1, 2, 23]),
    interleaved=st.sampled_from([False, True, None]),  # None for keys that are not centred
)
def test_ragged_batches_match_the_reference_however_they_are_cut(
    rig, format, dtype, group, kv_heads, size, lengths, window, block_size, chunk, interleaved
):
    rng, shape = np.random.default_rng(0), (group * kv_heads, kv_heads, size)
    qkv = [rng.normal(size=(n, (group + 2) * kv_heads * size)).astype("f") for n in lengths]
    free = iter(rng.permutation(90).tolist())
    tables = [[next(free) for _ in range(-(-n // block_size))] for n in lengths]
    settings = (window, block_size, [(0.3, 2.0)[:kv_heads], (0.05, 0.7)[:kv_heads]])
    qkv = [off_the_boundaries(x, format, shape, settings[-1]) for x in qkv]
    centred = interleaved is not None and Encoding(cache_sides(format)[0]).rotated
    centring = Centring(kv_heads, size, interleaved) if centred else None
    qkv, settings = list(map(centring.undo, qkv)) if centring else qkv, (*settings, centring)
    whole = attend(rig(dtype), format, shape, qkv, tables, 1000, *settings)
    expected = reference(format, shape, qkv, tables, *settings)
    # bfloat16 rounds the queries, the weights and the result to 8 bits each.
    np.testing.assert_allclose(whole, expected, atol=3e-2 if dtype == "bfloat16" else 1e-5)
    pieces = attend(rig(dtype, threads=3), format, shape, qkv, tables, chunk, *settings)
    np.testing.assert_array_equal(pieces, whole)


def round_trip(r, format, values):
    """A sequence's first token attends only to itself, so the result is its stored value."""
    size = values.shape[1]
    qkv = [np.concatenate([np.ones(size), row, row])[None] for row in values]
    return attend(r, format, (1, 1, size), qkv, [[i] for i in range(len(qkv))], 1, refined=False)


@pytest.mark.parametrize(
    ("dtype", "format"),
    [("float32", each) for each in FORMATS[1:5]]
    + [("bfloat16", each) for each in ("bfloat16", "fp8_e4m3", "fp8_e5m2")],
)
def test_conversion_equals_ml_dtypes_at_every_code_and_boundary(rig, dtype, format):
    kind = NUMPY_TYPES[Encoding(format)]
    largest = float(ml_dtypes.finfo(kind).max)
    with np.errstate(invalid="ignore"):
        codes = np.arange(2 ** (8 * kind.itemsize - 1)).astype(f"u{kind.itemsize}").view(kind)
        exact = codes.astype(np.float32)
        # Leaves out the ends of bfloat16, where the scores overflow or sums are flushed to zero.
        exact = exact[(exact == 0) | ((exact > 1e-37) & (exact < 1e35))]
    ties = (exact[1:] + exact[:-1]) / 2
    near = [np.nextafter(ties, np.float32(side)) for side in (0, np.inf)]
    values = np.concatenate([exact, ties, *near, np.float32([449, 464, 6e4, 7e4, 1e30, 1e-30])])
    values = np.concatenate([values, -values])
    values = np.pad(values, (0, -len(values) % 64)).reshape(-1, 64)
    expected = values.clip(-largest, largest).astype(kind).astype(np.float32)
    np.testing.assert_array_equal(round_trip(rig(dtype), format, values), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("format", FORMATS)
def test_extreme_vectors_stay_finite_and_zeros_stay_zeros(rig, dtype, format):
    values = np.zeros((9, 20), np.float32)
    values[:4] = np.float32([-1e5, 449, 6e4, 1e-30])[:, None]
    values[4:8, 3] = values[:4, 0]
    result = round_trip(rig(dtype), format, values)
    assert np.isfinite(result).all()
    assert not result[-1].any()
    assert Encoding(format).rotated or not result[values == 0].any()
    store = Store(Encoding(format), 9, 1, 20)
    store.write(np.arange(9), values[:, None])
    expected = store.read(np.arange(9))[:, 0]
    size = np.abs(expected).max(1, keepdims=True) if Encoding(format).rotated else np.abs(expected)
    assert (np.abs(result - expected) <= 2**-7 * size).all()


@pytest.mark.parametrize("format", FORMATS[-3:])
def test_a_scaled_format_does_not_hide_nan(rig, format):
    values = np.ones((2, 3 * 20), np.float32)
    values[1, 45] = np.nan
    result = attend(rig(), format, (1, 1, 20), list(values[:, None]), [[0], [1]], 1)
    assert np.isfinite(result).all(axis=1).tolist() == [True, False]
