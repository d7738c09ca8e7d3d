"""RoPE frequencies, with the scalings that stretch a model's context."""

import math

from octavo.spec.config import Rope
from octavo.spec.errors import shown
from octavo.spec.fields import Fields
from octavo.spec.keys import HARMLESS_IN_ROTARY

_THETA = 10_000.0


def read_rope(fields: Fields, head_size: int, length: int) -> tuple[Rope, int]:
    """Returns the frequencies, and the context length that they reach."""
    rope = _settings(fields)
    found = _read(fields, rope, head_size, length)
    rope.warn_of_unread(HARMLESS_IN_ROTARY)
    return found


def _settings(fields: Fields) -> Fields:
    """Transformers 5 writes `rope_parameters`; earlier ones, `rope_scaling`, which wins."""
    new, old = fields.get("rope_parameters", dict, {}), fields.get("rope_scaling", dict, {})
    given = new | old
    if old.keys() & {"rope_type", "type"}:
        given = {"rope_theta": new.get("rope_theta")} | old
    theta = new.get("rope_theta")
    if old and "rope_theta" not in old and theta not in (None, fields.number("rope_theta", _THETA)):
        fields.warn("rope_theta is kept from rope_parameters, which rope_scaling would replace")
    if nested := [key for key, value in given.items() if isinstance(value, dict)]:
        fields.refuse(f"rotary settings for {shown(nested[0])} alone are not supported")
    return fields.within(given, f"the rotary settings in {fields.origin}")


def _read(fields: Fields, rope: Fields, head_size: int, length: int) -> tuple[Rope, int]:
    outer = fields.number("rope_theta", None)
    theta = rope.number("rope_theta", outer or _THETA)
    if outer not in (None, theta):
        fields.warn(f"rope_theta is {outer:g}, but that of the rotary settings wins: {theta:g}")
    if rope.number("partial_rotary_factor", fields.number("partial_rotary_factor", 1)) != 1:
        fields.refuse("partial_rotary_factor must be 1")
    if head_size % 2 or theta <= 1:
        fields.refuse("RoPE needs an even head size and rope_theta above 1")
    plain = [theta ** (-i / head_size) for i in range(0, head_size, 2)]

    kind = rope.word("rope_type", "type") or "default"
    if kind == "dynamic":
        # It sets in only beyond `length`, and would there change the keys that are in the cache.
        rope.number("factor")
    if kind in ("default", "dynamic"):
        return Rope(tuple(plain)), length
    if kind not in ("linear", "llama3", "yarn"):
        fields.refuse(f"rotary scaling {shown(kind)} is not one of dynamic, linear, llama3, yarn")

    key = "original_max_position_embeddings"
    trained = fields.size(key, None) or rope.size(key, length)
    factor = rope.number("factor", length / trained) if kind == "yarn" else rope.number("factor")
    if kind == "linear":
        kept, scale = [0.0] * len(plain), 1.0
    elif kind == "llama3":
        kept, scale = _llama3(rope, plain, trained), 1.0
    else:
        kept, scale = _yarn(rope, head_size, theta, trained), _yarn_scale(rope, factor)
    blend = tuple(f * (keep + (1 - keep) / factor) for f, keep in zip(plain, kept, strict=True))
    reach = length if kind == "llama3" else max(length, int(min(trained * factor, 2**30)))
    return Rope(blend, scale), reach


def _ramp(x: float, low: float, high: float) -> float:
    return min(max((x - low) / ((high - low) or 1e-3), 0.0), 1.0)


def _llama3(rope: Fields, frequencies: list[float], trained: int) -> list[float]:
    """The share of each frequency that stays unscaled: more, the more turns it made in training."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    return [_ramp(trained * f / math.tau, low, high) for f in frequencies]


def _yarn(rope: Fields, head_size: int, theta: float, trained: int) -> list[float]:
    """The same share, on a ramp over the channels."""

    def channel(turns: float) -> float:
        return head_size / 2 * math.log(trained / (turns * math.tau), theta)

    low, high = channel(rope.number("beta_fast", 32)), channel(rope.number("beta_slow", 1))
    if rope.get("truncate", bool, True):
        low, high = math.floor(low), math.ceil(high)
    return [1 - _ramp(i, max(low, 0), min(high, head_size - 1)) for i in range(head_size // 2)]


def _yarn_scale(rope: Fields, factor: float) -> float:
    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    default = growth(1)
    if rope.raw.get("mscale") and rope.raw.get("mscale_all_dim"):
        default = growth(rope.number("mscale")) / growth(rope.number("mscale_all_dim"))
    return float(rope.number("attention_factor", default))
