"""RoPE frequencies, with the scalings that stretch a model's context."""

import math
from collections.abc import Mapping
from typing import Any

from octavo.spec.errors import shown
from octavo.spec.fields import Fields
from octavo.spec.keys import HARMLESS_IN_ROTARY
from octavo.spec.ops import Rope

WANTED_LENGTH = "_max_model_len"  # beside config.json's own keys

_THETA = 10_000.0
_TRAINED = "original_max_position_embeddings"
_KINDS = ("dynamic", "linear", "llama3", "longrope", "proportional", "yarn")
_LAYER_TYPES = ("full_attention", "sliding_attention")


def read_rope(
    fields: Fields, head_size: int, length: int, theta: float = _THETA, partial: float | None = None
) -> tuple[Rope, int]:
    """Returns RoPE, and the context length that it reaches.

    `theta` and `partial`, the share of a head that rotates, are the family's defaults. A family
    that gives no share takes none from the config.
    """
    return make_rope(fields, rope_settings(fields), head_size, length, theta, partial)


def read_ropes_by_layer(
    fields: Fields, head_size: int, length: int, full_theta: float, sliding_theta: float
) -> tuple[Rope, Rope]:
    """For full and for sliding layers. `rope_scaling` and `rope_theta` are the former's alone."""
    given = fields.section("rope_parameters")
    full, sliding = (given.get(each, dict, {}) for each in _LAYER_TYPES)
    given.warn_of_unread(HARMLESS_IN_ROTARY)
    full = {"rope_theta": fields.number("rope_theta", full_theta)} | full
    old = fields.get("rope_scaling", dict, {})
    if "type" in old:  # or the `rope_type` that it replaces would win
        full.pop("rope_type", None)
    origin = f"the rotary settings in {fields.origin}"
    outer = fields.within({WANTED_LENGTH: fields.raw.get(WANTED_LENGTH)})
    first, second = (
        make_rope(outer, fields.within(each, origin), head_size, length, sliding_theta)[0]
        for each in (full | old, sliding)
    )
    return first, second


def rope_settings(fields: Fields, usual: Mapping[str, Any] | None = None) -> Fields:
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
    return fields.within(given or usual or {}, f"the rotary settings in {fields.origin}")


def make_rope(
    fields: Fields,
    rope: Fields,
    head_size: int,
    length: int,
    theta: float = _THETA,
    partial: float | None = None,
) -> tuple[Rope, int]:
    """The second half of `read_rope`, for a family that has keys of its own in the settings."""
    outer = fields.number("rope_theta", None)
    theta = rope.number("rope_theta", outer or theta)
    if outer not in (None, theta):
        fields.warn(f"rope_theta is {outer:g}, but that of the rotary settings wins: {theta:g}")
    key = "partial_rotary_factor"
    share = rope.number(key, fields.number(key, partial or 1))
    proportional = rope.word("rope_type", "type") == "proportional"
    if share > 1 or (share != 1 and not (partial or proportional)):
        fields.refuse(f"{key} must be {'at most ' * bool(partial or proportional)}1")
    size = head_size if proportional else int(head_size * share)
    if size % 2 or not size or theta <= 1:
        fields.refuse("RoPE needs an even number of channels and rope_theta above 1")
    frequencies, scale, reach = _scaled(fields, rope, size, theta, length)
    if proportional:  # the slowest pairs stand still
        frequencies = [f * (i < share * size // 2) for i, f in enumerate(frequencies)]
    rope.warn_of_unread(HARMLESS_IN_ROTARY)
    return Rope(head_size, tuple(frequencies), scale), reach


def _scaled(
    fields: Fields, rope: Fields, size: int, theta: float, length: int
) -> tuple[list[float], float, int]:
    plain = [theta ** (-i / size) for i in range(0, size, 2)]
    kind = rope.word("rope_type", "type") or "default"
    if kind == "dynamic":
        # It sets in only beyond `length`, and would there change the keys that are in the cache.
        rope.number("factor")
    if kind in ("default", "dynamic"):
        return plain, 1.0, length
    if kind == "proportional":
        return [each / rope.number("factor", 1) for each in plain], 1.0, length
    if kind not in _KINDS:
        fields.refuse(f"rotary scaling {shown(kind)} is not one of {', '.join(_KINDS)}")

    trained = fields.size(_TRAINED, None) or rope.size(_TRAINED, length)
    if kind == "longrope":
        return _longrope(fields, rope, plain, trained, length)
    factor = rope.number("factor", length / trained) if kind == "yarn" else rope.number("factor")
    if kind == "linear":
        kept, scale = [0.0] * len(plain), 1.0
    elif kind == "llama3":
        kept, scale = _llama3(rope, plain, trained), 1.0
    else:
        kept, scale = _yarn(rope, size, theta, trained), _yarn_scale(rope, factor)
    blend = [f * (keep + (1 - keep) / factor) for f, keep in zip(plain, kept, strict=True)]
    reach = length if kind == "llama3" else max(length, int(min(trained * factor, 2**30)))
    return blend, scale, reach


def _longrope(
    fields: Fields, rope: Fields, plain: list[float], trained: int, length: int
) -> tuple[list[float], float, int]:
    """Transformers changes the factors once a sequence passes the trained length, which would
    spoil the keys in a cache. Here the context that was asked for chooses them, once."""
    lists = {key: rope.get(key, list) for key in ("short_factor", "long_factor")}
    for key, factors in lists.items():
        if len(factors) != len(plain):
            rope.refuse(f"{key} has {len(factors)} items, not {len(plain)}")
        for each in factors:
            rope.within({key: each}).number(key)
    wanted = fields.raw.get(WANTED_LENGTH) or 0
    if long := trained < min(length, wanted):
        rope.warn(f"long_factor applies to all sequences, also to those within {trained} tokens")
    elif trained < length and wanted <= 0:
        rope.warn(f"the context is {trained} tokens. --max-model-len takes up to {length}")
    stretch = max(rope.number("factor", length / trained), 1)
    scale = math.sqrt(1 + math.log(stretch) / math.log(max(trained, 2)))
    factors = lists["long_factor" if long else "short_factor"]
    frequencies = [f / factor for f, factor in zip(plain, factors, strict=True)]
    reach = length if long else min(trained, length)
    return frequencies, rope.number("attention_factor", scale), reach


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


def yarn_growth(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn_scale(rope: Fields, factor: float) -> float:
    default = yarn_growth(factor)
    if rope.raw.get("mscale") and rope.raw.get("mscale_all_dim"):
        own, every = (yarn_growth(factor, rope.number(key)) for key in ("mscale", "mscale_all_dim"))
        default = own / every
    return float(rope.number("attention_factor", default))
