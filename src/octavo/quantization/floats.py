"""Reads the configs of FP8 and FP4 checkpoints: Transformers', ModelOpt's and Quark's."""

import re
from fnmatch import fnmatchcase
from functools import partial

from octavo.quantization.modules import Module, chooser
from octavo.quantization.reading import (
    MXFP4,
    NVFP4,
    UNQUANTIZED,
    Method,
    UnsupportedError,
    block_size,
    require,
)
from octavo.spec.errors import shown
from octavo.spec.fields import Fields
from octavo.spec.formats import Encoding
from octavo.spec.weights import Packing, Storage, WeightFormat

_ONLINE = re.compile("online|^r[34]$")  # the rotations that Quark cannot fold into weights
_QUARK_OFFLINE = ("awq", "gptq", "gptaq", "qronos", "smooth", "smoothquant", "autosmoothquant")


def fp8(fields: Fields, dtype: Encoding, activations: bool = False) -> Method:
    activations = activations or fields.word("activation_scheme") not in ("", "none")
    require("the type", fields.word("fmt"), "", "e4m3", "float8-e4m3fn")
    # GPTQModel's scales have the same names as everyone's, but divide.
    require("weight_scale_semantics", fields.word("weight_scale_semantics"), "")
    return Method("fp8", _in_layers, partial(_e4m3, fields, activations), activations)


def _e4m3(fields: Fields, activations: bool, module: Module) -> Storage:
    rows, group = block_size(fields, "weight_block_size", module)
    format = WeightFormat(Encoding.E4M3, group, Encoding.FLOAT32, activations=activations)
    return Storage(Packing.BYTES, format, rows)


def _in_layers(module: Module) -> bool:
    return module.kind == "Linear" and module.layer is not None


def mxfp4(fields: Fields, dtype: Encoding) -> Method:
    return Method("mxfp4", lambda module: ".experts." in module.name, lambda module: MXFP4)


def fbgemm(fields: Fields, dtype: Encoding) -> Method:
    return fp8(fields, dtype, activations=True)


def modelopt(fields: Fields, dtype: Encoding) -> Method:
    algorithm = fields.word("quant_algo").replace("none", "")
    if not algorithm:
        if not any(key.startswith("kv_cache") for key in fields.raw):
            raise UnsupportedError("and no quant_algo")
        return UNQUANTIZED
    if algorithm != "mixed-precision":
        return _modelopt_algorithm(fields)
    layers = fields.section("quantized_layers")
    if not layers.raw:
        raise UnsupportedError("in mixed precision, and no quantized_layers")
    methods = {name: _modelopt_algorithm(layers.section(name)) for name in layers.raw}
    choose = chooser(fields, methods)

    def storage(module: Module) -> Storage | None:
        return own.storage(module) if (own := choose(module)) else None

    name = "modelopt_fp4" if any(each.name != "fp8" for each in methods.values()) else "fp8"
    return Method(name, lambda module: True, storage, any(m.activations for m in methods.values()))


def _modelopt_algorithm(fields: Fields) -> Method:
    algorithm = fields.word("quant_algo")
    require("the algorithm", algorithm, "fp8", "fp8-per-channel-per-token", "nvfp4", "w4a16-nvfp4")
    if algorithm.startswith("fp8"):
        return fp8(fields, Encoding.FLOAT32, activations=True)
    require("group_size", str(fields.size("group_size", 16)), "16")
    return Method("modelopt_fp4", _in_layers, lambda module: NVFP4, algorithm == "nvfp4")


def quark(fields: Fields, dtype: Encoding) -> Method:
    _check_quark_algorithms(fields)
    whole = fields.section("global_quant_config")
    by_name, by_class = map(fields.section, ("layer_quant_config", "layer_type_quant_config"))
    if not (whole.raw or by_name.raw or by_class.raw):
        raise UnsupportedError("and no global_quant_config")
    schemes = [whole, *(each.section(key) for each in (by_name, by_class) for key in each.raw)]
    for scheme in schemes:
        if scheme.raw.get("bias"):
            raise UnsupportedError("and quantized biases")
        if weight := scheme.section("weight").raw:
            require("the type", weight.get("dtype"), "fp8_e4m3")
            require("the scheme", weight.get("qscheme"), "per_tensor", "per_channel")
            if weight["qscheme"] == "per_channel":
                require("ch_axis", str(weight.get("ch_axis") or 0), "0", "-2")
    if fields.section("export").word("weight_format") == "fake-quantized":
        return UNQUANTIZED

    def scheme_of(module: Module) -> tuple[Fields, bool]:
        """A module's name goes before its class, and that before the global scheme."""
        if own := next((key for key in by_name.raw if fnmatchcase(module.name, key)), None):
            return by_name.section(own), module.kind == "Linear"
        scheme = by_class.section(module.kind) if module.kind in by_class.raw else whole
        return scheme, _in_layers(module)

    def covers(module: Module) -> bool:
        scheme, applies = scheme_of(module)
        return applies and bool(scheme.raw.get("weight"))

    def storage(module: Module) -> Storage:
        inputs = scheme_of(module)[0].raw.get("input_tensors")
        alike = isinstance(inputs, dict) and inputs.get("dtype") == "fp8_e4m3"
        return _e4m3(fields, alike, module)

    return Method("fp8", covers, storage, any(each.raw.get("input_tensors") for each in schemes))


def _check_quark_algorithms(fields: Fields) -> None:
    """Only those may pass whose whole effect is in the stored weights."""
    if any(fields.section("online_config").raw.values()):
        raise UnsupportedError("and online_config set")
    for key in ("algo_config", "pre_quant_opt_config"):
        many = isinstance(fields.raw.get(key), list)
        for each in filter(None, fields.get(key, list) if many else [fields.get(key, dict, {})]):
            step = fields.within(each if isinstance(each, dict) else {"name": str(each)})
            name = step.word("name")
            online = any(on for switch, on in step.raw.items() if _ONLINE.search(switch))
            if online or name not in (*_QUARK_OFFLINE, "rotation"):
                raise UnsupportedError(f"and {'an online ' * online}{shown(name)} in {key}")
