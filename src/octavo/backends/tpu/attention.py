"""Calls the attention kernel, with queries and outputs changed to suit the cache's formats."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from octavo.backends.arrays import NUMPY_TYPES
from octavo.backends.tpu import centres, layout
from octavo.backends.tpu.attention_kernel import Buffers, Program, Queries, RowState, Settings
from octavo.backends.tpu.cache import LayerCache, Store
from octavo.backends.tpu.encoding import rotate
from octavo.backends.tpu.pages import LANES, Page
from octavo.backends.tpu.walks import CoarseWalk, FineWalk, Segments, Walk
from octavo.spec.formats import Encoding
from octavo.spec.layers import LayerSpec
from octavo.spec.plan import Plan

NAME = "ragged_paged_attention"


def attend(
    plan: Plan,
    q: Array,
    cache: LayerCache,
    segments: Segments,
    spec: LayerSpec,
    sinks: Array | None = None,
    latent: Array | None = None,
) -> Array:
    """From float32 queries [token, head, channel], and any for a latent, to outputs with the same
    axes. Padding gets zeros."""
    if plan.tiles is None:
        raise TypeError("the plan is not for a TPU")
    (tokens, heads, _), (keys, values), size = q.shape, cache.pages, spec.head_size
    tiles = plan.tiles._replace(queries=min(plan.tiles.queries, tokens))
    kv_heads, group = keys.heads, heads // keys.heads
    # bfloat16 holds every 8-bit code exactly. Wider formats keep their precision in float32.
    narrow = plan.dtype is Encoding.BFLOAT16 and all(
        page.encoding is plan.dtype or page.encoding.bits <= 8 for page in cache.pages
    )
    direct = frozenset(NUMPY_TYPES[each] for each in plan.device.native if narrow and each.static)

    def as_rows(page: Page, x: Array) -> Array:
        x = x.swapaxes(0, 1).reshape(kv_heads, -1, page.head_size)
        return jnp.pad(x, ((0, 0), (0, 0), (0, page.width - page.head_size)))

    # Scales, balance and rotations are undone on queries and outputs, and cost the loop nothing.
    def prepared(side: int, x: Array) -> Array:
        page, x = cache.pages[side], x * (spec.scale * cache.static[side, :, None, None])
        x = rotate(x) if page.encoding.rotated else x
        return as_rows(page, x.astype(jnp.bfloat16 if narrow else jnp.float32))

    q, terms, waves = q.reshape(tokens, kv_heads, group, -1), None, None
    if cache.centring:
        terms = as_rows(keys, centres.terms(cache.centring, q * spec.scale))
        waves = centres.waves(cache.centring.rope, keys.width, plan.max_model_len)
        q /= cache.centring.balance[:, None]
    if latent is not None:
        latent = prepared(1, latent.reshape(tokens, kv_heads, group, -1))
    if sinks is not None:  # as the rows of queries have them, until they repeat in whole registers
        sinks = jnp.tile(sinks.reshape(kv_heads, group, 1), (1, 8 // math.gcd(group, 8), LANES))

    window = spec.window if (spec.window or 0) < plan.max_model_len else None
    reach = window, 0 if spec.causal else (window or plan.max_model_len) - 1
    walks = [(CoarseWalk if cache.fine else Walk)(cache.pages, tiles.pages, *reach)]
    if cache.fine:
        walks.append(FineWalk(cache.fine[0], layout.fine_pages(tiles, keys.tokens), *reach))
    settings = Settings(tiles, tuple(walks), group, 1 + plan.draft_tokens, spec.softcap, direct)
    queries = Queries(prepared(0, q), latent, terms)
    out = _call(plan, settings, queries, sinks, waves, cache, segments)
    out = out[..., :size].reshape(kv_heads, tokens, group, size).swapaxes(0, 1).astype(jnp.float32)
    out = rotate(out) if values.encoding.rotated else out
    return (out * cache.static[1, :, None, None]).reshape(tokens, heads, size)


def _call(
    plan: Plan,
    settings: Settings,
    q: Queries,
    sinks: Array | None,
    waves: centres.Waves | None,
    cache: LayerCache,
    segments: Segments,
) -> Any:
    out = q.keys if q.latent is None else q.latent
    tiles, (kv_heads, count, width) = settings.tiles, out.shape
    tokens, rows = count // settings.group, (tiles.heads, tiles.queries * settings.group)
    # For each tile, the range of the segments that reach into it.
    edges, bounds = jnp.arange(0, tokens, tiles.queries)[:, None], segments.bounds
    firsts = (bounds[1:] <= edges).sum(axis=1)
    ends = (bounds[:-1] < jnp.minimum(edges + tiles.queries, bounds[-1])).sum(axis=1)

    def buffers(walk: Walk) -> Buffers:
        def room(page: Page) -> Store:
            codes, scales = page._replace(heads=tiles.heads).codes, page.scales
            return Store(
                pltpu.VMEM((2, walk.count, *codes), jnp.int32),
                pltpu.VMEM((2, walk.count, *scales), jnp.int32) if page.groups else None,
            )

        return Buffers(tuple(map(room, walk.pages)), pltpu.SemaphoreType.DMA((2,)))

    def by_tile(x: Array) -> pl.BlockSpec:
        return pl.BlockSpec((*rows, x.shape[2]), lambda heads, tile, *_: (heads, tile, 0))

    def by_head(x: Array) -> pl.BlockSpec:
        return pl.BlockSpec((tiles.heads, *x.shape[1:]), lambda heads, *_: (heads, 0, 0))

    stores = tuple(tuple(cache.stores[page.name] for page in part.pages) for part in cache.parts)
    blocks = [
        jax.tree.map(by_tile, q),
        jax.tree.map(by_head, sinks),
        jax.tree.map(lambda _: pl.BlockSpec(memory_space=pltpu.VMEM), waves),
        jax.tree.map(lambda _: pl.BlockSpec(memory_space=pl.ANY), stores),
    ]
    lanes, sums = (pltpu.VMEM((*rows, each), jnp.float32) for each in (LANES, width))
    state = RowState(lanes, lanes, sums, lanes if waves else None)
    return pl.pallas_call(
        lambda *refs: Program(settings, *refs).run(),
        ShapeDtypeStruct(out.shape, out.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=4,
            grid=(kv_heads // tiles.heads, tokens // tiles.queries),
            in_specs=blocks,
            out_specs=by_tile(out),
            scratch_shapes=[tuple(map(buffers, settings.walks)), state],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel"), vmem_limit_bytes=tiles.limit_bytes
        ),
        interpret=plan.interpret,
        name=NAME,
    )(segments, firsts, ends, tuple(part.place for part in cache.parts), q, sinks, waves, stores)
