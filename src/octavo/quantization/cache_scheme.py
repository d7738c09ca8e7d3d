"""Reads whether a checkpoint was made for an FP8 cache."""

from typing import Any

from octavo.spec.fields import Fields


def wants_fp8_cache(fields: Fields) -> bool:
    config = fields.get("quantization_config", dict, {})
    scheme = config.get("kv_cache_scheme")
    names = (
        scheme,  # ModelOpt writes "FP8" here, and AutoFP8 "static"
        config.get("kv_cache_quant_algo"),
        _at(config, "quantization", "kv_cache_quant_algo"),
    )
    return (
        (_at(scheme, "type"), _at(scheme, "num_bits")) == ("float", 8)  # compressed-tensors
        or any(str(name).lower() in ("fp8", "static") for name in names)
        or _quark_wants_fp8(config)
    )


def _quark_wants_fp8(config: dict[str, Any]) -> bool:
    """Quark describes the cache as quantized outputs of the K and V matmuls."""
    modules = config.get("kv_cache_quant_config")
    if not modules and _at(config, "export", "kv_cache_group"):
        modules = config.get("layer_quant_config")
    return isinstance(modules, dict) and any(
        _at(each, "output_tensors", "dtype") == "fp8_e4m3" for each in modules.values()
    )


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
