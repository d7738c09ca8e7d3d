"""Works out which matrices a checkpoint has quantized, and how."""

from dataclasses import replace

from octavo.graph.sharding import weight_table
from octavo.quantization.methods import read_method
from octavo.quantization.modules import Module
from octavo.spec.config import ModelConfig, Naming
from octavo.spec.fields import Fields
from octavo.spec.keys import KNOWN_IN_QUANTIZATION
from octavo.spec.weights import FUSED_EXPERTS, Quantization, Role, fused_module

TENSOR_NAMES = "_tensor_names"  # beside config.json's own keys, where the files are at hand

_MARKS = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv")
_TABLES = (Role.TOKENS, Role.LAYER_TOKENS)
_HEAD = "lm_head.weight"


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
    storage = {}
    for weight in weight_table(config):
        if weight.columns is None or weight.role is Role.POSITIONS:
            continue
        kind = (
            "Embedding" if weight.role in _TABLES else "Conv1D" if weight.transposed else "Linear"
        )
        for part in weight.parts:
            source = weight.tensor(part)  # the first expert speaks for all
            name = (prefix * (weight.role is not Role.HEAD) + source).removesuffix(".weight")
            module = Module(name, kind, weight.columns, weight.layer)
            usual = weight.role is not Role.ROUTER and method.covers(module)
            usual = found.get(fused_module(weight), usual) if weight.experts else usual
            if found.get(source, usual) and (how := method.storage(module)):
                storage[part.source] = how
    if not storage:  # it has a scheme for the cache alone
        return config
    notes = (
        f"{model} also quantizes its activations. Octavo does so only on a GPU that multiplies "
        "them in 8 bits, and is more accurate elsewhere.",
    )
    scheme = Quantization(method.name, storage, formats={}, notes=notes * method.activations)
    return replace(config, quantization=scheme)


def _found(names: list[object], naming: Naming) -> dict[str, bool]:
    """Whether each module in the files is quantized, if any is."""
    keys = [naming.source(str(name)) for name in names if not naming.skips(str(name))]
    quantized = {f"{key.rpartition('.')[0]}.weight": True for key in keys if key.endswith(_MARKS)}
    fused = [match.groups() for match in map(FUSED_EXPERTS.fullmatch, keys) if match]
    quantized |= {module: True for module, suffix in fused if "scale" in suffix}
    plain = [*keys, *(module for module, _ in fused)]
    return quantized and dict.fromkeys(plain, False) | quantized
