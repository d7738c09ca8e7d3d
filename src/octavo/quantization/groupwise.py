"""Reads the configs of GPTQ, AWQ and AutoRound."""

import re
from itertools import chain
from typing import Any

from octavo.quantization.modules import Module, regex
from octavo.quantization.reading import (
    Method,
    UnsupportedError,
    group_size,
    integers,
    require,
)
from octavo.spec.fields import Fields
from octavo.spec.formats import Encoding
from octavo.spec.weights import Packing, Storage, WeightFormat

_SPECIAL = re.compile(r"[^\w.]")  # makes a name a pattern


def gptq(fields: Fields, dtype: Encoding) -> Method:
    layout = fields.word("checkpoint_format", "format") or "gptq"
    if fields.get("is_marlin_format", bool, False):
        layout = "marlin"
    require("the layout", layout, "gptq", "gptq-v2")
    require("pack_dtype", fields.word("pack_dtype").removeprefix("torch."), "", "int32")
    return _groupwise("gptq", fields, Packing.GPTQ if layout == "gptq" else Packing.GPTQ_V2)


def awq(fields: Fields, dtype: Encoding) -> Method:
    require("the layout", fields.word("version", "checkpoint_format", "format"), "", "gemm")
    if fields.word("backend") == "llm-awq":
        raise UnsupportedError("in the layout 'llm-awq'")
    older = {"bits": fields.raw.get("w_bit"), "group_size": fields.raw.get("q_group_size")}
    sym = {"sym": not fields.get("zero_point", bool, True), "desc_act": False}
    return _groupwise("awq", Fields(older | dict(fields.raw) | sym, fields.origin), Packing.AWQ)


def auto_round(fields: Fields, dtype: Encoding) -> Method:
    layout = fields.word("packing_format", "backend") or "auto-round:auto-gptq"
    packings = {
        "auto-round": Packing.GPTQ_V2,
        "auto-round:gptqmodel": Packing.GPTQ_V2,
        "auto-round:auto-gptq": Packing.GPTQ,
        "auto-round:auto-awq": Packing.AWQ,
    }
    require("the layout", layout, *packings)
    require("data_type", fields.word("data_type"), "", "int")
    return _groupwise("awq" if layout.endswith("awq") else "gptq", fields, packings[layout])


def _groupwise(name: str, fields: Fields, packing: Packing) -> Method:
    """GPTQ and AWQ. GPTQModel's `dynamic` and AutoRound's `extra_config` override by module."""
    dynamic, extra = (fields.section(key) for key in ("dynamic", "extra_config"))
    left = [regex(fields, key[2:]) for key in dynamic.raw if key.startswith("-:")]
    overrides = [
        (regex(fields, key.removeprefix("+:")).match, dynamic.get(key, dict, {}))
        for key in dynamic.raw
        if not key.startswith("-:")
    ]
    named = {key: extra.get(key, dict, {}) for key in extra.raw}  # there may be one for each expert
    overrides += [(regex(fields, k).fullmatch, named[k]) for k in named if _SPECIAL.search(k)]
    listed = fields.get("modules_in_block_to_quantize", list, [])
    inner = [each for item in listed for each in (item if isinstance(item, list) else [item])]
    endings = tuple(f".{each}" for each in inner) or ("",)

    def covers(module: Module) -> bool:
        names = module.name, *module.aliases
        if any(pattern.match(name) for pattern in left for name in names):
            return False
        if module.layer is not None:
            return any(f".{name}".endswith(endings) for name in names)
        return module.name == "lm_head" and (
            fields.get("lm_head", bool, False) or "lm_head" in extra.raw
        )

    def storage(module: Module) -> Storage | None:
        names = module.name, *module.aliases
        found = (new for match, new in overrides if any(map(match, names)))
        own: dict[str, Any] = next(chain((named[n] for n in names if n in named), found), {})
        settings = Fields(dict(fields.raw) | own, fields.origin)
        bits = settings.size("bits", 4, high=32)
        if bits >= 16:
            return None
        group = group_size(settings, module, 128)
        # With static groups, act-order changes only the order in which columns were rounded.
        reordered = settings.get("desc_act", bool, False) and group < module.columns
        format = WeightFormat(
            integers(bits, *([4] if packing is Packing.AWQ else [4, 8])),
            group,
            Encoding.FLOAT16,
            zero_points=not settings.get("sym", bool, False),
            reordered=reordered and not settings.get("static_groups", bool, False),
        )
        return Storage(packing, format)

    return Method(name, covers, storage, fields.size("act_bits", 16) < 16)
