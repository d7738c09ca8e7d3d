"""Gathers what `make_plan` needs. Of the model's files, only `config.json` is read."""

from dataclasses import replace
from typing import NamedTuple

from octavo import models
from octavo.checkpoint.identity import check_shape
from octavo.checkpoint.source import Source
from octavo.planning import host
from octavo.spec.config import ModelConfig
from octavo.spec.devices import Device
from octavo.spec.errors import OctavoError
from octavo.spec.options import EngineOptions
from octavo.spec.profile import Profile, read_profile


class Inputs(NamedTuple):
    options: EngineOptions
    config: ModelConfig
    device: Device


def gather(options: EngineOptions, fresh: bool = True) -> tuple[Source, Inputs]:
    profile = _profile(options)
    source = Source(options.model, options.revision, options.download_dir)
    config = models.read_config(source.config(fresh) | (options.hf_overrides or {}), source.name)
    if profile:
        check_shape(options, profile, config)
        config = replace(config, cache_profile=profile)
    device = host.probe(options)
    if device.is_host:
        options = host.with_environment(options)
    return source, Inputs(options, config, device)


def _profile(options: EngineOptions) -> Profile | None:
    if options.kv_cache_profile is None:
        return None
    if options.kv_cache_dtype != "auto" or options.kv_cache_dtype_skip_layers:
        other = "--kv-cache-dtype" + "-skip-layers" * (options.kv_cache_dtype == "auto")
        raise OctavoError(
            f"--kv-cache-profile sets every layer's format, and so does not go with {other}. "
            "Leave one of them out."
        )
    return read_profile(options.kv_cache_profile)
