"""Chooses the format in which each quantized weight is kept.

Every choice keeps the checkpoint's values. A fused weight takes a format that holds all its parts,
a group that ranks would cut becomes several with the same scale, and a weight that no format can
hold is kept in the model's dtype.
"""

import math
from dataclasses import replace
from functools import lru_cache

from octavo.graph.sharding import weight_table
from octavo.spec.config import ModelConfig
from octavo.spec.formats import Encoding
from octavo.spec.weights import Packing, Quantization, Role, Split, Storage, Weight, WeightFormat

AT_LOAD = {"int8": Encoding.INT8, "int4": Encoding.INT4, "fp8": Encoding.E4M3}

_GROUP_AT_LOAD = 32
_HEAD_GROUP = 64  # of the 8-bit head of a 4-bit model
_PLAIN_AT_LOAD = (Role.POSITIONS, Role.TOKEN_TYPES, Role.ROUTER, Role.GATES, Role.LATENT)
_SMALLEST_GROUP = 16  # that regrouping may make; below it the scales undo the saving
_MOST_PADDING = 128  # columns of a rank's MLP


def with_formats(config: ModelConfig, method: str | None = None, ranks: int = 1) -> ModelConfig:
    """Chooses formats that `ranks` can share: for the checkpoint's method, or for one at load."""
    if config.quantization is None and method is None:
        return config
    return replace(config, quantization=_scheme(config, method, ranks))


@lru_cache(maxsize=8)  # planning asks again for each setting that it tries
def _scheme(config: ModelConfig, method: str | None, ranks: int) -> Quantization:
    table = weight_table(replace(config, quantization=None))
    return _choose(config.quantization or _at_load(str(method), table, config.tied), table, ranks)


def _at_load(method: str, table: list[Weight], tied: bool) -> Quantization:
    """Integers take the token table and the head too. FP8, with one scale a row, leaves them.

    In 4 bits a head can cost as much accuracy as all the layers, so it gets 8. A table that is only
    looked up costs little.
    """
    codes, head = AT_LOAD[method], Role.TOKENS if tied else Role.HEAD
    storage: dict[str, Storage] = {}
    for weight in table:
        if weight.columns is None or weight.role in _PLAIN_AT_LOAD:
            continue
        if codes is Encoding.INT4 and weight.role is head:
            group = min(_HEAD_GROUP, weight.columns)
            format = WeightFormat(Encoding.INT8, group, Encoding.BFLOAT16)
        elif codes is not Encoding.E4M3:
            format = WeightFormat(codes, min(_GROUP_AT_LOAD, weight.columns), Encoding.BFLOAT16)
        elif weight.layer is not None:
            format = WeightFormat(codes, weight.columns, Encoding.FLOAT32)
        else:
            continue
        storage |= {part.source: Storage(Packing.AT_LOAD, format) for part in weight.parts}
    return Quantization(method, storage, formats={})


def _choose(scheme: Quantization, table: list[Weight], ranks: int) -> Quantization:
    if scheme.at_load:  # these may be cut from a tensor whose other rows are quantized
        table = [weight for weight in table if weight.role not in _PLAIN_AT_LOAD]
    fused = {weight: format for weight in table if (format := _fused(weight, scheme))}
    groups = (f.group for w, f in fused.items() if w.role is Role.DOWN and not _by_row(w, f))
    unit = min(math.lcm(*groups), _MOST_PADDING)
    formats = {}
    for weight, format in fused.items():
        if weight.role is Role.DOWN:  # the reader puts the rows that feed it in its order instead
            format = replace(format, reordered=False)
        if kept := _shared(weight, format, ranks, unit if weight.role is Role.DOWN else 1):
            formats[weight.parts[0].key] = kept
    return replace(scheme, formats=formats, mlp_unit=unit)


def _fused(weight: Weight, scheme: Quantization) -> WeightFormat | None:
    stored = [scheme.storage.get(part.source) for part in weight.parts]
    parts = [each.format for each in stored if each]
    if not parts or len(parts) < len(stored) or weight.role is Role.LATENT:
        return None
    if len(set(parts)) == 1:
        return parts[0]
    codes, scales = {each.codes for each in parts}, {each.scales for each in parts}
    floats = codes - {Encoding.INT4, Encoding.INT8}
    if (floats and len(codes) > 1) or len({(f.reordered, f.row_factors) for f in parts}) > 1:
        return None
    groups = {each.group for each in parts}
    group = math.gcd(*groups - {weight.columns or 0}) or parts[0].group
    if len(groups) > 1 and (parts[0].reordered or group < _SMALLEST_GROUP):
        return None
    return WeightFormat(
        codes.pop() if len(codes) == 1 else Encoding.INT8,
        group,
        scales.pop() if len(scales) == 1 else Encoding.FLOAT32,
        any(each.zero_points for each in parts),
        parts[0].reordered,
    )


def _by_row(weight: Weight, format: WeightFormat) -> bool:
    """Whether a row has one scale, however long it is."""
    return format.group == weight.columns and format.codes is not Encoding.E2M1


def _shared(weight: Weight, format: WeightFormat, ranks: int, unit: int) -> WeightFormat | None:
    """A format whose groups each lie within one rank's columns, a multiple of `unit`."""
    if ranks == 1 or weight.split is not Split.COLUMNS or weight.columns is None:
        return format
    if format.reordered:  # a rank's heads are then strewn over all the groups
        return None
    share = -(-weight.columns // (ranks * unit)) * unit
    if _by_row(weight, format):
        return replace(format, group=share)
    group = math.gcd(format.group, share)
    return replace(format, group=group) if group >= min(_SMALLEST_GROUP, format.group) else None
