"""The slots of one site of LoRA, and the launches that add what they hold."""

from typing import cast

import torch
from triton import cdiv

from octavo.backends.gpu import layout
from octavo.backends.gpu.kernels import adapters
from octavo.backends.gpu.runtime import TORCH_TYPES, Runtime
from octavo.spec import ops
from octavo.spec.adapters import Factors, Lora
from octavo.spec.formats import Encoding
from octavo.spec.weights import Tensor

_DEPTH = 64
_COLUMNS = 128
_MOST_PARTS = 8


class Site:
    """Its arrays never move, so a graph that was recorded reads whatever is loaded later."""

    def __init__(self, runtime: Runtime, dtype: Encoding, op: ops.Matmul | ops.Embed) -> None:
        (_, slots, rank), weight = cast(Lora, op.lora), op.weight
        inputs, self._sizes = weight.columns or 0, weight.sections
        if isinstance(op, ops.Embed):
            inputs, self._sizes = weight.rows, (inputs,)
        self._shape = shape = adapters.Shape(rank, inputs, sum(self._sizes), len(self._sizes))
        self._runtime = runtime
        self._a = runtime.empty(slots, rank, shape.sections, inputs, dtype=TORCH_TYPES[dtype])
        self._b = runtime.empty(slots, rank, shape.outputs, dtype=TORCH_TYPES[dtype])
        self._ranks = runtime.empty(slots, dtype=torch.int32).zero_()

    @property
    def nbytes(self) -> int:
        return self._a.nbytes + self._b.nbytes + self._ranks.nbytes

    def load(self, slot: int, factors: Factors | None) -> None:
        rank = factors.b.shape[1] if factors else 0
        self._ranks[slot].fill_(rank)
        if factors:
            self._runtime.put(factors.a.swapaxes(0, 1), self._a[slot, :rank])
            self._runtime.put(factors.b.T, self._b[slot, :rank])

    def add_product(self, y: Tensor, x: Tensor, tiles: Tensor) -> None:
        shape, tokens = self._shape, len(x)
        # Few tokens make few programs, so their inputs are split as well.
        parts = max(min(layout.SPLIT_ROWS // tokens, shape.inputs // 256, _MOST_PARTS), 1)
        low = self._runtime.empty(parts, tokens, shape.sections, shape.rank)
        self._runtime.launch(
            adapters.shrink,
            (len(tiles), shape.sections * cdiv(shape.rank, layout.LEAST_ROWS), parts),
            *(x, self._a, self._ranks, tiles, low, tokens),
            shape=shape,
            depth=_DEPTH,
            num_warps=2,
        )
        self._expand(y, low, tiles)

    def add_rows(self, y: Tensor, ids: Tensor, drawn: Tensor, first: int, tiles: Tensor) -> None:
        """Of a table, with the arguments of `Matrix.look_up`."""
        shape = self._shape
        low = self._runtime.empty(1, len(ids), 1, shape.rank)
        grid = len(tiles), cdiv(shape.rank, layout.LEAST_ROWS)
        arrays = ids, drawn, self._a, self._ranks, tiles, low
        self._runtime.launch(adapters.pick, grid, *arrays, first, shape=shape)
        self._expand(y, low, tiles)

    def _expand(self, y: Tensor, low: Tensor, tiles: Tensor) -> None:
        self._runtime.launch(
            adapters.expand,
            (len(tiles), sum(cdiv(each, _COLUMNS) for each in self._sizes)),
            *(low, self._b, self._ranks, tiles, y, len(y), len(low)),
            shape=self._shape,
            sizes=self._sizes,
            columns=_COLUMNS,
            num_stages=1,
        )
