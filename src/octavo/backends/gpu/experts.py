"""The launches of a mixture of experts."""

from typing import Any, NamedTuple

import torch
from triton import cdiv

from octavo.backends.gpu.kernels import experts
from octavo.backends.gpu.runtime import Runtime
from octavo.backends.gpu.weights import Matrix
from octavo.backends.sizes import power_of_two
from octavo.spec import ops
from octavo.spec.weights import Tensor

_ROUTED_AT_ONCE = 256  # logits, by one warp
_COLUMNS = 1024


class Routes(NamedTuple):
    weights: Tensor  # [token, choice]
    chosen: Tensor
    counts: Tensor  # for each expert
    lists: Tensor


def route(
    runtime: Runtime, op: ops.Route, logits: Tensor, bias: Tensor, scales: Tensor, slots: Tensor
) -> Routes:
    tokens, count = logits.shape
    routes = Routes(
        runtime.empty(tokens, op.top),
        runtime.empty(tokens, op.top, dtype=torch.int32),
        runtime.empty(count, dtype=torch.int32).zero_(),
        runtime.empty(count, tokens, dtype=torch.int32),
    )
    width, settings = power_of_two(count), (op.scale, op.groups, op.top_groups)
    rows = max(_ROUTED_AT_ONCE // width, 1)
    runtime.launch(
        experts.route,
        (cdiv(tokens, rows),),
        *(logits, bias, scales, slots, *routes, tokens),
        router=experts.Router(count, op.top, op.sigmoid, op.normalize, *settings),
        tables=slots.shape[1],
        rows=rows,
        width=width,
        places=power_of_two(op.top),
        num_warps=1,
    )
    return routes


def multiply(
    runtime: Runtime, stack: Matrix, bias: Tensor, x: Tensor, routes: Routes, dtype: Any
) -> Tensor:
    """`x` has a row for each token or for each pair, and the result for each pair."""
    pairs, count, shape = routes.chosen.numel(), len(routes.counts), stack.shape
    if stack.order is not None:  # each expert has its own
        order = stack.order.index_select(0, routes.chosen.view(-1).clamp(min=0))
        x = x.gather(1, order.view(len(x), -1).long()).view(pairs, -1)
    tile, out = stack.expert_tile(pairs / count), runtime.empty(pairs, shape.outputs, dtype=dtype)
    used = min(pairs, count)  # each of them may have a tile for a single row
    runtime.launch(
        experts.grouped_matmul,
        ((used + (pairs - used) // tile.rows) * cdiv(shape.outputs, tile.outputs),),
        *(*stack.operands(x), bias, routes.counts, routes.lists, out, len(routes.chosen)),
        shape=shape,
        experts=count,
        width=power_of_two(count),
        sharing=pairs // len(x),
        rows=tile.rows,
        outputs=tile.outputs,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def combine(runtime: Runtime, results: Tensor, routes: Routes) -> Tensor:
    (tokens, top), size = routes.chosen.shape, results.shape[1]
    out, columns = runtime.empty(tokens, size), min(power_of_two(size), _COLUMNS)
    runtime.launch(
        experts.combine,
        (tokens, cdiv(size, columns)),
        *(results, routes.weights, routes.chosen, out),
        top=top,
        size=size,
        columns=columns,
    )
    return out
