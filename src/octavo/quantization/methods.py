"""Reads the `quantization_config` of each tool."""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, NoReturn

from octavo.quantization.modules import Module, matcher, regex
from octavo.spec.errors import OctavoError, shown
from octavo.spec.fields import Fields
from octavo.spec.formats import Encoding
from octavo.spec.weights import Packing, Storage, WeightFormat


class Method(NamedTuple):
    name: str
    covers: Callable[[Module], bool]  # by the config's lists
    storage: Callable[[Module], Storage | None]
    activations: bool = False  # were meant to be quantized too


class _UnsupportedError(Exception):
    """Ends the sentence "The weights are quantized with …"."""


_MXFP4 = Storage(Packing.NIBBLES, WeightFormat(Encoding.E2M1, 32, Encoding.BFLOAT16))
_NVFP4 = Storage(Packing.NIBBLES, WeightFormat(Encoding.E2M1, 16, Encoding.E4M3))
_FP4_LAYOUTS = {"mxfp4-pack-quantized": _MXFP4, "nvfp4-pack-quantized": _NVFP4}
_INTEGERS = {4: Encoding.INT4, 8: Encoding.INT8}
_BY_GROUP = ("true", "group", "dynamic")  # the kinds of `actorder` that reorder the columns
_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude", "exclude_modules")
# Each needs operations of its own in the model.
_OPERATIONS = ("adapter", "rotation", "rotation_config", "spinquant_config", "hadamard_config")
_ONLINE = re.compile("online|^r[34]$")  # the rotations that Quark cannot fold into weights
_QUARK_OFFLINE = ("awq", "gptq", "gptaq", "qronos", "smooth", "smoothquant", "autosmoothquant")


def read_method(fields: Fields, dtype: Encoding, model: str) -> Method:
    def refuse(what: object) -> NoReturn:
        raise OctavoError(
            f"{model} has weights quantized with {what}, which Octavo cannot load. Use a GPTQ, "
            "AWQ, compressed-tensors, FP8 or FP4 checkpoint of 4 or 8 bits, or the 16-bit one "
            "with --quantization int8."
        ) from None

    def storage(module: Module) -> Storage | None:
        try:
            return method.storage(module)
        except _UnsupportedError as error:
            refuse(f"{name} {error}")

    name = fields.word("quant_method", "method").removesuffix("-marlin").removeprefix("intel/")
    if not name and (fields.raw.get("quant_algo") or "modelopt" in str(fields.raw.get("producer"))):
        name = "modelopt"
    if not name and all(key.startswith("kv_cache") for key in fields.raw):
        return _UNQUANTIZED
    if name not in _READERS:
        refuse(shown(name) if name else "no quant_method")
    try:
        for key in filter(fields.raw.get, _OPERATIONS):
            raise _UnsupportedError(f"and {key} set")
        method = _READERS[name](fields, dtype)
    except _UnsupportedError as error:
        refuse(f"{name} {error}")
    skipped = matcher(fields, (str(n) for key in _SKIP_LISTS for n in fields.get(key, list, [])))
    return method._replace(
        covers=lambda module: method.covers(module) and not skipped(module), storage=storage
    )


def _gptq(fields: Fields, dtype: Encoding) -> Method:
    layout = fields.word("checkpoint_format", "format") or "gptq"
    if fields.get("is_marlin_format", bool, False):
        layout = "marlin"
    _require("the layout", layout, "gptq", "gptq-v2")
    _require("pack_dtype", fields.word("pack_dtype").removeprefix("torch."), "", "int32")
    return _groupwise("gptq", fields, Packing.GPTQ if layout == "gptq" else Packing.GPTQ_V2)


def _awq(fields: Fields, dtype: Encoding) -> Method:
    _require("the layout", fields.word("version", "checkpoint_format", "format"), "", "gemm")
    if fields.word("backend") == "llm-awq":
        raise _UnsupportedError("in the layout 'llm-awq'")
    older = {"bits": fields.raw.get("w_bit"), "group_size": fields.raw.get("q_group_size")}
    sym = {"sym": not fields.get("zero_point", bool, True), "desc_act": False}
    return _groupwise("awq", Fields(older | dict(fields.raw) | sym, fields.origin), Packing.AWQ)


def _auto_round(fields: Fields, dtype: Encoding) -> Method:
    layout = fields.word("packing_format", "backend") or "auto-round:auto-gptq"
    packings = {
        "auto-round": Packing.GPTQ_V2,
        "auto-round:gptqmodel": Packing.GPTQ_V2,
        "auto-round:auto-gptq": Packing.GPTQ,
        "auto-round:auto-awq": Packing.AWQ,
    }
    _require("the layout", layout, *packings)
    _require("data_type", fields.word("data_type"), "", "int")
    return _groupwise("awq" if layout.endswith("awq") else "gptq", fields, packings[layout])


def _groupwise(name: str, fields: Fields, packing: Packing) -> Method:
    """GPTQ and AWQ. GPTQModel's `dynamic` and AutoRound's `extra_config` override by module."""
    dynamic, extra = (fields.section(key) for key in ("dynamic", "extra_config"))
    left = [regex(fields, key[2:]) for key in dynamic.raw if key.startswith("-:")]
    overrides = [
        (regex(fields, key.removeprefix("+:")).match, dynamic.get(key, dict, {}))
        for key in dynamic.raw
        if not key.startswith("-:")
    ] + [(regex(fields, key).fullmatch, extra.get(key, dict, {})) for key in extra.raw]
    listed = fields.get("modules_in_block_to_quantize", list, [])
    inner = [each for item in listed for each in (item if isinstance(item, list) else [item])]
    endings = tuple(f".{each}" for each in inner) or ("",)

    def covers(module: Module) -> bool:
        if any(pattern.match(module.name) for pattern in left):
            return False
        if module.layer is not None:
            return f".{module.name}".endswith(endings)
        return module.name == "lm_head" and (
            fields.get("lm_head", bool, False) or "lm_head" in extra.raw
        )

    def storage(module: Module) -> Storage | None:
        own: dict[str, Any] = next((new for match, new in overrides if match(module.name)), {})
        settings = Fields(dict(fields.raw) | own, fields.origin)
        bits = settings.size("bits", 4, high=32)
        if bits >= 16:
            return None
        group = _group(settings, module, 128)
        # With static groups, act-order changes only the order in which columns were rounded.
        reordered = settings.get("desc_act", bool, False) and group < module.columns
        format = WeightFormat(
            _integers(bits, *([4] if packing is Packing.AWQ else [4, 8])),
            group,
            Encoding.FLOAT16,
            zero_points=not settings.get("sym", bool, False),
            reordered=reordered and not settings.get("static_groups", bool, False),
        )
        return Storage(packing, format)

    return Method(name, covers, storage, fields.size("act_bits", 16) < 16)


def _compressed_tensors(fields: Fields, dtype: Encoding) -> Method:
    _require("the sparse layout", fields.section("sparsity_config").word("format"), "", "dense")
    for transform in fields.section("transform_config").sections("config_groups"):
        for step in transform.get("apply", list, []):
            if not isinstance(step, dict) or not str(step.get("location")).startswith("weight"):
                raise _UnsupportedError("and transforms that run with the model")
    groups = fields.sections("config_groups")
    # A module's own name goes before a pattern, and that before its class.
    targets = [(str(t), group) for group in groups for t in group.get("targets", list, ["Linear"])]
    targets.sort(key=lambda pair: (pair[0] in ("Linear", "Embedding"), pair[0].startswith("re:")))
    tests = [(matcher(fields, [target]), group) for target, group in targets]

    def storage(module: Module) -> Storage | None:
        group = next((group for test, group in tests if test(module)), None)
        if group is None or not (weights := group.section("weights")).raw:
            return None
        layout = group.word("format") or fields.word("format")
        if layout == "dense":
            return None
        bits, kind = weights.size("num_bits", 8), weights.word("type") or "int"
        if layout in ("", "mixed-precision") and (kind, bits) == ("float", 4):
            layout = f"{'mx' if weights.size('group_size') == 32 else 'nv'}fp4-pack-quantized"
        if fp4 := _FP4_LAYOUTS.get(layout):
            _require("group_size", str(weights.size("group_size")), str(fp4.format.group))
            return fp4
        if layout in ("", "mixed-precision"):
            activations = group.section("input_activations").raw
            layout = "naive-quantized" if activations or kind == "float" else "pack-quantized"
        layouts = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
        _require("the layout", layout, *layouts)
        if kind != "int" and (kind, bits) != ("float", 8):
            raise _UnsupportedError(f"in {bits}-bit numbers of the type {shown(kind)}")
        strategy = weights.word("strategy")
        _require("the strategy", strategy, "", "tensor", "channel", "group", "block")
        rows, size = _block(weights, "block_structure", module)
        if strategy in ("", "group"):
            size = _group(weights, module, -1)
        grouped = size < module.columns and rows == 1
        inputs = group.section("input_activations")
        alike = (inputs.raw.get("num_bits"), inputs.word("type") or "int") == (bits, kind)
        format = WeightFormat(
            _integers(bits, 4, 8) if kind == "int" else Encoding.E4M3,
            size,
            dtype if grouped else Encoding.FLOAT32,
            zero_points=kind == "int" and not weights.get("symmetric", bool, True),
            reordered=grouped and str(weights.raw.get("actorder")).lower() in _BY_GROUP,
            activations=bits == 8 and alike and inputs.get("symmetric", bool, True),
        )
        return Storage(Packing.WORDS if layout == layouts[0] else Packing.BYTES, format, rows)

    activations = any(group.raw.get("input_activations") for group in groups)
    return Method("compressed-tensors", lambda module: True, storage, activations)


def _fp8(fields: Fields, dtype: Encoding, activations: bool = False) -> Method:
    activations = activations or "activation_scheme" in fields.raw
    _require("the type", fields.word("fmt"), "", "e4m3")
    # GPTQModel's scales have the same names as everyone's, but divide.
    _require("weight_scale_semantics", fields.word("weight_scale_semantics"), "")

    def storage(module: Module) -> Storage:
        rows, group = _block(fields, "weight_block_size", module)
        format = WeightFormat(Encoding.E4M3, group, Encoding.FLOAT32, activations=activations)
        return Storage(Packing.BYTES, format, rows)

    return Method("fp8", _in_layers, storage, activations)


def _in_layers(module: Module) -> bool:
    return module.kind == "Linear" and module.layer is not None


def _mxfp4(fields: Fields, dtype: Encoding) -> Method:
    return Method("mxfp4", lambda module: ".experts." in module.name, lambda module: _MXFP4)


def _fbgemm(fields: Fields, dtype: Encoding) -> Method:
    return _fp8(fields, dtype, activations=True)


def _modelopt(fields: Fields, dtype: Encoding) -> Method:
    algorithm = fields.word("quant_algo").replace("none", "")
    if not algorithm and not any(key.startswith("kv_cache") for key in fields.raw):
        raise _UnsupportedError("and no quant_algo")
    _require("the algorithm", algorithm, "", "fp8", "fp8-per-channel-per-token", "nvfp4")
    if algorithm == "nvfp4":
        _require("group_size", str(fields.size("group_size", 16)), "16")
        return Method("modelopt_fp4", _in_layers, lambda module: _NVFP4, activations=True)
    return _fp8(fields, dtype, activations=True) if algorithm else _UNQUANTIZED


def _quark(fields: Fields, dtype: Encoding) -> Method:
    _check_quark_algorithms(fields)
    whole = fields.section("global_quant_config")
    by_name, by_class = map(fields.section, ("layer_quant_config", "layer_type_quant_config"))
    if not (whole.raw or by_name.raw or by_class.raw):
        raise _UnsupportedError("and no global_quant_config")
    schemes = [whole, *(each.section(key) for each in (by_name, by_class) for key in each.raw)]
    for scheme in schemes:
        if scheme.raw.get("bias"):
            raise _UnsupportedError("and quantized biases")
        if weight := scheme.section("weight").raw:
            _require("the type", weight.get("dtype"), "fp8_e4m3")
            _require("the scheme", weight.get("qscheme"), "per_tensor", "per_channel")
            if weight["qscheme"] == "per_channel":
                _require("ch_axis", str(weight.get("ch_axis") or 0), "0", "-2")
    if fields.section("export").word("weight_format") == "fake-quantized":
        return _UNQUANTIZED

    def scheme_of(module: Module) -> tuple[Fields, bool]:
        """A module's name goes before its class, and that before the global scheme."""
        if own := next((key for key in by_name.raw if fnmatchcase(module.name, key)), None):
            return by_name.section(own), module.kind == "Linear"
        scheme = by_class.section(module.kind) if module.kind in by_class.raw else whole
        return scheme, fp8.covers(module)

    def covers(module: Module) -> bool:
        scheme, applies = scheme_of(module)
        return applies and bool(scheme.raw.get("weight"))

    def storage(module: Module) -> Storage | None:
        return _fp8(fields, dtype, bool(scheme_of(module)[0].raw.get("input_tensors"))).storage(
            module
        )

    fp8 = _fp8(fields, dtype)
    return Method(fp8.name, covers, storage, any(each.raw.get("input_tensors") for each in schemes))


def _check_quark_algorithms(fields: Fields) -> None:
    """Only those may pass whose whole effect is in the stored weights."""
    if any(fields.section("online_config").raw.values()):
        raise _UnsupportedError("and online_config set")
    for key in ("algo_config", "pre_quant_opt_config"):
        many = isinstance(fields.raw.get(key), list)
        for each in filter(None, fields.get(key, list) if many else [fields.get(key, dict, {})]):
            step = fields.within(each if isinstance(each, dict) else {"name": str(each)})
            name = step.word("name")
            online = any(on for switch, on in step.raw.items() if _ONLINE.search(switch))
            if online or name not in (*_QUARK_OFFLINE, "rotation"):
                raise _UnsupportedError(f"and {'an online ' * online}{shown(name)} in {key}")


_UNQUANTIZED = Method("", lambda module: False, lambda module: None)
_READERS = {
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm-fp8": _fbgemm,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "quark": _quark,
}


def _require(what: str, value: object, *supported: str) -> None:
    if value not in supported:
        raise _UnsupportedError(f"and {what} {shown(value)}")


def _integers(bits: int, *supported: int) -> Encoding:
    if bits not in supported:
        raise _UnsupportedError(f"in {bits} bits")
    return _INTEGERS[bits]


def _group(fields: Fields, module: Module, default: int) -> int:
    size: int = fields.size("group_size", default, low=-1)
    return min(size, module.columns) if size > 0 else module.columns


def _block(fields: Fields, key: str, module: Module) -> tuple[int, int]:
    block = fields.get(key, list, [1, module.columns])
    if len(block) != 2 or not all(type(side) is int and 0 < side < 2**62 for side in block):
        fields.refuse(f"{key} must be two whole numbers above 0, not {shown(block)}")
    return block[0], min(block[1], module.columns)
