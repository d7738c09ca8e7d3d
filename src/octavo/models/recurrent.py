"""What the hybrid families have in common: the kinds of their layers, and Mamba-2."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from octavo.graph.builder import Builder, Value, cuts
from octavo.spec.errors import shown
from octavo.spec.fields import Fields
from octavo.spec.layers import RecurrenceSpec
from octavo.spec.ops import Activation
from octavo.spec.weights import Role

ATTENTION, RECURRENT = "full_attention", "linear_attention"

_OLDER = {"attention": ATTENTION, "mamba": RECURRENT}
_MOST_TAPS = 16
_MOST_HEADS, _LARGEST_HEAD = 1024, 256


def layer_kinds(
    fields: Fields,
    usual: Sequence[str],
    known: Sequence[str] = (ATTENTION, RECURRENT),
    key: str = "layer_types",
) -> list[str]:
    """By the config's list or, without one, the `usual` kinds. Those say how many there are."""
    given = fields.get(key, list, []) or usual
    kinds = [_OLDER.get(str(each), each) for each in given[: len(usual)]]
    if len(kinds) < len(usual):
        fields.refuse(f"{key} has {len(kinds)} items for {len(usual)} layers")
    if unknown := [each for each in kinds if each not in known]:
        fields.refuse(f"{key} has {shown(unknown[0])}, not one of {', '.join(known)}")
    if ATTENTION not in kinds:
        fields.refuse(f"{key} has no layer of attention, and Octavo needs one")
    return kinds


def read_recurrence(fields: Fields, **defaults: int) -> RecurrenceSpec:
    """Takes the config's keys in the order of the spec's fields."""
    limits = _MOST_HEADS, _MOST_HEADS, _LARGEST_HEAD, _LARGEST_HEAD
    sizes = zip(defaults.items(), limits, strict=True)
    spec = RecurrenceSpec(*(fields.size(key, usual, high=most) for (key, usual), most in sizes))
    if spec.heads % spec.key_heads:
        fields.refuse("{} must be a multiple of {}".format(*defaults))
    return spec


def read_taps(fields: Fields, key: str, usual: int = 4) -> int:
    return int(fields.size(key, usual, low=2, high=_MOST_TAPS))


def check_silu(fields: Fields, key: str) -> None:
    if fields.activation(key, "silu") is not Activation.SILU:
        fields.refuse(f"{key} must be silu, the only one that Octavo has for a convolution")


def check_time_steps(fields: Fields) -> None:
    """Transformers 5 writes infinity as an object."""
    low, *high = fields.get("time_step_limit", list, []) or (0, math.inf)
    if low != 0 or high not in ([math.inf], [{"__float__": "Infinity"}]):
        fields.refuse("time_step_limit is set, and Octavo does not clip time steps")


@dataclass(frozen=True)
class Mamba:
    spec: RecurrenceSpec  # C and B are its queries and keys, and their groups its key heads
    taps: int
    convolution_bias: bool
    bias: bool
    epsilon: float

    def mix(self, g: Builder, x: Value, module: str) -> Value:
        spec, bias = self.spec, self.bias
        keys, _, inner = spec.sections
        z, v, k, q, dt = cuts(f"{module}.in_proj", (inner, inner, keys, keys, spec.heads))
        qkv = g.linear(x, Role.QKV, [q, k, v], spec.sections, bias=bias, head_size=spec.sizes)
        filters = cuts(f"{module}.conv1d", (inner, keys, keys))[::-1]
        qkv = g.convolve(qkv, filters, spec.sections, spec.sizes, self.taps, self.convolution_bias)
        y = g.recur(qkv, g.linear(x, Role.GATES, [dt], (spec.heads,), bias=bias), spec, module)
        gate = g.linear(x, Role.QKV, [z], (inner,), bias=bias, head_size=spec.value_size)
        y *= g.activate(gate, Activation.SILU)
        if spec.key_heads == 1:
            y = g.norm(y, f"{module}.norm", self.epsilon, across_heads=spec.value_size)
        else:
            y = g.norm(y, None, self.epsilon, size=inner // spec.key_heads)
            y = g.scale_by_weight(y, f"{module}.norm.weight", spec.value_size)
        return g.linear(y, Role.OUT, [f"{module}.out_proj"], (x.width,), bias=bias)
