"""Chooses the number formats of the weights and the cache."""

from typing import NamedTuple

from octavo.spec.config import ModelConfig, Quantization
from octavo.spec.devices import Device
from octavo.spec.errors import OctavoError
from octavo.spec.formats import Encoding
from octavo.spec.options import EngineOptions

_OTHER_HALF = {Encoding.BFLOAT16: Encoding.FLOAT16, Encoding.FLOAT16: Encoding.BFLOAT16}


class CacheChoice(NamedTuple):
    encoding: Encoding
    reason: str
    warnings: tuple[str, ...] = ()


def weights_dtype(name: str, config: ModelConfig, device: Device) -> Encoding:
    if name != "auto":
        return Encoding(name)
    half = Encoding.BFLOAT16 if config.stored_dtype is Encoding.FLOAT32 else config.stored_dtype
    return half if device.is_host or half in device.native else _OTHER_HALF[half]


def quantization(options: EngineOptions, config: ModelConfig) -> Quantization | None:
    asked, stored = options.quantization, config.quantization
    if asked is None or (stored and stored.method == asked):
        return stored
    if asked == "fp8" and stored is None:  # the one method that needs no calibration
        return Quantization("fp8", 8, group_rows=None, scale_bits=32)
    has = f"weights quantized with {stored.method}" if stored else "no quantized weights"
    raise OctavoError(f"--quantization is {asked}, but {options.model} has {has}. Leave it out.")


def cache_encoding(name: str, dtype: Encoding, device: Device) -> CacheChoice:
    if name == "auto":
        return CacheChoice(dtype, "auto follows the model's dtype")
    encoding = device.fp8 if name == "fp8" else Encoding(name)
    reason = f"what fp8 stands for on {device.name}" if name == "fp8" else "as asked"
    if device.native and encoding not in device.native:
        reason += "; converted in software"
    if name == "fp8" and encoding is Encoding.E5M2:
        warning = (
            f"fp8 is fp8_e5m2 on {device.name}, where that is the faster format. It is less "
            "accurate than fp8_e4m3: for accuracy, pass --kv-cache-dtype fp8_e4m3 or int8."
        )
        return CacheChoice(encoding, reason, (warning,))
    return CacheChoice(encoding, reason)
