"""The weights on the mesh. Those of the layers are stacked, so that one loop runs them all.

A stack has a member for each layer, or for each expert of each. The ranks' stacks lie end to end
along the first axis of each array, however a weight is split.
"""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from octavo.backends.arrays import NUMPY_TYPES
from octavo.backends.shards import ShardReader, share_factors
from octavo.backends.tpu import adapters, layout, matrices
from octavo.backends.tpu.grid import Grid, for_kernel, vector_shape
from octavo.backends.tpu.ops import RANKS
from octavo.graph.sharding import weight_table
from octavo.spec.adapters import Factors
from octavo.spec.config import ModelConfig
from octavo.spec.ops import Embed, Matmul
from octavo.spec.plan import Plan
from octavo.spec.weights import Quantized, ReadWeight, Weight


class Parameters(NamedTuple):
    """Stacks, by `stack_of`."""

    outer: dict[str, Any]
    layers: dict[str, Any]
    adapters: dict[str, adapters.Slots]

    def around(self, weight: Weight) -> dict[str, Any]:
        return self.outer if weight.layer is None else self.layers


def stack_of(weight: Weight) -> str:
    """Layers may keep a weight in different shapes and formats, each of which has a stack."""
    return f"{weight.name} {weight.experts}x{weight.rows}x{weight.columns} {weight.format}"


def take(stacks: dict[str, Any], weight: Weight, index: Array | int = 0) -> Any:
    """`index` counts the layers before it in its stack."""
    stack = stacks[stack_of(weight)]
    return matrices.Stacked(stack, index * weight.depth) if for_kernel(weight) else stack[index]


@functools.lru_cache(maxsize=4)
def sites(config: ModelConfig, ranks: int) -> dict[str, dict[str, Matmul | Embed]]:
    """The members of each stack of adapters' slots, in order."""
    stacks: dict[str, dict[str, Matmul | Embed]] = {}
    for name, op in layout.program(config, ranks, range(config.layers)).sites.items():
        stacks.setdefault(adapters.stack_of(op), {})[name] = op
    return stacks


def shapes(plan: Plan, mesh: Mesh) -> Parameters:
    table, found = weight_table(plan.config, mesh.size), Parameters({}, {}, {})
    counts = Counter(map(_key, table))
    for key, weight in {_key(each): each for each in table}.items():
        stack = jax.tree.map(
            lambda x, depth=counts[key] * weight.depth: x.update(shape=(depth, *x.shape)),
            _member_shape(plan, weight),
        )
        found.around(weight)[stack_of(weight)] = spread(stack, mesh, 0)
    for name, members in sites(plan.config, mesh.size).items():
        first, *_ = members.values()
        stack = [x.update(shape=(len(members), *x.shape)) for x in adapters.shapes(plan, first)]
        found.adapters[name] = spread(adapters.Slots(*stack), mesh, 0)
    return found


def _key(weight: Weight) -> tuple[bool, str]:
    return weight.layer is None, stack_of(weight)


def _member_shape(plan: Plan, weight: Weight) -> Any:
    if weight.columns is None:
        shape = vector_shape(weight.rows) if for_kernel(weight) else (weight.rows,)
        return jax.ShapeDtypeStruct(shape, np.float32)
    if for_kernel(weight):
        return matrices.packed_shapes(Grid.of(weight, plan.dtype))
    return jax.ShapeDtypeStruct((weight.rows, weight.columns), NUMPY_TYPES[plan.dtype])


def member(plan: Plan, weight: Weight, rows: Any) -> Any:
    """What a reader gave, as a stack holds it."""
    if not for_kernel(weight):
        return rows
    if weight.columns is None:
        return matrices.pack_vector(rows)
    return matrices.pack(rows, Grid.of(weight, plan.dtype))


def spread(shares: Any, mesh: Mesh, axis: int) -> Any:
    """The shapes of arrays of which each rank has such a share."""
    sharding = NamedSharding(mesh, PartitionSpec(*[None] * axis, RANKS))

    def whole(share: Any) -> Any:
        shape = [size * mesh.size if i == axis else size for i, size in enumerate(share.shape)]
        return jax.ShapeDtypeStruct(shape, share.dtype, sharding=sharding)

    return jax.tree.map(whole, shares)


def zeros(shapes: Any) -> Any:
    """Each device makes its own share, so that none ever holds a second."""
    return jax.jit(
        lambda: jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes),
        out_shardings=jax.tree.map(lambda x: x.sharding, shapes),
    )()


def load(plan: Plan, mesh: Mesh, table: list[Weight], read: ReadWeight) -> Parameters:
    wanted, filled = shapes(plan, mesh), Counter[tuple[bool, str]]()
    loaded = Parameters({}, *zeros((wanted.layers, wanted.adapters)))
    for weight, shares in _shares(plan, table, read):
        name, stacks = stack_of(weight), loaded.around(weight)
        like = wanted.around(weight)[name]
        stack = jax.tree.map(_join, like, *jax.tree.map(lambda x: x[None], shares))
        if weight.layer is not None or weight.experts:  # else it is the only member
            before = stacks[name] if name in stacks else zeros(like)
            stack = _insert(before, stack, filled[_key(weight)], mesh)
        stacks[name] = jax.block_until_ready(stack)  # or copies could pile up
        filled[_key(weight)] += 1
    return loaded


def adapter(plan: Plan, like: Any, factors: Mapping[str, Factors]) -> dict[str, adapters.Slots]:
    """On the mesh, in stacks `like` the parameters' but of one slot."""
    shares = [share_factors(plan.config, plan.ranks, each, factors) for each in range(plan.ranks)]
    stacks = {}
    for name, members in sites(plan.config, plan.ranks).items():
        own = [
            adapters.member(plan, op, s.get(site)) for s in shares for site, op in members.items()
        ]
        stacks[name] = jax.tree.map(_join, like[name], *jax.tree.map(lambda x: x[None], own))
    return stacks


def _shares(
    plan: Plan, table: list[Weight], read: ReadWeight
) -> Iterator[tuple[Weight, list[Any]]]:
    """Each member of a stack is read once, and cut for each rank."""

    def held(weight: Weight, start: int, stop: int) -> Any:
        if not isinstance(whole, Quantized):
            return whole[start:stop]
        return jax.tree.map(lambda x: x[start:stop] if x.ndim == 2 else x, whole)

    readers = [ShardReader(held, plan.config, plan.ranks, each) for each in range(plan.ranks)]
    for weight, share in zip(table, weight_table(plan.config, plan.ranks), strict=True):
        for own in weight.members:
            whole = read(own, 0, weight.rows)
            parts = [each(share, 0, share.rows) for each in (readers if readers[1:] else [held])]
            yield share, [member(plan, share, rows) for rows in parts]


def _join(like: Any, *shares: np.ndarray) -> jax.Array:
    return jax.device_put(np.concatenate(shares).astype(like.dtype, copy=False), like.sharding)


@functools.partial(jax.jit, donate_argnums=0, static_argnums=3)
def _insert(stack: Any, new: Any, index: int, mesh: Mesh) -> Any:
    def insert(stack: Any, new: Any, index: Any) -> Any:
        return jax.tree.map(
            lambda x, y: lax.dynamic_update_index_in_dim(x, y, index, 0), stack, new
        )

    own = PartitionSpec(RANKS)
    return jax.shard_map(insert, mesh=mesh, in_specs=(own, own, PartitionSpec()), out_specs=own)(
        stack, new, index
    )
