"""Tells whether a profile was made for this model, wherever its files are now."""

import hashlib

from octavo.checkpoint.source import Source
from octavo.spec.config import ModelConfig
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Plan


def weights_digest(options: EngineOptions, config: ModelConfig, source: Source) -> str | None:
    """Of the layers' vectors and the first row of each matrix, or of its first expert's, as
    float32: sharding the files anew or widening their type changes nothing. None for dummy weights.

    Profiles store it, so it may not change within a version.
    """
    if options.dummy_weights:
        return None
    from octavo.checkpoint.experts import Stacks
    from octavo.checkpoint.files import TensorFiles

    tensors = TensorFiles(source, config.naming).tensors
    stacks = Stacks(tensors, config.graph.weights, config.naming.interleaved_experts)
    layers = (each for each in config.graph.weights if each.layer is not None)
    names = (stacks.place(weight, part).tensor for weight in layers for part in weight.parts)
    digest = hashlib.sha256()
    for name in sorted(tensors.keys() & names):
        array = tensors[name].array()
        digest.update((array if array.ndim < 2 else array[0]).astype("<f4").tobytes())
    return digest.hexdigest()[:16]


def check_profile(options: EngineOptions, plan: Plan, source: Source) -> None:
    """Planning has compared the shapes. This compares the weights."""
    profile = plan.config.cache_profile
    if profile is None or profile.weights is None:
        return
    if weights_digest(options, plan.config, source) not in (None, profile.weights):
        raise profile.refusal(options.kv_cache_profile, options.model, "the weights differ")
