"""The weights on the mesh. Those of the layers are stacked, so that one loop runs them all."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from octavo import models
from octavo.backends.arrays import NUMPY_TYPES
from octavo.backends.tpu.ops import RANKS
from octavo.spec.config import ModelConfig
from octavo.spec.model import ReadWeight, Split, Weight
from octavo.spec.plan import Plan


class Parameters(NamedTuple):
    outer: dict[str, Any]
    layers: dict[str, Any]


def shapes(plan: Plan, mesh: Mesh) -> Parameters:
    """The ranks' shares lie side by side along the axis that is split."""
    config = plan.config.shard(mesh.size)
    found = Parameters({}, {})
    for weight in models.family_of(config).weights(config):
        shape = [weight.rows, weight.columns] if weight.columns else [weight.rows]
        axes: list[str | None] = [None] * len(shape)
        if weight.split:
            axis = int(weight.split is Split.COLUMNS)
            shape[axis], axes[axis] = shape[axis] * mesh.size, RANKS
        if weight.layer is not None:
            shape, axes = [config.layers, *shape], [None, *axes]
        dtype = NUMPY_TYPES[plan.dtype] if weight.columns else np.float32
        sharding = NamedSharding(mesh, PartitionSpec(*axes))
        group = found.outer if weight.layer is None else found.layers
        group[weight.name] = jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
    return found


def zeros(shapes: Any) -> Any:
    """Each device makes its own share, so that none ever holds a second."""
    return jax.jit(
        lambda: jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes),
        out_shardings=jax.tree.map(lambda x: x.sharding, shapes),
    )()


def load(plan: Plan, mesh: Mesh, table: list[Weight], read: ReadWeight) -> Parameters:
    wanted = shapes(plan, mesh)
    loaded = Parameters({}, zeros(wanted.layers))
    for weight in table:
        name = weight.name
        shape = (wanted.outer if weight.layer is None else wanted.layers)[name]
        array = np.asarray(read(weight, 0, weight.rows), shape.dtype)
        array = _arrange(array, weight, plan.config, mesh.size)
        if weight.layer is None:
            loaded.outer[name] = jax.device_put(array, shape.sharding)
        else:
            layer = jax.device_put(array[None], shape.sharding)
            stack = _insert(loaded.layers[name], layer, weight.layer)
            loaded.layers[name] = stack.block_until_ready()  # or copies could pile up
    return loaded


@functools.partial(jax.jit, donate_argnums=0)
def _insert(stack: jax.Array, layer: jax.Array, index: int) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(stack, layer, index, axis=0)


def _arrange(array: np.ndarray, weight: Weight, config: ModelConfig, ranks: int) -> np.ndarray:
    """Puts each rank's share in one piece. Zeros make uneven shares equal."""
    if weight.split is None or ranks == 1:
        return array
    axis = int(weight.split is Split.COLUMNS)
    if weight.split is Split.HEADS:
        heads = array.reshape(-1, config.head_size, *array.shape[1:])
        q, k, v = np.split(heads, [config.heads, config.heads + config.kv_heads])
        copies = max(ranks // config.kv_heads, 1)
        parts = [q, k.repeat(copies, axis=0), v.repeat(copies, axis=0)]
        parts = [part.reshape(-1, *array.shape[1:]) for part in parts]
    else:
        parts = np.split(array, 2) if weight.gated else [array]
    shares = []
    for part in parts:
        padding = [(0, -size % ranks * (i == axis)) for i, size in enumerate(part.shape)]
        shares.append(np.split(np.pad(part, padding), ranks, axis))
    return np.concatenate([share[rank] for rank in range(ranks) for share in shares], axis)
