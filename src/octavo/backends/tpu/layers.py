"""Runs the layers in a loop, so that those of one kind are traced and compiled once."""

import functools
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
from jax import Array, lax

from octavo import models
from octavo.backends.tpu import cache, matrices
from octavo.backends.tpu.cache import LayerCache, Store
from octavo.backends.tpu.ops import Body
from octavo.backends.tpu.weights import Parameters, stack_of
from octavo.spec.model import Ops
from octavo.spec.plan import Plan


class Carried(NamedTuple):
    x: Array
    stores: dict[str, Store]
    heads: list[Array]  # Q, K and V as [layer, token, lane]; empty unless they are wanted


def run(
    plan: Plan,
    body: Body,
    parameters: Parameters,
    static: Array,
    stores: dict[str, Store],
    heads: list[Array],
) -> Carried:
    """From the step's tokens to the last layer's output."""
    config, family, ops = plan.config, models.family_of(plan.config), cast(Ops, body)
    stacks: list[dict[str, str]] = [{} for _ in range(config.layers)]  # by a weight's name
    for weight in models.weight_table(config):
        if weight.layer is not None:
            stacks[weight.layer][weight.name] = stack_of(weight)
    kinds = [*zip(config.windows, config.score_scales, plan.kv_format.layers, stacks, strict=True)]
    likes = [kinds.index(kind) for kind in kinds]  # the first layer of the same kind

    def weight_of(stack: str, index: Array) -> Any:
        members = [stack in each.values() for each in stacks]
        depth = index if all(members) else jnp.array(members).cumsum()[index] - 1
        return matrices.take(parameters.layers[stack], depth)

    def layer(like: int, index: Array, carried: Carried) -> Carried:
        w = {name: weight_of(stack, index) for name, stack in stacks[like].items()}
        pages = tuple(cache.page_of(plan, each) for each in plan.kv_format.layers[like])
        first_pages = jnp.asarray(cache.first_pages(plan))[index]
        own = LayerCache(carried.stores, pages, first_pages, static[index])
        x, own = family.layer(ops, config, like, w, carried.x, own)
        pairs = zip(carried.heads, body.heads, strict=False)
        return Carried(x, own.stores, [a.at[index].set(b.reshape(len(x), -1)) for a, b in pairs])

    def any_layer(index: Array, carried: Carried) -> Carried:
        # Each kind is a loop that runs once or never. Around a `cond`, XLA may copy the cache.
        for like in sorted(set(likes)):
            end = index + (jnp.array(likes)[index] == like)
            carried = lax.fori_loop(index, end, functools.partial(layer, like), carried)
        return carried

    each = any_layer if any(likes) else functools.partial(layer, 0)
    first = Carried(family.embed(ops, parameters.outer), stores, heads)
    return cast(Carried, lax.fori_loop(0, config.layers, each, first))
