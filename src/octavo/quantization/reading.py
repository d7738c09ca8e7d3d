"""What the readers of each tool's `quantization_config` return, and what they share."""

from collections.abc import Callable
from typing import NamedTuple

from octavo.quantization.modules import Module
from octavo.spec.errors import shown
from octavo.spec.fields import Fields
from octavo.spec.formats import Encoding
from octavo.spec.weights import Packing, Storage, WeightFormat


class Method(NamedTuple):
    name: str
    covers: Callable[[Module], bool]  # by the config's lists
    storage: Callable[[Module], Storage | None]
    activations: bool = False  # were meant to be quantized too


class UnsupportedError(Exception):
    """Follows the method's name in "… has weights quantized with"."""


MXFP4 = Storage(Packing.NIBBLES, WeightFormat(Encoding.E2M1, 32, Encoding.BFLOAT16))
NVFP4 = Storage(Packing.NIBBLES, WeightFormat(Encoding.E2M1, 16, Encoding.E4M3))
UNQUANTIZED = Method("", lambda module: False, lambda module: None)

_INTEGERS = {4: Encoding.INT4, 8: Encoding.INT8}


def require(what: str, value: object, *supported: str) -> None:
    if value not in supported:
        raise UnsupportedError(f"and {what} {shown(value)}")


def integers(bits: int, *supported: int) -> Encoding:
    if bits not in supported:
        raise UnsupportedError(f"in {bits} bits")
    return _INTEGERS[bits]


def group_size(fields: Fields, module: Module, default: int) -> int:
    size: int = fields.size("group_size", default, low=-1)
    return min(size, module.columns) if size > 0 else module.columns


def block_size(fields: Fields, key: str, module: Module) -> tuple[int, int]:
    block = fields.get(key, list, [1, module.columns])
    if len(block) != 2 or not all(type(side) is int and 0 < side < 2**62 for side in block):
        fields.refuse(f"{key} must be two whole numbers above 0, not {shown(block)}")
    return block[0], min(block[1], module.columns)
