"""Chooses the number formats of the cache."""

from typing import NamedTuple

from octavo.spec.config import ModelConfig
from octavo.spec.devices import Device
from octavo.spec.errors import OctavoError, shown
from octavo.spec.flags import dashed
from octavo.spec.formats import Encoding, KVFormat, LayerFormat, cache_sides, name_layers
from octavo.spec.options import EngineOptions

_CACHE_FLAGS = (
    "kv_cache_dtype",
    "kv_cache_dtype_skip_layers",
    "kv_cache_profile",
    "kv_cache_memory_bytes",
    "num_gpu_blocks_override",
)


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
    if config.encoder:
        format = KVFormat((LayerFormat(dtype, dtype),) * config.layers)
        return CacheChoice(format, "an encoder has no cache", _idle_flags(options))
    sources = {i: op.source for i, op in config.graph.attentions.items() if op.source is not None}
    owners = [sources.get(index, index) for index in range(config.layers)]
    if options.kv_cache_profile and config.cache_profile:
        format = KVFormat(tuple(config.cache_profile.format.layers[each] for each in owners))
        bits = format.bits(config.specs)
        return CacheChoice(format, f"{bits:.2f} bits a value, from {options.kv_cache_profile}")

    k, v = (_side(name, config, dtype, device) for name in cache_sides(options.kv_cache_dtype))
    skipped = _skipped_layers(options, config)
    plain, usual = LayerFormat(dtype, dtype), LayerFormat(k.encoding, v.encoding)
    layers = (plain if each in skipped else usual for each in owners)
    reason = k.reason if k.reason == v.reason else f"K: {k.reason}. V: {v.reason}"
    warnings = k.warnings or v.warnings
    if "sliding_window" in options.kv_cache_dtype_skip_layers and not _sliding(config):
        warnings += (
            "--kv-cache-dtype-skip-layers sliding_window skips nothing: no layer of "
            f"{options.model} has a sliding window.",
        )
    if idle := [each for each in skipped if owners[each] not in skipped]:
        warnings += (
            f"--kv-cache-dtype-skip-layers has no effect on {name_layers(idle)}, whose cache is "
            f"that of {name_layers({owners[each] for each in idle})}. Name the owner instead.",
        )
    return CacheChoice(KVFormat(tuple(layers)), reason, warnings)


def state_dtype(options: EngineOptions) -> Encoding:
    names = options.mamba_ssm_cache_dtype, options.mamba_cache_dtype
    return Encoding(next((name for name in names if name != "auto"), "float32"))


def _idle_flags(options: EngineOptions) -> tuple[str, ...]:
    usual = EngineOptions(model=options.model)
    given = [each for each in _CACHE_FLAGS if getattr(options, each) != getattr(usual, each)]
    names = ", ".join(map(dashed, given))
    return (f"{names}: no effect, since an encoder has no cache.",) * bool(given)


def _skipped_layers(options: EngineOptions, config: ModelConfig) -> set[int]:
    asked = options.kv_cache_dtype_skip_layers
    skipped = {each for each in asked if isinstance(each, int)}
    if max(skipped, default=0) >= config.layers:
        raise OctavoError(
            f"--kv-cache-dtype-skip-layers names layer {shown(max(skipped))}, which "
            f"{options.model} does not have. Pass layers from 0 to {config.layers - 1}."
        )
    if "sliding_window" in asked:
        skipped |= _sliding(config)
    return skipped


def _sliding(config: ModelConfig) -> set[int]:
    return {layer for layer, spec in config.specs.items() if spec.window}


def _side(name: str, config: ModelConfig, dtype: Encoding, device: Device) -> _Side:
    if name == "auto" and not config.fp8_cache:
        return _Side(dtype, "auto follows the model's dtype")
    if name == "auto":
        # Its scales were fitted for four significant bits, which e5m2 lacks.
        encoding: Encoding = Encoding.E4M3 if device.fp8 is Encoding.E5M2 else device.fp8
        reason = "auto follows the checkpoint's cache scheme"
    elif name == "fp8":
        encoding, reason = device.fp8, f"what fp8 stands for on {device.name}"
    else:
        encoding, reason = Encoding(name), "as asked"
    if device.native and encoding not in device.native:
        reason += "; converted in software"
    if name == "fp8" and encoding is Encoding.E5M2:
        warning = (
            f"fp8 is fp8_e5m2 on {device.name}, where that is the faster format. It is less "
            "accurate than fp8_e4m3: for accuracy, pass --kv-cache-dtype fp8_e4m3 or int8."
        )
        return _Side(encoding, reason, (warning,))
    return _Side(encoding, reason)
