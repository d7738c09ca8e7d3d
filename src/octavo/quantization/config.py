"""Works out which matrices a checkpoint has quantized, and how."""

import re
from dataclasses import replace
from typing import NoReturn

from octavo.graph.sharding import weight_table
from octavo.quantization.methods import read_method
from octavo.quantization.modules import Module
from octavo.spec.config import ModelConfig, Naming
from octavo.spec.errors import OctavoError
from octavo.spec.fields import Fields
from octavo.spec.keys import KNOWN_IN_QUANTIZATION
from octavo.spec.weights import (
    FUSED_EXPERTS,
    Part,
    Quantization,
    Role,
    Storage,
    Weight,
    fused_module,
    fused_suffix,
)

TENSOR_NAMES = "_tensor_names"  # beside config.json's own keys, where the files are at hand

_MARKS = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv", ".weight_scale_2")
_TABLES = (Role.TOKENS, Role.LAYER_TOKENS)
_HEAD = "lm_head.weight"
_AN_EXPERT = re.compile(r"experts\W+\d")  # by its number, in a name or a pattern
_ON_GPUS = "follows that scheme only on a GPU that multiplies them in 8 bits"
_NEVER = "does not follow that scheme, which is more accurate"


def read_quantization(fields: Fields, config: ModelConfig, model: str) -> ModelConfig:
    """The tensors' names say which modules are quantized. Failing them, the config's lists do."""
    names = fields.get(TENSOR_NAMES, list, [])
    raw = fields.get("quantization_config", dict, None)
    if not raw:
        return config
    raw = raw | Fields(raw, fields.origin).get("quantization", dict, {})  # as ModelOpt nests it
    origin = f"the quantization config of {model}"  # which may be in a file of its own
    settings = fields.within(raw, origin)
    method = read_method(settings, config.stored_dtype, model)
    settings.warn_of_unread(KNOWN_IN_QUANTIZATION)
    found = _found(names, config.naming)
    prefixes = config.naming.prefixes
    prefix = next((p for p in prefixes if any(str(n).startswith(p) for n in names)), prefixes[0])
    if found.get(_HEAD):  # it then differs from the token table
        config = replace(config, tied=False)

    def stored(weight: Weight, part: Part) -> Storage | None:
        module = _module(weight, part, prefix, config.naming)
        fused = found.get(fused_module(weight)) if weight.experts else None
        quantized = found.get(weight.tensor(part), fused)
        if quantized is None:  # a router is a `Linear` only in Transformers 4
            quantized = weight.role is not Role.ROUTER and method.covers(module)
        return method.storage(module) if quantized else None

    storage, singles_out = {}, _AN_EXPERT.search(str(raw))
    pooler = config.pooler
    head = pooler.head.weights if pooler and pooler.head and not pooler.folders else []
    for weight in (*weight_table(config), *head):
        if weight.columns is None or weight.role in (Role.POSITIONS, Role.TOKEN_TYPES):
            continue
        for part in weight.parts:
            if how := stored(weight, part):
                storage[part.source] = how
            # Asking of each expert is slow, so only those are asked that may differ.
            marks = [found.get(part.source.format(each)) for each in range(weight.experts)]
            for expert, mark in enumerate(marks):
                odd = singles_out or (None not in (mark, marks[0]) and mark != marks[0])
                if odd and stored(replace(weight, expert=expert), part) != how:
                    _refuse_unlike(model, part, expert)
    if not storage:  # it has a scheme for the cache alone
        return config
    rounds = any(each.format.activations for each in storage.values())
    note = f"{model} also quantizes its activations. Octavo {_ON_GPUS if rounds else _NEVER}."
    scheme = Quantization(method.name, storage, formats={}, notes=(note,) * method.activations)
    return replace(config, quantization=scheme)


def _module(weight: Weight, part: Part, prefix: str, naming: Naming) -> Module:
    names = [weight.tensor(part).removesuffix(".weight")]
    names += [fused_module(weight)] if weight.experts else []
    for alias, usual in naming.aliases:
        names += [f".{name}.".replace(f".{usual}.", f".{alias}.")[1:-1] for name in names]
    name, *aliases = (prefix * (weight.role is not Role.HEAD) + n for n in dict.fromkeys(names))
    kind = "Embedding" if weight.role in _TABLES else "Conv1D" if weight.transposed else "Linear"
    return Module(name, kind, weight.columns or 0, weight.layer, tuple(aliases))


def _refuse_unlike(model: str, part: Part, expert: int) -> NoReturn:
    first, other = (part.source.format(each).removesuffix(".weight") for each in (0, expert))
    raise OctavoError(
        f"{model} has {first} and {other} in different formats, and Octavo keeps a layer's experts "
        "in one. Use a checkpoint that quantizes them alike or, if it does, download it again."
    )


def _found(names: list[object], naming: Naming) -> dict[str, bool]:
    """Whether each module in the files is quantized, if any is."""
    keys = [naming.source(str(name)) for name in names if not naming.skips(str(name))]
    quantized = {f"{key.rpartition('.')[0]}.weight": True for key in keys if key.endswith(_MARKS)}
    fused = [match.groups() for match in map(FUSED_EXPERTS.fullmatch, keys) if match]
    quantized |= {name: True for name, end in fused if f".{fused_suffix(end)}" in _MARKS}
    plain = [*keys, *(module for module, _ in fused)]
    return quantized and dict.fromkeys(plain, False) | quantized
