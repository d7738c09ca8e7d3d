"""The weights on the mesh. Those of the layers are stacked, so that one loop runs them all.

The ranks' shares lie end to end along the first axis of each array, however a weight is split.
"""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from octavo.backends.arrays import NUMPY_TYPES
from octavo.backends.shards import ShardReader
from octavo.backends.tpu import matrices
from octavo.backends.tpu.ops import RANKS
from octavo.graph.sharding import weight_table
from octavo.spec.plan import Plan
from octavo.spec.weights import Quantized, ReadWeight, Weight


class Parameters(NamedTuple):
    outer: dict[str, Any]
    layers: dict[str, Any]  # by `stack_of`


def stack_of(weight: Weight) -> str:
    """Layers may keep a weight in different shapes and formats, each of which has a stack."""
    return f"{weight.name} {weight.rows}x{weight.columns} {weight.format}"


def shapes(plan: Plan, mesh: Mesh) -> Parameters:
    table = weight_table(plan.config, mesh.size)
    depths = Counter(stack_of(weight) for weight in table if weight.layer is not None)
    found = Parameters({}, {})
    for weight in table:
        if weight.layer is None:
            found.outer[weight.name] = spread(_share_shape(plan, weight), mesh, 0)
        elif (name := stack_of(weight)) not in found.layers:
            stack = jax.tree.map(
                lambda x, depth=depths[name]: x.update(shape=(depth, *x.shape)),
                _share_shape(plan, weight),
            )
            found.layers[name] = spread(stack, mesh, 0)
    return found


def _share_shape(plan: Plan, weight: Weight) -> Any:
    if weight.columns is None:
        return jax.ShapeDtypeStruct((weight.rows,), np.float32)
    if weight.format is None:
        return jax.ShapeDtypeStruct((weight.rows, weight.columns), NUMPY_TYPES[plan.dtype])
    return matrices.packed_shapes(weight.format, weight.rows, weight.columns)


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
    wanted, depths = shapes(plan, mesh), Counter[str]()
    loaded = Parameters({}, zeros(wanted.layers))
    for weight, shares in _shares(plan, table, read):
        name = weight.name if weight.layer is None else stack_of(weight)
        if weight.layer is None:
            loaded.outer[name] = jax.tree.map(_join, wanted.outer[name], *shares)
            continue
        layer = jax.tree.map(_join, wanted.layers[name], *jax.tree.map(lambda x: x[None], shares))
        stack = _insert(loaded.layers[name], layer, depths[name], mesh)
        loaded.layers[name] = jax.block_until_ready(stack)  # or copies could pile up
        depths[name] += 1
    return loaded


def _shares(
    plan: Plan, table: list[Weight], read: ReadWeight
) -> Iterator[tuple[Weight, list[Any]]]:
    """Each weight is read once, and cut for each rank."""

    def held(weight: Weight, start: int, stop: int) -> Any:
        if not isinstance(whole, Quantized):
            return whole[start:stop]
        return jax.tree.map(lambda x: x[start:stop] if x.ndim == 2 else x, whole)

    readers = [ShardReader(held, plan.config, plan.ranks, each) for each in range(plan.ranks)]
    for weight, share in zip(table, weight_table(plan.config, plan.ranks), strict=True):
        whole = read(weight, 0, weight.rows)
        parts = [reader(share, 0, share.rows) for reader in (readers if readers[1:] else [held])]
        yield share, [matrices.pack(x, share.format) if share.format else x for x in parts]


def _join(like: Any, *shares: np.ndarray) -> jax.Array:
    return jax.device_put(np.concatenate(shares).astype(like.dtype, copy=False), like.sharding)


@functools.partial(jax.jit, donate_argnums=0, static_argnums=3)
def _insert(stack: Any, layer: Any, index: int, mesh: Mesh) -> Any:
    def insert(stack: Any, layer: Any, index: Any) -> Any:
        return jax.tree.map(
            lambda x, y: lax.dynamic_update_index_in_dim(x, y, index, 0), stack, layer
        )

    own = PartitionSpec(RANKS)
    return jax.shard_map(insert, mesh=mesh, in_specs=(own, own, PartitionSpec()), out_specs=own)(
        stack, layer, index
    )
