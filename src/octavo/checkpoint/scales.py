"""Reads a checkpoint's static scales for an FP8 cache."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

from octavo.checkpoint.source import Source
from octavo.console import log
from octavo.spec.errors import OctavoError
from octavo.spec.formats import Encoding, LayerScales
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Plan

if TYPE_CHECKING:
    from octavo.checkpoint.files import Stored

# Those of compressed-tensors, ModelOpt, Quark and older tools. The first that is there counts.
_SPELLINGS = ("{0}_scale", "{0}_proj.{0}_scale", "{0}_proj.output_scale", "kv_scale")
_NAME = re.compile(r"(?:layers|h)\.(\d+)\.(?:self_attn|attn|mixer)\.(?:attn\.)?(.+_scale)")
_LEAST, _MOST = 1e-30, 1e30  # so that a scale's inverse and its products stay finite

_Found = dict[tuple[int, str], "Stored"]  # by layer and side


def with_scales(options: EngineOptions, plan: Plan, source: Source) -> Plan:
    layers = plan.kv_format.layers
    if options.dummy_weights or not any(each.static for pair in layers for each in pair):
        return plan
    found = _find(plan, source)
    if not found:
        # The checkpoint's own scheme promises scales; a flag does not.
        say = log.warning if plan.config.fp8_cache else log.info
        say("KV cache scales: 1.0, as %s has none. --kv-cache-dtype int8 needs none.", source.name)
        return plan

    def side(layer: int, name: str, encoding: Encoding) -> tuple[float, ...]:
        if layer not in plan.config.specs:
            return ()
        if not encoding.static:
            return (1.0,) * plan.config.specs[layer].kv_heads
        name = "k" if plan.config.specs[layer].rope_size else name  # one is for all of a latent
        # Checkpoints fit values to e4m3's range, and the same bits mean half as much in e4m3fnuz.
        factor = 2 if encoding is Encoding.E4M3FNUZ else 1
        return tuple(factor * each for each in _read(found, layer, name, plan, source))

    scales = tuple(
        LayerScales(side(index, "k", k), side(index, "v", v)) for index, (k, v) in enumerate(layers)
    )
    names = dict.fromkeys(re.split(r"\.\d+\.", each.key)[-1] for each in found.values())
    log.info("KV cache scales: from the tensors %s of %s", " and ".join(names), source.name)
    return replace(plan, kv_scales=scales)


def _find(plan: Plan, source: Source) -> _Found:
    from octavo.checkpoint.files import TensorFiles

    tensors = TensorFiles(source, plan.config.naming).tensors
    spelt = {
        (int(match[1]), match[2]): stored
        for name, stored in tensors.items()
        if (match := _NAME.fullmatch(name))
    }
    return {
        (layer, side): spelt[layer, spelling.format(side)]
        for layer in range(plan.config.layers)
        for side in "kv"
        for spelling in reversed(_SPELLINGS)
        if (layer, spelling.format(side)) in spelt
    }


def _read(found: _Found, layer: int, side: str, plan: Plan, source: Source) -> list[float]:
    """A scale for each KV head."""

    def refuse(problem: str) -> NoReturn:
        raise OctavoError(
            f"the cache scales of {source.name} are broken in layer {layer}: {problem}. Download "
            "the model again, or pass --kv-cache-dtype int8, which needs none."
        )

    stored, heads = found.get((layer, side)), plan.config.specs[layer].kv_heads
    if stored is None:
        refuse(f"it has no scale for {side.upper()}")
    scales: list[float] = stored.array().astype(float).ravel().tolist()
    if len(scales) not in (1, heads):
        refuse(
            f"{stored.key} has {len(scales)} values, not one or one for each of {heads} KV heads"
        )
    for scale in scales:
        if not _LEAST <= scale <= _MOST:
            refuse(f"{stored.key} holds {scale:g}, and a scale must be finite and above 0")
    return scales * (heads // len(scales))
