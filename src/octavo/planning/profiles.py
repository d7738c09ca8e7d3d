"""Reads the profile that the options name, and checks it against the model's shape."""

from dataclasses import replace

from octavo.spec.config import ModelConfig
from octavo.spec.errors import OctavoError, shown
from octavo.spec.options import EngineOptions
from octavo.spec.profile import Profile, read_profile


def shape_of(config: ModelConfig) -> tuple[tuple[str, int | str], ...]:
    """Profiles store these names, so they may not change within a version."""
    first = next(iter(config.specs.values()))
    return (
        ("architecture", config.architecture),
        ("layers", config.layers),
        ("heads", first.heads),
        ("kv_heads", first.kv_heads),
        ("head_size", first.head_size),
        ("hidden_size", config.hidden_size),
        ("vocab_size", config.vocab_size),
    )


def named_profile(options: EngineOptions) -> Profile | None:
    if options.kv_cache_profile is None:
        return None
    if options.kv_cache_dtype != "auto" or options.kv_cache_dtype_skip_layers:
        other = "--kv-cache-dtype" + "-skip-layers" * (options.kv_cache_dtype == "auto")
        raise OctavoError(
            f"--kv-cache-profile sets every layer's format, and so does not go with {other}. "
            "Leave one of them out."
        )
    return read_profile(options.kv_cache_profile)


def with_profile(options: EngineOptions, config: ModelConfig, profile: Profile) -> ModelConfig:
    stored = dict(profile.shape)
    for name, value in shape_of(config):
        if stored.get(name) != value:
            difference = f"{name} is {shown(stored.get(name))} there and {shown(value)} here"
            raise profile.refusal(options.kv_cache_profile, options.model, difference)
    return replace(config, cache_profile=profile)
