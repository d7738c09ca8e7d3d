"""Model families. Each is a reader of `config.json`, a weight table and three functions."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from octavo.models import gpt2, llama
from octavo.quantization import weight_formats
from octavo.quantization.cache_scheme import wants_fp8_cache
from octavo.quantization.config import read_quantization
from octavo.spec import keys
from octavo.spec.config import ModelConfig
from octavo.spec.errors import OctavoError, shown
from octavo.spec.fields import Fields
from octavo.spec.model import Family, Ops, StageOps, Tensor, Weight, Weights
from octavo.spec.rank import Rank


class _Architecture(NamedTuple):
    model_type: str
    family: Family
    read: Callable[[str, Fields], ModelConfig]


_ARCHITECTURES = {
    "LlamaForCausalLM": _Architecture("llama", llama, llama.read_config),
    "MistralForCausalLM": _Architecture("mistral", llama, llama.read_config),
    "Qwen2ForCausalLM": _Architecture("qwen2", llama, llama.read_config),
    "Qwen3ForCausalLM": _Architecture("qwen3", llama, llama.read_config),
    "GPT2LMHeadModel": _Architecture("gpt2", gpt2, gpt2.read_config),
}


def read_config(raw: Mapping[str, Any], model: str) -> ModelConfig:
    """Interprets the `config.json` of `model`."""
    fields = Fields(raw, f"config.json of {model}")
    name = _architecture(fields, model)
    architecture = _ARCHITECTURES[name]
    keys.refuse_impossible(fields)
    config = replace(architecture.read(name, fields), fp8_cache=wants_fp8_cache(fields))
    config = with_formats(read_quantization(fields, config, architecture.family, model))
    fields.warn_of_unread(keys.HARMLESS_IN_CONFIG)
    return replace(config, warnings=tuple(fields.warnings))


def _architecture(fields: Fields, model: str) -> str:
    """Where the two disagree, `model_type` wins over `architectures`, as in Transformers."""
    named, kind = fields.get("architectures", list, []), fields.raw.get("model_type")
    by_name = next((name for name in _ARCHITECTURES if name in named), None)
    by_type = next((name for name, each in _ARCHITECTURES.items() if each.model_type == kind), None)
    name = by_type or by_name
    if name is None or (named and by_name is None):
        raise OctavoError(
            f"{model} is of the architecture {shown(named[0] if named else kind)}, which Octavo "
            f"cannot run. Choose one of {', '.join(_ARCHITECTURES)}."
        )
    if kind and by_name and by_name != by_type:
        fields.warn(f"model_type {shown(kind)} does not go with {by_name}. It runs as {name}")
    return name


def family_of(config: ModelConfig) -> Family:
    return _ARCHITECTURES[config.architecture].family


def weight_table(config: ModelConfig) -> list[Weight]:
    table = family_of(config).weights(config)
    if config.quantization is None:
        return table
    formats = config.quantization.formats
    return [replace(weight, format=formats.get(weight.parts[0].source)) for weight in table]


def with_formats(config: ModelConfig, at_load: str | None = None, ranks: int = 1) -> ModelConfig:
    """Chooses formats that `ranks` can share: for the checkpoint's method, or for `at_load`."""
    if config.quantization is None and at_load is None:
        return config
    table = family_of(config).weights(config)
    scheme = config.quantization or weight_formats.at_load(str(at_load), table)
    return replace(config, quantization=weight_formats.choose(scheme, table, ranks))


def forward(
    ops: Ops, config: ModelConfig, weights: Mapping[int | None, Weights], caches: list[Tensor]
) -> Tensor:
    """Runs the whole model and returns the wanted logits. Replaces the items of `caches`."""
    family = family_of(config)
    x = family.embed(ops, weights[None])
    for index in range(config.layers):
        x, caches[index] = family.layer(ops, config, index, weights[index], x, caches[index])
    return family.head(ops, weights[None], x)


def forward_stage(
    ops: StageOps, rank: Rank, weights: Mapping[int | None, Weights], caches: list[Tensor]
) -> Tensor | None:
    """The same for a rank's layers, with a cache for each. Only the last stage has logits."""
    family = family_of(rank.config)
    x = family.embed(ops, weights[None]) if rank.first else ops.receive()
    for at, index in enumerate(rank.layers):
        x, caches[at] = family.layer(ops, rank.config, index, weights[index], x, caches[at])
    if rank.last:
        return family.head(ops, weights[None], x)
    ops.send(x)
    return None
