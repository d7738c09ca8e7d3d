"""A layer's paged cache, and the launches that write it and attend to it."""

import math
from typing import Any, NamedTuple

import torch
from triton import cdiv

from octavo.backends import sizes
from octavo.backends.gpu import layout
from octavo.backends.gpu.centres import Centres
from octavo.backends.gpu.kernels import attention, rows, write
from octavo.backends.gpu.kernels.heads import Heads, Side
from octavo.backends.gpu.kernels.numbers import TYPES, Code
from octavo.backends.gpu.packing import StepInputs, shape_of
from octavo.backends.gpu.runtime import TORCH_TYPES, Runtime
from octavo.spec.formats import Encoding, LayerFormat
from octavo.spec.graph import Graph
from octavo.spec.layers import LayerSpec
from octavo.spec.ops import Attention
from octavo.spec.plan import Plan
from octavo.spec.weights import Tensor

_ELEMENTS = 1024  # for a program of the small kernels


class QKTransform(NamedTuple):
    """What comes before the cache. Any of it may be None."""

    cos: Tensor = None  # [token, pair]
    sin: Tensor = None
    q_norm: Tensor = None
    k_norm: Tensor = None


class Queries(NamedTuple):
    vectors: Tensor
    factors: Tensor
    terms: Tensor
    latent_vectors: Tensor = None
    latent_factors: Tensor = None


def allocate(
    runtime: Runtime, plan: Plan, graph: Graph, tensor: int
) -> tuple[Tensor, dict[int, "LayerCache"]]:
    """The bytes of a rank's cache, and each layer's view of them."""
    places = sizes.arrange_plan(plan, graph.specs, layout)
    total = (plan.blocks + 1) * places.block_bytes
    memory = torch.zeros(total, dtype=torch.uint8, device=runtime.device)
    centres = Centres(runtime, plan, tensor)
    return memory, {
        layer: LayerCache(runtime, plan, op, layer, tensor, memory, places, centres)
        for layer, op in graph.attentions.items()
    }


def regions(
    plan: Plan, graph: Graph, memory: Tensor, caches: dict[int, "LayerCache"]
) -> list[Tensor]:
    """Arrays [block, ...] that make up the memory."""
    if not sizes.arrange_plan(plan, graph.specs, layout).lone:
        return [memory.view(plan.blocks + 1, len(memory) // (plan.blocks + 1))]
    return [each for layer in graph.specs for each in caches[layer].own.arrays if each is not None]


class Part(NamedTuple):
    """One of `KVFormat.parts`."""

    heads: Any = None
    group: int = 0
    arrays: tuple[Tensor, ...] = (None,) * 4  # the codes and scales of keys, and those of values


class LayerCache:
    def __init__(
        self,
        runtime: Runtime,
        plan: Plan,
        op: Attention,
        layer: int,
        tensor: int,
        memory: Tensor,
        places: sizes.BlockLayout,
        centres: Centres,
    ) -> None:
        spec, size, device = op.spec, op.spec.head_size, plan.device
        layer, written = (layer, spec.kv_heads) if op.source is None else (op.source, 0)
        self.format = format = plan.kv_format.layers[layer]
        self._runtime, self._spec = runtime, spec
        self._epsilon = op.q_norm.epsilon if op.q_norm else 0.0
        self._dtype = TORCH_TYPES[plan.dtype]
        self.tiles = layout.attention_tiles(size, plan.kv_format.layers, plan.dtype, device)
        self._tokens = layout.decode_tokens(spec, self.tiles.decode, plan.draft_tokens)
        operands = layout.operands(format, plan.dtype, device)
        self._q_types = [TORCH_TYPES[each] for each in operands]
        scales = plan.scales(layer, tensor)
        self._static = torch.tensor(scales, dtype=torch.float32, device=runtime.device)
        self._statistics, self._angles, rope = centres.of(layer, spec)
        # Without RoPE, a row's scores all lack the same, which a plain softmax does not see.
        self._has_terms = self._statistics is not None and bool(rope or spec.softcap or op.sinks)

        def make_part(name: int, encodings: LayerFormat) -> Part:
            carved = _carve(memory, places.in_bytes(name, plan.blocks + 1), plan, spec, encodings)
            k, v = map(side, encodings, format, operands, spec.sizes, carved[::2], carved[1::2])
            width = sum(spec.sections) if written else spec.width
            heads = Heads(
                *(spec.heads, spec.kv_heads, written, width, plan.block_size),
                tables=len(plan.groups),
                rope_pairs=len(op.rope.frequencies) if op.rope else 0,
                interleaved=bool(op.rope and op.rope.interleaved),
                softcap=(spec.softcap or 0.0) / math.log(2),
                centre_pairs=len(rope.frequencies) if rope else 0,
                centre_interleaved=bool(rope and rope.interleaved),
                centre_precision=layout.centre_precision(plan.dtype, device),
                coarse=bool(encodings.fine),
                fine=name < 0,
                k=k,
                v=v,
            )
            return Part(heads, places.group_of[name], carved)

        def side(
            encoding: Encoding, own: Encoding, operand: Encoding, size: int, *arrays: Tensor
        ) -> Side:
            code = Code.of(encoding, device, runtime.takes_ptx)
            shape = size, layout.padded(size), arrays[0].shape[-1], encoding.groups(size)
            strides = [0 if each is None else each.stride(0) for each in arrays]
            stages = (size & -size).bit_length() - 1 if encoding.rotated else 0
            types = TYPES[operand], TYPES[layout.scaling_type(operand, device)]
            return Side(code, *shape, strides[0], strides[1], stages, *types, encoding is not own)

        self.own = make_part(layer, format)
        self.fine = make_part(~layer, format.fine) if format.fine else Part()
        self._arrays, self._heads = (*self.own.arrays, *self.fine.arrays), self.own.heads

    def write(
        self, step: StepInputs, qkv: Tensor, transform: QKTransform, seen: Tensor | None = None
    ) -> Queries:
        runtime, heads, tokens = self._runtime, self._heads, len(qkv)
        watched, scale = int(seen is not None), self._spec.scale / math.log(2)
        seen = seen if watched else qkv

        def room(side: Side, dtype: Any) -> tuple[Tensor, Tensor]:
            factors = runtime.empty(tokens, heads.queries) if dtype == torch.float16 else None
            return runtime.empty(tokens, heads.queries, side.padded, dtype=dtype), factors

        terms = runtime.empty(tokens, heads.queries, heads.k.padded) if self._has_terms else None
        queries = *room(heads.k, self._q_types[0]), terms
        count = max(_ELEMENTS // heads.v.padded, 1)
        runtime.launch(
            write.write,
            (cdiv(tokens * heads.queries, count) + 2 * cdiv(tokens * heads.written, count),),
            *(qkv, *transform, step.positions, step.slots),
            *(self._static, self._statistics, self._angles, *queries, *self._arrays),
            *(seen, tokens, self.own.group, self.fine.group, watched, scale),
            epsilon=self._epsilon,
            heads=heads,
            fine_heads=self.fine.heads,
            rows=count,
        )
        if not self._spec.rope_size:
            return Queries(*queries)
        latent = room(heads.v, self._q_types[1])
        runtime.launch(
            write.write_latent_queries,
            (cdiv(tokens * heads.queries, count),),
            *(qkv, self._static, *latent, seen, tokens, watched, scale),
            heads=heads,
            rows=count,
        )
        return Queries(*queries, *latent)

    def attend(self, step: StepInputs, queries: Queries, sinks: Tensor = None) -> Tensor:
        runtime, heads, work = self._runtime, self._heads, step.work[shape_of(self._spec)]
        shape = len(queries.vectors), self._spec.width
        out = runtime.empty(*shape, dtype=torch.float32 if heads.v.hadamard_stages else self._dtype)

        def launch(items: Tensor, tile: layout.Tile, depth: int, *outputs: Tensor) -> None:
            room = len(outputs[0]), heads.queries, tile.centres
            runtime.launch(
                attention.attention,
                (len(items) * heads.kv, depth),
                *(*queries, *self._arrays, self._static, self._angles, sinks, items, step.tables),
                *(*outputs, runtime.empty(*room) if self._has_terms else None),
                *(self.own.group, self.fine.group),
                heads=heads,
                fine_heads=self.fine.heads,
                window=self._spec.window or 0,
                causal=self._spec.causal,
                tokens=self._tokens,
                rows=tile.rows,
                keys=tile.keys,
                centres=tile.centres,
                num_warps=tile.warps,
                num_stages=tile.stages,
                # Fused, a huge score less itself would leave its rounding error to the exponential.
                enable_fp_fusion=False,
            )

        if len(work.prefills):
            launch(work.prefills, self.tiles.prefill, 1, out, None)
        if count := len(work.parts) * self._tokens:
            tile = self.tiles.decode
            parts, masses = runtime.empty(count, shape[1]), runtime.empty(count, heads.queries)
            launch(work.parts, tile, cdiv(heads.queries // heads.kv, tile.rows), parts, masses)
            self._merge(work.decodes, parts, masses, out)
        return self._inverse_hadamard(out) if heads.v.hadamard_stages else out

    def _merge(self, decodes: Tensor, parts: Tensor, masses: Tensor, out: Tensor) -> None:
        heads = self._heads
        count = max(512 // heads.v.padded, 1)
        self._runtime.launch(
            attention.merge,
            (len(decodes), cdiv(heads.queries, count)),
            *(parts, masses, decodes, out),
            count=heads.queries,
            size=heads.v.size,
            padded=heads.v.padded,
            rows=count,
            depth=8,
            tokens=self._tokens,
        )

    def _inverse_hadamard(self, x: Tensor) -> Tensor:
        stages = self._heads.v.hadamard_stages
        out = self._runtime.empty(*x.shape, dtype=self._dtype)
        blocks, count = x.numel() >> stages, max(2 * _ELEMENTS >> stages, 1)
        grid = (cdiv(blocks, count),)
        self._runtime.launch(rows.hadamard_rows, grid, x, out, blocks, stages=stages, rows=count)
        return out


def _carve(
    memory: Tensor, place: tuple[int, int], plan: Plan, spec: LayerSpec, format: LayerFormat
) -> tuple[Tensor, ...]:
    """A part's arrays, each [block, head, token, width]. An empty one is None."""
    (used, stride), blocks, arrays = place, plan.blocks + 1, []
    for encoding, size in format.sides(spec):
        codes = layout.row_bytes(encoding, size), TORCH_TYPES.get(encoding, torch.uint8)
        for width, dtype in (codes, (2 * encoding.groups(size), torch.bfloat16)):
            own = spec.kv_heads * plan.block_size * width
            rows = memory.as_strided((blocks, own), (stride or own, 1), used)
            shape = spec.kv_heads, plan.block_size, -1
            arrays.append(rows.view(dtype).unflatten(1, shape) if own else None)
            used += own if stride else own * blocks
    return tuple(arrays)
