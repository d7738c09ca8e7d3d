"""Chooses the number formats of the cache."""

from typing import NamedTuple

from octavo.spec.config import ModelConfig
from octavo.spec.devices import Device
from octavo.spec.formats import Encoding, KVFormat, LayerFormat, cache_sides
from octavo.spec.options import EngineOptions


class CacheChoice(NamedTuple):
    format: KVFormat
    reason: str
    warnings: tuple[str, ...] = ()


class _Side(NamedTuple):
    encoding: Encoding
    reason: str
    warnings: tuple[str, ...] = ()


def cache_format(
    options: EngineOptions, config: ModelConfig, dtype: Encoding, device: Device
) -> CacheChoice:
    k, v = (_side(name, dtype, device) for name in cache_sides(options.kv_cache_dtype))
    skipped = options.kv_cache_dtype_skip_layers
    layers = (
        LayerFormat(dtype, dtype) if index in skipped else LayerFormat(k.encoding, v.encoding)
        for index in range(config.layers)
    )
    return CacheChoice(KVFormat(tuple(layers)), k.reason, k.warnings or v.warnings)


def _side(name: str, dtype: Encoding, device: Device) -> _Side:
    if name == "auto":
        return _Side(dtype, "auto follows the model's dtype")
    encoding = device.fp8 if name == "fp8" else Encoding(name)
    reason = f"what fp8 stands for on {device.name}" if name == "fp8" else "as asked"
    if device.native and encoding not in device.native:
        reason += "; converted in software"
    if name == "fp8" and encoding is Encoding.E5M2:
        warning = (
            f"fp8 is fp8_e5m2 on {device.name}, where that is the faster format. It is less "
            "accurate than fp8_e4m3: for accuracy, pass --kv-cache-dtype fp8_e4m3 or int8."
        )
        return _Side(encoding, reason, (warning,))
    return _Side(encoding, reason)
