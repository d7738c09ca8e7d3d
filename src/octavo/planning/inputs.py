"""Gathers what `make_plan` needs. Weights are read only to tell whether a head is tied."""

from typing import NamedTuple

from octavo import models
from octavo.checkpoint.head import with_stored_head
from octavo.checkpoint.source import Source
from octavo.console import log
from octavo.planning import adapters, host, pooling, profiles, speculation
from octavo.spec.config import ModelConfig
from octavo.spec.devices import Device
from octavo.spec.options import EngineOptions


class Inputs(NamedTuple):
    options: EngineOptions
    config: ModelConfig
    device: Device


def gather(options: EngineOptions, fresh: bool = True) -> tuple[Source, Inputs]:
    profile = profiles.named_profile(options)
    source = Source(options.model, options.revision, options.download_dir, options.hf_token)
    raw, overrides = source.config(fresh), options.hf_overrides or {}
    if "architectures" in overrides:  # else the file's model_type would win
        raw.pop("model_type", None)
    raw = models.overridden(raw, overrides)
    recipe = pooling.find_recipe(options, source, raw)
    config = models.read_config(raw, source.name, options.max_model_len, recipe)
    config = pooling.with_settings(options, config)
    if not options.dummy_weights and not config.pooler:
        config = with_stored_head(source, config, download=fresh)
    for warning in config.warnings:
        log.warning("%s", warning)
    if profile and not config.encoder:
        config = profiles.with_profile(options, config, profile)
    config = adapters.with_room(options, config)
    device = _probe(options)
    if device.is_host:
        options = host.with_environment(options)
    config = speculation.with_drafter(options, source, config, fresh)
    return source, Inputs(options, config, device)


def _probe(options: EngineOptions) -> Device:
    if not options.uses_ray:
        return host.probe(options)
    from octavo.planning import cluster  # slow to import

    return cluster.probe(options)
