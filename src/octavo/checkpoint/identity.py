"""Tells whether a profile was made for this model, wherever its files are now."""

import hashlib

from octavo import models
from octavo.checkpoint.source import Source
from octavo.spec.config import ModelConfig
from octavo.spec.errors import OctavoError, shown
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Plan
from octavo.spec.profile import Profile

# Profiles store these names and the digest, so neither may change within a version.
_SHAPE = ("architecture", "layers", "heads", "kv_heads", "head_size", "hidden_size", "vocab_size")


def shape_of(config: ModelConfig) -> tuple[tuple[str, int | str], ...]:
    return tuple((name, getattr(config, name)) for name in _SHAPE)


def weights_digest(options: EngineOptions, config: ModelConfig, source: Source) -> str | None:
    """Of the layers' vectors and the first row of each matrix, as float32: sharding the files
    anew or widening their type changes nothing. None for dummy weights."""
    if options.load_format == "dummy":
        return None
    from octavo.checkpoint.files import TensorFiles

    family = models.family_of(config)
    tensors = TensorFiles(source, family.PREFIX).tensors
    names = (p.source for w in family.weights(config) if w.layer is not None for p in w.parts)
    digest = hashlib.sha256()
    for name in sorted(tensors.keys() & names):
        array = tensors[name].array()
        digest.update((array if array.ndim < 2 else array[0]).astype("<f4").tobytes())
    return digest.hexdigest()[:16]


def check_shape(options: EngineOptions, profile: Profile, config: ModelConfig) -> None:
    stored = dict(profile.shape)
    for name, value in shape_of(config):
        if stored.get(name) != value:
            difference = f"{name} is {shown(stored.get(name))} there and {shown(value)} here"
            raise _another_model(options, profile, difference)


def check_profile(options: EngineOptions, plan: Plan, source: Source) -> None:
    """Planning has compared the shapes. This compares the weights."""
    profile = plan.config.cache_profile
    if profile is None or profile.weights is None:
        return
    if weights_digest(options, plan.config, source) not in (None, profile.weights):
        raise _another_model(options, profile, "the weights differ")


def _another_model(options: EngineOptions, profile: Profile, difference: str) -> OctavoError:
    return OctavoError(
        f"the profile {options.kv_cache_profile} was made for {profile.model!r}, and "
        f"{options.model} is another model: {difference}. Make one for it with `octavo calibrate`."
    )
