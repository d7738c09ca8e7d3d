"""Reads how a checkpoint's weights are quantized, as far as their size depends on it."""

import re
from dataclasses import replace

from octavo.models.fields import Fields
from octavo.spec.config import ModelConfig, Quantization
from octavo.spec.errors import OctavoError, shown
from octavo.spec.formats import Encoding
from octavo.spec.model import Weight, WeightFormat


def with_formats(table: list[Weight], config: ModelConfig, prefix: str) -> list[Weight]:
    scheme = config.quantization
    if scheme is None:
        return table
    codes = Encoding.INT4 if scheme.bits <= 4 else Encoding.INT8
    scales = Encoding.FLOAT32 if scheme.scale_bits == 32 else Encoding.FLOAT16

    def format_of(weight: Weight) -> WeightFormat | None:
        eligible = weight.layer is not None or (scheme.head and weight.name == "head")
        modules = [prefix + part.source.removesuffix(".weight") for part in weight.parts]
        if not eligible or not weight.columns:
            return None
        if any(re.match(pattern, name) for pattern in scheme.skipped for name in modules):
            return None
        group = min(scheme.group or weight.columns, weight.columns)
        return WeightFormat(codes, group, scales, scheme.zero_points, scheme.reordered)

    return [replace(weight, format=format_of(weight)) for weight in table]


def read_quantization(model_fields: Fields, model: str) -> Quantization | None:
    raw = model_fields.get("quantization_config", dict, None)
    if not raw:
        return None
    fields = Fields(raw, model_fields.origin)
    method = fields.get("quant_method", str, "").strip().lower().replace("_", "-")
    if method not in _READERS:
        raise OctavoError(
            f"{model} has weights quantized with {shown(raw.get('quant_method'))}, which Octavo "
            "can neither load nor size. Use the model's 16-bit checkpoint."
        )
    return _READERS[method](fields)


def _gptq(fields: Fields) -> Quantization:
    return Quantization(
        "gptq",
        bits=fields.size("bits", 4, high=8),
        group=_group(fields, 128),
        zero_points=True,  # stored even when symmetric
        reordered=fields.get("desc_act", bool, False),
        head=fields.get("lm_head", bool, False),
        skipped=_skipped(fields),
    )


def _awq(fields: Fields) -> Quantization:
    return Quantization(
        "awq",
        bits=fields.size("bits", 4, high=8),
        group=_group(fields, 128),
        zero_points=fields.get("zero_point", bool, True),
        skipped=_skipped(fields),
    )


def _fp8(fields: Fields) -> Quantization:
    rows, group = _block(fields, "weight_block_size")
    return Quantization("fp8", 8, group, rows, scale_bits=32, skipped=_skipped(fields))


def _compressed_tensors(fields: Fields) -> Quantization:
    groups = Fields(fields.get("config_groups", dict, {}), fields.origin)
    stored = (Fields(groups.get(name, dict, {}), fields.origin) for name in groups.raw)
    schemes = [Fields(each.get("weights", dict, {}), fields.origin) for each in stored]
    # Of several schemes the widest stands for all, so that the size errs on the safe side.
    widest = max(schemes, key=lambda each: each.size("num_bits", 0, high=16), default=fields)
    rows, group = _block(widest, "block_structure")
    return Quantization(
        "compressed-tensors",
        bits=widest.size("num_bits", 16, high=16),
        group=group or _group(widest, -1),
        group_rows=rows or (None if widest.get("strategy", str, "") == "tensor" else 1),
        zero_points=not widest.get("symmetric", bool, True),
        reordered=widest.raw.get("actorder") in (True, "group", "dynamic"),
        skipped=_skipped(fields),
    )


def _group(fields: Fields, default: int) -> int | None:
    size = fields.size("group_size", default, low=-1)
    return size if size > 0 else None


def _block(fields: Fields, key: str) -> tuple[int | None, int | None]:
    block = fields.get(key, list, None)
    if block is None:
        return None, None
    if len(block) != 2 or not all(type(side) is int and side > 0 for side in block):
        fields.refuse(f"{key} must be two whole numbers above 0, not {shown(block)}")
    return block[0], block[1]


def _skipped(fields: Fields) -> tuple[str, ...]:
    """A module is named by some of its dotted parts or, after `re:`, by a regular expression."""
    patterns = []
    for key in ("modules_to_not_convert", "ignored_layers", "ignore"):
        for name in map(str, fields.get(key, list, [])):
            pattern = name[3:] if name.startswith("re:") else rf"(.*\.)?{re.escape(name)}(\.|$)"
            try:
                re.compile(pattern)
            except (re.error, OverflowError, RecursionError):
                fields.refuse(f"{key} holds {shown(name)}, which is no regular expression")
            patterns.append(pattern)
    return tuple(patterns)


_READERS = {"gptq": _gptq, "awq": _awq, "fp8": _fp8, "compressed-tensors": _compressed_tensors}
