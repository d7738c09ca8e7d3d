"""Writes by page and by token, against a cache that plain loops fill one token at a time."""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tpu.rig import ENCODINGS, beside, case, heads, layer_cache, plan_for

from octavo.backends.tpu import cache, packing, writing
from octavo.backends.tpu.layout import Bucket
from octavo.spec.batch import Batch, Segment
from octavo.spec.cache import CacheGroup
from octavo.spec.layers import LayerSpec

BLOCKS = 24


def _batch(spans, page, tokens, random, groups=1):
    """As many of the spans as fit. Only the blocks that are written to are real."""
    free, segments = random.permutation(np.arange(1, 2 * tokens if groups > 1 else BLOCKS)), []
    for start, length in spans:
        if length := min(length, tokens):
            count = groups * ((start + length - 1) // page - start // page + 1)
            own, free, tokens = free[:count].reshape(groups, -1), free[count:], tokens - length
            segments.append(Segment(start, length, [[0] * (start // page) + [*t] for t in own]))
    return Batch([0] * sum(each.length for each in segments), segments)


def _slots(batch, page, group=0):
    """Each row's block and offset."""
    return [
        (each.block_tables[group][at // page], at % page)
        for each in batch.segments
        for at in range(each.start, each.start + each.length)
    ]


def _spans(page):
    lengths = st.sampled_from([1, 2, page, page + 2]) | st.integers(1, 3 * page)
    starts = st.sampled_from([0, page - 1, page]) | st.integers(0, 2 * page)
    return st.lists(st.tuples(starts, lengths), min_size=1, max_size=4)


@given(_spans(16), st.sampled_from([16, 32, 128]))
@example([(15, 2)] * 3 + [(15, 26)], 32)  # each segment starts and ends within a page
def test_runs_cover_each_token_once_and_only_decodes_are_scattered(spans, tokens):
    plan = replace(_plan("float32", 1, 64, 16), groups=(CacheGroup(None, ()),) * 2)
    batch = _batch(spans, 16, tokens, np.random.default_rng(0), groups=2)
    writes = packing.pack_tokens(plan, Bucket(tokens, 4), batch)[0].writes
    for group in range(2):
        runs = [run for each in writes if each is not None for run in each[group].T]
        found = [(row + i, (block, at + i)) for row, at, n, block in runs for i in range(n)]
        assert sorted(found) == list(enumerate(_slots(batch, 16, group)))
        assert all(block == 0 for _, _, n, block in runs if n == 0)
    decodes = sum(each.length == 1 for each in batch.segments)
    assert writes.singles[0, 2].sum() == (decodes if tokens > 16 else len(batch.tokens))


@functools.cache
def _plan(name, kv_heads, size, page):
    flags = {"kv_cache_dtype": name, "block_size": page, "max_model_len": 6 * page}
    return replace(plan_for("tpu-v6e", heads(kv_heads, kv_heads, size), **flags), blocks=BLOCKS - 1)


def _writer(plan):
    """To the layer's own pages alone. With `int4`, its `int8` side is folded as a copy is."""

    def write(stores, writes, k, v):
        held = layer_cache(plan, stores)._replace(fine=None, centring=None)
        return writing.write(held, [jax.tree.map(lambda x: x[0], writes)], None, k, v).stores

    return jax.jit(write, donate_argnums=0)


def _encode(encoding, x):
    """Stands in for the rounding, which `test_kernel.py` covers, with bits of the numbers."""
    bits = x.view(np.uint32)
    scales = (bits[..., : encoding.groups(x.shape[-1])] >> 8 & 0xFFFF).view(np.int32)
    return (bits & np.uint32(2**encoding.bits - 1)).view(np.int32), scales if scales.size else None


def _own(store, page, place, side, block):
    """Views of a page's slabs and tiles."""
    slab, slabs, tile, tiles = (each[side] for each in place)
    scales = (
        None if store.scales is None else store.scales[block * tiles + tile :][: page.scales[0]]
    )
    return cache.Store(store.codes[block * slabs + slab :][: page.codes[0]], scales)


def _put(own, page, offset, codes, scales):
    """One token's [head, channel] codes and [head, group] scales, as `Page` words it."""
    bits, width = page.encoding.bits, -(-page.head_size // 64) * 64
    fold, token = divmod(offset, page.tokens // page.fold)
    row, shift = divmod(token * bits, 32)
    lanes = own.codes[:, row].copy()
    words = lanes.view(np.uint32).reshape(page.heads, page.fold, width)[:, fold]
    words &= ~np.uint32(2**bits - 1 << shift)
    words[:, : page.head_size] |= codes.view(np.uint32) << shift
    own.codes[:, row] = lanes
    if scales is not None:
        part, every = min(page.tokens, 128), own.scales.view(np.uint16)
        halfwords = every.reshape(page.tokens // part, -1, part, 2)[
            offset // part, :, offset % part
        ]
        halfwords[:] = np.append(scales, np.zeros(halfwords.size - scales.size)).reshape(-1, 2)


@pytest.mark.parametrize(
    ("name", "kv_heads", "size", "page", "tokens"),
    [
        case("fp8_per_token_head", 3, 64, 256, 64, quick=True),  # a step of less than a page
        case("k=fp8_e5m2,v=float32", 2, 80, 16, 64, quick=True),
        case("k=int8,v=int4", 3, 512, 128, 256, quick=False),
        case("k=int8,v=int4", 3, 64, 32, 64, quick=False),  # the keys are folded in four
        case("int4", 1, 64, 16, 32, quick=False),  # a page of one row
        case("k=int8,v=bfloat16", 2, 192, 32, 16, quick=False),
        case("k=int4,v=int8", 3, 256, 512, 1024, quick=False),
        *[case(name, 2, 128, 128, 256, quick=False) for name in ENCODINGS],
        *[case(name, 5, 48, 32, 128, quick=False) for name in ENCODINGS],
    ],
)
def test_a_step_changes_the_bits_of_its_tokens_and_no_others(
    monkeypatch, name, kv_heads, size, page, tokens
):
    monkeypatch.setattr(writing, "encode", _encode)
    plan, random = _plan(name, kv_heads, size, page), np.random.default_rng(0)
    if size > 128:  # which cuts its pages into slabs
        plan = beside(plan, LayerSpec(1, 1, size % 128 or 256, 1.0))
    held, write = layer_cache(plan, None), _writer(plan)
    pages, place = held.pages, jax.device_get(held.place)
    lone = replace(plan, groups=plan.groups[:1])
    sides = random.normal(size=(2, tokens, kv_heads, size)).astype(np.float32)
    encoded = [_encode(each.encoding, x) for each, x in zip(pages, sides, strict=True)]
    before = jax.tree.map(
        lambda x: random.integers(-(2**31), 2**31, x.shape, np.int32), cache.shapes(plan)
    )

    @settings(max_examples=30)
    @given(_spans(page))
    def check(spans):
        batch, wanted = _batch(spans, page, tokens, random), jax.tree.map(np.copy, before)
        writes = packing.pack_tokens(lone, Bucket(tokens, 4), batch)[0].writes
        got = jax.tree.map(np.array, write(jax.tree.map(np.copy, before), writes, *sides))
        for side, (each, (codes, scales)) in enumerate(zip(pages, encoded, strict=True)):
            for row, (block, offset) in enumerate(_slots(batch, page)):
                token = codes[row], None if scales is None else scales[row]
                _put(_own(wanted[each.name], each, place, side, block), each, offset, *token)
            for stores in (got, wanted):  # the null block takes the padding
                for array in jax.tree.leaves(_own(stores[each.name], each, place, side, 0)):
                    array[:] = 0
        jax.tree.map(np.testing.assert_array_equal, got, wanted)

    check()


@pytest.mark.parametrize(
    "name", [case("fp8_per_token_head", quick=True), case("k=bfloat16,v=int4", quick=False)]
)
def test_the_cpus_compiler_writes_pages_in_place(name):
    """It decides what to copy by the same pass as a TPU's, though it picks layouts otherwise."""
    plan = replace(_plan(name, 2, 128, 128), blocks=2**15)
    stores, x = cache.shapes(plan), np.zeros((256, 2, 128), np.float32)
    writes = packing.blank_tokens(plan, Bucket(256, 4))[0].writes
    memory = _writer(plan).lower(stores, writes, x, x).compile().memory_analysis()
    sizes = [4 * each.size for each in jax.tree.leaves(stores)]
    assert memory.alias_size_in_bytes == sum(sizes)
    assert memory.temp_size_in_bytes < min(sizes) / 4
