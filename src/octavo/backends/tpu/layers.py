"""Runs the layers in a loop, so that those of one kind are traced and compiled once."""

import dataclasses
import functools
from itertools import groupby, pairwise
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
from jax import Array, lax

from octavo.backends import plain, sizes
from octavo.backends.tpu import adapters, centres, layout
from octavo.backends.tpu.cache import Constants, Directory, Store
from octavo.backends.tpu.matrices import Stacked
from octavo.backends.tpu.ops import Ops, Rows
from octavo.backends.tpu.states import States
from octavo.backends.tpu.walks import Segments
from octavo.backends.tpu.weights import Parameters, sites, stack_of, take
from octavo.graph import liveness
from octavo.spec.graph import Graph, Node
from octavo.spec.ops import Attention, Embed, Matmul, Slice
from octavo.spec.plan import Plan
from octavo.spec.weights import Weight


class Carried(NamedTuple):
    x: Array
    stores: dict[str, Store]
    states: States | None
    heads: Array | None  # Q, K and V as [layer, token, lane], if they are wanted


def parts_of(plan: Plan) -> list[Graph]:
    """What comes before the layers, each layer, and the head."""
    graph = layout.program(plan.config, plan.tensor_parallel, range(plan.config.layers))
    return [Graph(nodes) for _, nodes in groupby(graph, lambda node: node.layer)]


def kinds_of(plan: Plan) -> list[int]:
    """For each layer, the first whose program serves it too."""
    parts, owners = parts_of(plan)[:-1], _owners(plan)
    caches = {i: (plan.kv_format.layers[i], centres.rope_of(plan, i)) for i in plan.config.specs}
    kinds = [
        (_form(part, before.output.id), caches[owner] if part.attentions else None)
        for (before, part), owner in zip(pairwise(parts), owners, strict=True)
    ]
    return [kinds.index(kind) for kind in kinds]


def run(
    plan: Plan,
    parameters: Parameters,
    constants: Constants,
    rows: Rows,
    segments: Segments,
    stores: dict[str, Store],
    states: States | None,
    heads: Array | None,
) -> Carried:
    """From the step's tokens to the last layer's output."""
    before, *layers, _ = parts_of(plan)
    likes, owners, caches = kinds_of(plan), _owners(plan), Directory(plan)
    streams = [part.output.id for part in (before, *layers)]  # what each layer starts from
    stacks = [set(map(stack_of, part.weights)) for part in layers]
    angles = {
        rope: plain.angles(jnp, rope, jnp.array(rope.frequencies, jnp.float32), rows.positions)
        for rope in {each for part in (before, *layers) for each in part.ropes}
    }

    def weight_of(index: Array, weight: Weight) -> Any:
        members = [stack_of(weight) in each for each in stacks]
        depth = index if all(members) else jnp.array(members).cumsum()[index] - 1
        return take(parameters.layers, weight, depth)

    def site_of(index: Array, op: Matmul | Embed) -> Stacked:
        name = adapters.stack_of(op)
        members = sites(plan.config, plan.ranks)[name].values()
        depth = (jnp.array([each.weight.layer for each in members]) < index).sum()
        return Stacked(parameters.adapters[name], depth)

    def layer(like: int, index: Array, carried: Carried) -> Carried:
        part = layers[like]
        weight, site = (functools.partial(each, index) for each in (weight_of, site_of))
        ops = Ops(plan, weight, site, rows.adapters, rows, None, angles, segments)
        if op := part.attentions.get(like):
            owner = owners[like], jnp.array(owners)[index]
            ops.cache = caches.of_layer(*owner, carried.stores, constants)
            ops.writes, ops.segments = caches.tables(*owner, rows.writes, segments)
        ops.states = carried.states
        if plan.states and part.states:
            ops.first_slot = (jnp.array(plan.states.layers) < index).sum() * plan.states.slots

        def apply(node: Node, *inputs: Array) -> Array:
            if _is_layer_share(part, streams[like], node):
                return lax.dynamic_slice_in_dim(inputs[0], index * node.width, node.width, 1)
            return ops(node, *inputs)

        x, heads = liveness.run(part, apply, early | {streams[like]: carried.x}), carried.heads
        if heads is not None and ops.heads is not None:
            heads = lax.dynamic_update_slice(heads, ops.heads[None], (index, 0, 0))
        return Carried(x, ops.cache.stores if op else carried.stores, ops.states, heads)

    def any_layer(index: Array, carried: Carried) -> Carried:
        # Each kind is a loop that runs once or never. Around a `cond`, XLA may copy the cache.
        for like in sorted(set(likes)):
            end = index + (jnp.array(likes)[index] == like)
            carried = lax.fori_loop(index, end, functools.partial(layer, like), carried)
        return carried

    each = any_layer if any(likes) else functools.partial(layer, 0)
    ops = _outer_ops(plan, parameters, rows.adapters, rows, None, angles, segments)
    early: dict[int, Array] = {}  # any layer may read these
    for node in before:
        early[node.id] = ops(node, *(early[each] for each in node.inputs))
    first = Carried(early[before.output.id], stores, states, heads)
    return cast(Carried, lax.fori_loop(0, len(layers), each, first))


def finish(
    plan: Plan, parameters: Parameters, x: Array, slots: Any, selected: Array, hidden: bool = False
) -> Array:
    """From the last layer's output to some rows' logits, or only as far as their hidden states."""
    part = parts_of(plan)[-1]
    part = sizes.cut_at_logits(part)[0] if hidden else part
    ops = _outer_ops(plan, parameters, slots, None, selected)
    return cast(Array, liveness.run(part, ops, dict.fromkeys(part.given, x)))


def _outer_ops(plan: Plan, parameters: Parameters, *fields: Any) -> Ops:
    def site(op: Matmul | Embed) -> Stacked:
        return Stacked(parameters.adapters[adapters.stack_of(op)], 0)

    return Ops(plan, functools.partial(take, parameters.outer), site, *fields)


def _owners(plan: Plan) -> list[int]:
    """The layer whose cache each attends to."""
    sources = {layer: op.source for layer, op in plan.config.graph.attentions.items()}
    return [i if (source := sources.get(i)) is None else source for i in range(plan.config.layers)]


def _is_layer_share(layer: Graph, stream: int, node: Node) -> bool:
    """Whether it takes the layer's own columns of a value from before all layers."""
    if not isinstance(op := node.op, Slice) or op.index != node.layer:
        return False
    return len(set(op.sections)) == 1 and node.inputs[0] in {*layer.given} - {stream}


def _form(layer: Graph, stream: int) -> list[Any]:
    """All but which layer it is, and whose cache it shares."""

    def anonymous(value: Any) -> Any:
        if isinstance(value, Weight):
            return stack_of(value)
        if isinstance(value, Attention) and value.source:
            return anonymous(dataclasses.replace(value, source=0))
        if isinstance(value, Matmul | Embed) and value.lora:
            return adapters.stack_of(value), anonymous(dataclasses.replace(value, lora=None))
        if dataclasses.is_dataclass(value):
            return type(value), *map(anonymous, vars(value).values())
        return value

    places = {node.id: at for at, node in enumerate(layer)} | {stream: -1}
    return [
        (
            node.width if _is_layer_share(layer, stream, node) else anonymous(node.op),
            [places.get(each, ("early", each)) for each in node.inputs],
        )
        for node in layer
    ]
