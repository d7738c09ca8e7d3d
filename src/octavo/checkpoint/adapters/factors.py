"""Checks an adapter's modules against the model, and lays their factors out by site."""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from octavo.checkpoint.adapters.base import Base, Target
from octavo.checkpoint.adapters.settings import MERGE, Settings
from octavo.checkpoint.adapters.tensors import read_entries, read_rows
from octavo.checkpoint.header import Entry
from octavo.spec import ops
from octavo.spec.adapters import Adapter, Factors
from octavo.spec.errors import OctavoError

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.default)?(?:\.weight)?")


class _Module(NamedTuple):
    a: Entry
    b: Entry
    scale: float


def read_adapter(settings_file: Path, tensors_file: Path, base: Base) -> Adapter:
    """No factor is read until the header has shown that all of them fit."""
    settings = Settings(settings_file)
    pairs: dict[tuple[str, bool], dict[str, Entry]] = {}
    copies: dict[str, Entry] = {}
    for key, entry in read_entries(tensors_file).items():
        name = key.removeprefix(_PREFIX)
        if base.skips(name):
            continue
        if match := _FACTOR.fullmatch(name):
            pairs.setdefault((match[1], bool(match[2])), {})[match[3]] = entry
        else:
            copies[name.replace(".base_layer.", ".")] = entry
    for name, entry in copies.items():
        base.check_shape_of_copy(name, entry)
    modules: dict[str, _Module] = {}
    for (name, table), pair in pairs.items():
        target = base.target(name)
        if target.source in modules:
            raise OctavoError(f"it has {name} under two names. Save the adapter again.")
        modules[target.source] = _checked(name, table, pair, target, settings, base)
    if not modules:
        raise OctavoError(f"it changes no module that {base.name} runs on text. Use another.")
    base.check_layers(modules, settings.targets_in_every_layer())
    base.check_name(settings.base)
    for name, entry in copies.items():
        base.check_copy(name, entry)

    factors, digest = {}, hashlib.sha256()
    for site, op in base.sites.items():
        if any(part.source in modules for part in op.weight.parts):
            with np.errstate(all="ignore"):
                factors[site] = a, b = base.as_loaded(site, _fused(op, modules))
            if not all(np.abs(each).max() <= base.largest for each in (a, b)):
                raise OctavoError(
                    f"its factors for {site.rpartition('.')[0]} hold NaN, infinity, or more than "
                    f"{base.largest:g}. Use an earlier checkpoint of its training."
                )
            digest.update(f"{site} {a.shape} {b.shape}".encode())
            digest.update(a.data)
            digest.update(b.data)
    return Adapter(digest.digest(), factors)


def _checked(
    name: str, table: bool, pair: dict[str, Entry], target: Target, settings: Settings, base: Base
) -> _Module:
    if lacking := {"A", "B"} - pair.keys():
        raise OctavoError(f"{name} has no lora_{lacking.pop()}. Save the adapter again.")
    if table != target.table or (target.transposed and settings.targets_parameter(name)):
        raise OctavoError(f"it changes {name} as a bare parameter, not as a module. {MERGE}")
    a, b = pair["A"], pair["B"]
    if (a.shape[1:], b.shape[:1]) != ((target.inputs,), (target.outputs,)):
        raise base.mismatch(
            f"its factors for {name} have the shapes {list(a.shape)} and {list(b.shape)}, but "
            f"that module takes {target.inputs} inputs to {target.outputs} outputs"
        )
    rank, scale = settings.rank_and_scale(name)
    if (a.shape[:1], b.shape[1:]) != ((rank,), (rank,)):
        settings.refuse(f"{name} has the rank {rank} here, but not in its tensors")
    if rank > base.rank:
        raise OctavoError(
            f"{name} has the rank {rank}, and --max-lora-rank is {base.rank}. Raise that."
        )
    return _Module(a, b, scale)


def _fused(op: ops.Matmul | ops.Embed, modules: dict[str, _Module]) -> Factors:
    """A part is one section of the weight, or all of them."""
    weight = op.weight
    found = [modules.get(part.source) for part in weight.parts]
    rank, inputs = np.max([module.a.shape for module in found if module], axis=0)
    outputs = weight.columns or 0 if isinstance(op, ops.Embed) else weight.rows
    a = np.zeros((len(weight.sections), rank, inputs), np.float32)
    b, first = np.zeros((outputs, rank), np.float32), 0
    for index, (part, module) in enumerate(zip(weight.parts, found, strict=True)):
        if module:
            own, rows = module.a.shape[0], read_rows(module.b) * np.float32(module.scale)
            rows = rows[part.cut.place(np.arange(part.rows))] if part.cut else rows
            a[index if weight.parts[1:] else slice(None), :own] = read_rows(module.a)
            b[first : first + len(rows), :own] = rows
        first += part.rows
    return Factors(a, b)
