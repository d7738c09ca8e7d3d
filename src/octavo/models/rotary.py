"""Rotary frequencies, with the scalings that stretch a model's context."""

import math

from octavo.models.fields import Fields
from octavo.spec.config import Rotary
from octavo.spec.errors import shown


def read_rotary(fields: Fields, head_size: int, length: int) -> tuple[Rotary, int]:
    """Returns the frequencies, and the context length that they reach."""
    # Transformers 5 writes `rope_parameters`; earlier ones, `rope_scaling` and `rope_theta`.
    given = fields.get("rope_parameters", dict, {}) | fields.get("rope_scaling", dict, {})
    rope = Fields(given, fields.origin)
    theta = rope.number("rope_theta", None) or fields.number("rope_theta", 10_000.0)
    if rope.number("partial_rotary_factor", fields.number("partial_rotary_factor", 1)) != 1:
        fields.refuse("partial_rotary_factor must be 1")
    if head_size % 2 or theta <= 1:
        fields.refuse("rotary embeddings need an even head size and rope_theta above 1")
    plain = [theta ** (-i / head_size) for i in range(0, head_size, 2)]

    kinds = (rope.get(key, str, "default").lower() for key in ("rope_type", "type"))
    kind = next((each for each in kinds if each != "default"), "default")
    if kind == "default":
        return Rotary(tuple(plain)), length
    if kind not in ("linear", "llama3", "yarn"):
        fields.refuse(f"rotary scaling {shown(kind)} is not one of linear, llama3, yarn")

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
    return Rotary(blend, scale), reach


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
