"""The activation of an MLP, or of an expert's."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from octavo.spec import ops
from octavo.spec.ops import Activation

_ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    Activation.SILU: jax.nn.silu,
    Activation.GELU: functools.partial(jax.nn.gelu, approximate=False),
    Activation.GELU_TANH: jax.nn.gelu,
    Activation.QUICK_GELU: lambda x: x * jax.nn.sigmoid(ops.QUICK_GELU_SLOPE * x),
    Activation.RELU: jax.nn.relu,
    Activation.RELU2: lambda x: jax.nn.relu(x) ** 2,
}


def activate(op: ops.Activate, x: Array) -> Array:
    if not op.gated:
        return _ACTIVATIONS[op.function](x)
    gate, up = jnp.split(x, 2, axis=1)
    if op.limit:
        gate, up = jnp.minimum(gate, op.limit), up.clip(-op.limit, op.limit) + 1
    return _ACTIVATIONS[op.function](gate) * up
