"""Reads the config of compressed-tensors."""

from octavo.quantization.modules import Module, chooser
from octavo.quantization.reading import (
    MXFP4,
    NVFP4,
    Method,
    UnsupportedError,
    block_size,
    group_size,
    integers,
    require,
)
from octavo.spec.errors import shown
from octavo.spec.fields import Fields
from octavo.spec.formats import Encoding
from octavo.spec.weights import Packing, Storage, WeightFormat

_FP4_LAYOUTS = {"mxfp4-pack-quantized": MXFP4, "nvfp4-pack-quantized": NVFP4}
_BY_GROUP = ("true", "group", "dynamic")  # the kinds of `actorder` that reorder the columns


def compressed_tensors(fields: Fields, dtype: Encoding) -> Method:
    require("the sparse layout", fields.section("sparsity_config").word("format"), "", "dense")
    for transform in fields.section("transform_config").sections("config_groups"):
        for step in transform.get("apply", list, []):
            if not isinstance(step, dict) or not str(step.get("location")).startswith("weight"):
                raise UnsupportedError("and transforms that run with the model")
    groups = fields.sections("config_groups")
    targets: dict[str, Fields] = {}
    for group in groups:
        for target in group.get("targets", list, ["Linear"]):
            targets.setdefault(str(target), group)
    choose = chooser(fields, targets)

    def storage(module: Module) -> Storage | None:
        group = choose(module)
        if group is None or not (weights := group.section("weights")).raw:
            return None
        layout = group.word("format") or fields.word("format")
        if layout == "dense":
            return None
        bits, kind = weights.size("num_bits", 8), weights.word("type") or "int"
        if layout in ("", "mixed-precision") and (kind, bits) == ("float", 4):
            layout = f"{'mx' if weights.size('group_size') == 32 else 'nv'}fp4-pack-quantized"
        if fp4 := _FP4_LAYOUTS.get(layout):
            require("group_size", str(weights.size("group_size")), str(fp4.format.group))
            if (kind, bits) != ("float", 4):
                raise UnsupportedError(f"in {bits}-bit {shown(kind)} and the layout {layout}")
            return fp4
        if layout in ("", "mixed-precision"):
            activations = group.section("input_activations").raw
            layout = "naive-quantized" if activations or kind == "float" else "pack-quantized"
        layouts = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
        require("the layout", layout, *layouts)
        if kind != "int" and (kind, bits) != ("float", 8):
            raise UnsupportedError(f"in {bits}-bit numbers of the type {shown(kind)}")
        strategy = weights.word("strategy")
        require("the strategy", strategy, "", "tensor", "channel", "group", "block")
        rows, size = block_size(weights, "block_structure", module)
        if strategy in ("", "group"):
            size = group_size(weights, module, -1)
        grouped = size < module.columns and rows == 1
        inputs = group.section("input_activations")
        alike = (inputs.raw.get("num_bits"), inputs.word("type") or "int") == (bits, kind)
        format = WeightFormat(
            integers(bits, 4, 8) if kind == "int" else Encoding.E4M3,
            size,
            dtype if grouped else Encoding.FLOAT32,
            zero_points=kind == "int" and not weights.get("symmetric", bool, True),
            reordered=grouped and str(weights.raw.get("actorder")).lower() in _BY_GROUP,
            activations=bits == 8 and alike and inputs.get("symmetric", bool, True),
        )
        return Storage(Packing.WORDS if layout == layouts[0] else Packing.BYTES, format, rows)

    activations = any(group.raw.get("input_activations") for group in groups)
    return Method("compressed-tensors", lambda module: True, storage, activations)
