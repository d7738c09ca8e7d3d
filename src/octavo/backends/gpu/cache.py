"""A layer's paged cache, and the launches that write it and attend to it."""

import math
from typing import Any, NamedTuple

import torch
from triton import cdiv

from octavo.backends.gpu import layout
from octavo.backends.gpu.kernels import attention, rows, write
from octavo.backends.gpu.kernels.heads import Heads, Side
from octavo.backends.gpu.kernels.numbers import TYPES, Code
from octavo.backends.gpu.packing import StepInputs
from octavo.backends.gpu.runtime import TORCH_TYPES, Runtime
from octavo.spec.formats import Encoding
from octavo.spec.model import Tensor
from octavo.spec.plan import Plan
from octavo.spec.rank import Rank

_ELEMENTS = 1024  # for a program of the small kernels


class QKTransform(NamedTuple):
    """What comes before the cache. Any of it may be None."""

    cos: Tensor = None  # [tokens, half a head]
    sin: Tensor = None
    q_norm: Tensor = None
    k_norm: Tensor = None


class Queries(NamedTuple):
    vectors: Tensor
    factors: Tensor


class LayerCache:
    def __init__(self, runtime: Runtime, plan: Plan, rank: Rank, layer: int) -> None:
        config, size, device = rank.config, rank.config.head_size, plan.device
        self.format = format = plan.kv_format.layers[layer]
        self._runtime, self._epsilon = runtime, config.norm_epsilon
        self._dtype = TORCH_TYPES[plan.dtype]
        self.tiles = layout.attention_tiles(size, plan.kv_format.layers, plan.dtype, device)
        operands = layout.operands(format, plan.dtype, device)
        self._q_type = TORCH_TYPES[operands.k]

        def side(encoding: Encoding, operand: Encoding) -> Side:
            row = layout.row_bytes(encoding, size) // max(encoding.bits // 8, 1)
            hadamard_stages = (size & -size).bit_length() - 1 if encoding.rotated else 0
            types = TYPES[operand], TYPES[layout.scaling_type(operand, device)]
            return Side(
                Code.of(encoding, device), row, encoding.groups(size), hadamard_stages, *types
            )

        k, v = map(side, format, operands)
        self._heads = Heads(
            config.heads, config.kv_heads, size, layout.padded(size), plan.block_size, k, v
        )
        self._static = torch.tensor(
            plan.scales(layer, rank.kv_heads), dtype=torch.float32, device=runtime.device
        )
        total = (plan.blocks + 1) * layout.block_bytes(config, format, plan.block_size)
        self.bytes = torch.zeros(total, dtype=torch.uint8, device=runtime.device)
        vectors, used = (plan.blocks + 1, config.kv_heads, plan.block_size), 0

        def carve(width: int, dtype: Any) -> Tensor:
            nonlocal used
            start, used = used, used + math.prod(vectors) * width * dtype.itemsize
            return self.bytes[start:used].view(dtype).view(*vectors, width) if width else None

        self.k_codes = carve(k.row, TORCH_TYPES.get(format.k, torch.uint8))
        self.v_codes = carve(v.row, TORCH_TYPES.get(format.v, torch.uint8))
        self.k_scales, self.v_scales = (carve(each.groups, torch.bfloat16) for each in (k, v))
        self._arrays = self.k_codes, self.k_scales, self.v_codes, self.v_scales

    def write(
        self,
        step: StepInputs,
        qkv: Tensor,
        transform: QKTransform,
        scale: float,
        seen: Tensor | None = None,
    ) -> Queries:
        runtime, heads, tokens = self._runtime, self._heads, len(qkv)
        queries = Queries(
            runtime.empty(tokens, heads.queries, heads.padded, dtype=self._q_type),
            runtime.empty(tokens, heads.queries),
        )
        count = max(_ELEMENTS // heads.padded, 1)
        runtime.launch(
            write.write,
            (cdiv(tokens * heads.queries, count) + 2 * cdiv(tokens * heads.kv, count),),
            *(qkv, *transform, step.slots, self._static, *queries, *self._arrays),
            *(qkv if seen is None else seen, tokens, int(seen is not None), scale / math.log(2)),
            epsilon=self._epsilon,
            heads=heads,
            rows=count,
        )
        return queries

    def attend(self, step: StepInputs, queries: Queries, window: int | None) -> Tensor:
        runtime, heads = self._runtime, self._heads
        shape = len(queries.vectors), heads.queries * heads.size
        out = runtime.empty(*shape, dtype=torch.float32 if heads.v.hadamard_stages else self._dtype)

        def launch(items: Tensor, tile: layout.Tile, depth: int, *outputs: Tensor) -> None:
            runtime.launch(
                attention.attention,
                (len(items) * heads.kv, depth),
                *(*queries, *self._arrays, self._static, items, step.tables, *outputs),
                heads=heads,
                window=window or 0,
                rows=tile.rows,
                keys=tile.keys,
                num_warps=tile.warps,
                num_stages=tile.stages,
                # Fused, a huge score less itself would leave its rounding error to the exponential.
                enable_fp_fusion=False,
            )

        if len(step.prefills):
            launch(step.prefills, self.tiles.prefill, 1, out, None)
        if count := len(step.parts):
            tile = self.tiles.decode
            parts, masses = runtime.empty(count, shape[1]), runtime.empty(count, heads.queries)
            launch(step.parts, tile, cdiv(heads.queries // heads.kv, tile.rows), parts, masses)
            self._merge(step.decodes, parts, masses, out)
        return self._inverse_hadamard(out) if heads.v.hadamard_stages else out

    def _merge(self, decodes: Tensor, parts: Tensor, masses: Tensor, out: Tensor) -> None:
        heads = self._heads
        count = max(512 // heads.padded, 1)
        self._runtime.launch(
            attention.merge,
            (len(decodes), cdiv(heads.queries, count)),
            *(parts, masses, decodes, out),
            count=heads.queries,
            size=heads.size,
            padded=heads.padded,
            rows=count,
            depth=8,
        )

    def _inverse_hadamard(self, x: Tensor) -> Tensor:
        stages, out = (
            self._heads.v.hadamard_stages,
            self._runtime.empty(*x.shape, dtype=self._dtype),
        )
        blocks, count = x.numel() >> stages, max(2 * _ELEMENTS >> stages, 1)
        grid = (cdiv(blocks, count),)
        self._runtime.launch(rows.hadamard_rows, grid, x, out, blocks, stages=stages, rows=count)
        return out
