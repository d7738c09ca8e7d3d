"""Runs the layers in a loop, so that those of one kind are traced and compiled once."""

import dataclasses
import functools
from itertools import groupby
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from octavo.backends import plain
from octavo.backends.tpu import cache, layout, matrices
from octavo.backends.tpu.attention import Segments
from octavo.backends.tpu.cache import LayerCache, Store
from octavo.backends.tpu.ops import Ops, Rows
from octavo.backends.tpu.weights import Parameters, stack_of
from octavo.graph import liveness
from octavo.spec.graph import Graph
from octavo.spec.plan import Plan
from octavo.spec.weights import Weight


class Carried(NamedTuple):
    x: Array
    stores: dict[str, Store]
    heads: Array | None  # Q, K and V as [layer, token, lane], if they are wanted


def parts_of(plan: Plan) -> list[Graph]:
    """What comes before the layers, each layer, and the head."""
    graph = layout.program(plan.config, plan.tensor_parallel, range(plan.config.layers))
    return [Graph(nodes) for _, nodes in groupby(graph, lambda node: node.layer)]


def run(
    plan: Plan,
    parameters: Parameters,
    static: Array,
    rows: Rows,
    segments: Segments,
    stores: dict[str, Store],
    heads: Array | None,
) -> Carried:
    """From the step's tokens to the last layer's output."""
    before, *layers, _ = parts_of(plan)
    kinds = [
        (_form(part), format) for part, format in zip(layers, plan.kv_format.layers, strict=True)
    ]
    likes = [kinds.index(kind) for kind in kinds]  # the first layer of the same kind
    stacks = [set(map(stack_of, part.weights)) for part in layers]
    groups, first_pages = map(jnp.asarray, cache.places(plan))
    angles = {
        rope: plain.angles(jnp, rope, jnp.array(rope.frequencies, jnp.float32), rows.positions)
        for rope in {each for part in (before, *layers) for each in part.ropes}
    }

    def weight_of(index: Array, weight: Weight) -> Any:
        members = [stack_of(weight) in each for each in stacks]
        depth = index if all(members) else jnp.array(members).cumsum()[index] - 1
        return matrices.take(parameters.layers[stack_of(weight)], depth)

    def layer(like: int, index: Array, carried: Carried) -> Carried:
        part, group = layers[like], groups[index] if plan.groups[1:] else 0
        ops = Ops(plan, functools.partial(weight_of, index), angles=angles)
        ops.rows = rows._replace(writes=jax.tree.map(lambda x: x[group], rows.writes))
        if spec := part.specs.get(like):
            pages = layout.pages(spec, plan.kv_format.layers[like], plan.block_size)
            scales = static[index, :, : spec.kv_heads]
            ops.cache = LayerCache(carried.stores, pages, first_pages[index], scales)
            ops.segments = segments._replace(table=segments.table[group])
        x, heads = liveness.run(part, ops, dict.fromkeys(part.given, carried.x)), carried.heads
        if heads is not None and ops.heads is not None:
            heads = lax.dynamic_update_slice(heads, ops.heads[None], (index, 0, 0))
        return Carried(x, ops.cache.stores if spec else carried.stores, heads)

    def any_layer(index: Array, carried: Carried) -> Carried:
        # Each kind is a loop that runs once or never. Around a `cond`, XLA may copy the cache.
        for like in sorted(set(likes)):
            end = index + (jnp.array(likes)[index] == like)
            carried = lax.fori_loop(index, end, functools.partial(layer, like), carried)
        return carried

    each = any_layer if any(likes) else functools.partial(layer, 0)
    ops = Ops(plan, lambda weight: parameters.outer[weight.name], rows, angles=angles)
    first = Carried(liveness.run(before, ops), stores, heads)
    return cast(Carried, lax.fori_loop(0, len(layers), each, first))


def logits(plan: Plan, outer: dict[str, Array], x: Array, selected: Array) -> Array:
    head = parts_of(plan)[-1]
    ops = Ops(plan, lambda weight: outer[weight.name], selected=selected)
    return cast(Array, liveness.run(head, ops, dict.fromkeys(head.given, x)))


def _form(layer: Graph) -> list[Any]:
    """All but which layer it is."""

    def anonymous(value: Any) -> Any:
        if isinstance(value, Weight):
            return stack_of(value)
        if dataclasses.is_dataclass(value):
            return type(value), *map(anonymous, vars(value).values())
        return value

    places = {node.id: at for at, node in enumerate(layer)}
    return [(anonymous(node.op), [places.get(each) for each in node.inputs]) for node in layer]
