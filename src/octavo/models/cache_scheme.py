"""Reads whether a checkpoint was made for an FP8 cache."""

from octavo.models.fields import Fields


def wants_fp8_cache(fields: Fields) -> bool:
    scheme = fields.get("quantization_config", dict, {}).get("kv_cache_scheme")
    return isinstance(scheme, dict) and (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
