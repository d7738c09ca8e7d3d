"""Finds the reader for a `quantization_config`, and words its refusals."""

from typing import NoReturn

from octavo.quantization import floats, groupwise
from octavo.quantization.compressed_tensors import compressed_tensors
from octavo.quantization.modules import Module, matcher
from octavo.quantization.reading import UNQUANTIZED, Method, UnsupportedError
from octavo.spec.errors import OctavoError, shown
from octavo.spec.fields import Fields
from octavo.spec.formats import Encoding
from octavo.spec.weights import Storage

_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude", "exclude_modules")
# Each needs operations of its own in the model.
_OPERATIONS = ("adapter", "rotation", "rotation_config", "spinquant_config", "hadamard_config")
_READERS = {
    "gptq": groupwise.gptq,
    "awq": groupwise.awq,
    "auto-round": groupwise.auto_round,
    "compressed-tensors": compressed_tensors,
    "fp8": floats.fp8,
    "fbgemm-fp8": floats.fbgemm,
    "modelopt": floats.modelopt,
    "mxfp4": floats.mxfp4,
    "quark": floats.quark,
}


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
        except UnsupportedError as error:
            refuse(f"{name} {error}")

    name = fields.word("quant_method", "method").removesuffix("-marlin").removeprefix("intel/")
    if not name and (fields.raw.get("quant_algo") or "modelopt" in str(fields.raw.get("producer"))):
        name = "modelopt"
    if not name and all(key.startswith("kv_cache") for key in fields.raw):
        return UNQUANTIZED
    if name not in _READERS:
        refuse(shown(name) if name else "no quant_method")
    try:
        for key in filter(fields.raw.get, _OPERATIONS):
            raise UnsupportedError(f"and {key} set")
        method = _READERS[name](fields, dtype)
    except UnsupportedError as error:
        refuse(f"{name} {error}")
    skipped = matcher(fields, (str(n) for key in _SKIP_LISTS for n in fields.get(key, list, [])))
    return method._replace(
        covers=lambda module: method.covers(module) and not skipped(module), storage=storage
    )
