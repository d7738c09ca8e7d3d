"""Gathers what `make_plan` needs. Of the model's files, only `config.json` is read."""

from typing import NamedTuple

from octavo import models
from octavo.checkpoint.source import Source
from octavo.planning import host, profiles
from octavo.spec.config import ModelConfig
from octavo.spec.devices import Device
from octavo.spec.options import EngineOptions


class Inputs(NamedTuple):
    options: EngineOptions
    config: ModelConfig
    device: Device


def gather(options: EngineOptions, fresh: bool = True) -> tuple[Source, Inputs]:
    profile = profiles.named_profile(options)
    source = Source(options.model, options.revision, options.download_dir)
    config = models.read_config(source.config(fresh) | (options.hf_overrides or {}), source.name)
    if profile:
        config = profiles.with_profile(options, config, profile)
    device = host.probe(options)
    if device.is_host:
        options = host.with_environment(options)
    return source, Inputs(options, config, device)
