"""Model families. Each is a function that reads `config.json` and traces the model."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from octavo.graph.builder import Builder
from octavo.models.pooling import Recipe, with_pooler
from octavo.models.registry import (
    ARCHITECTURES,
    ENCODERS,
    FAMILIES,
    MISSING,
    SYNONYMS,
    WRAPPERS,
    Family,
    Wrapper,
)
from octavo.models.rope import WANTED_LENGTH
from octavo.quantization.cache_scheme import wants_fp8_cache
from octavo.quantization.config import read_quantization
from octavo.quantization.weight_formats import with_formats
from octavo.spec import keys
from octavo.spec.config import ModelConfig, Naming
from octavo.spec.errors import OctavoError, shown
from octavo.spec.fields import Fields
from octavo.spec.pooling import CLASSIFY, EMBED, TOKEN_CLASSIFY

# Transformers has saved wrappers in two ways.
_WRAPPED = Naming(
    ("model.language_model.", "language_model.model.", "language_model.", "model."),
    unread=(
        "vision_tower",
        "visual",
        "multi_modal_projector",
        "mm_projector",
        "audio_tower",
        "embed_vision",
        "embed_audio",
    ),
)
_KINDS = ARCHITECTURES | {each.architecture: kind for kind, each in ENCODERS.items()}
_HEADS = re.compile(r"(Text)?(For[A-Z]\w*|LMHeadModel|Model)$")  # what follows a family's name
_GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_TASKS = {"ForSequenceClassification": CLASSIFY, "ForTokenClassification": TOKEN_CLASSIFY}
# Of pooling. `planning/pooling.py` reads the first three.
_POOLING_KEYS = """classifier_from_token is_original_qwen3_reranker method is_matryoshka
    matryoshka_dimensions sentence_transformers sbert_ce_default_activation_function id2label
    num_labels problem_type"""
_WHOLE = re.compile("|".join([keys.WHOLE.pattern, *_POOLING_KEYS.split()]))


def read_config(
    raw: Mapping[str, Any],
    model: str,
    length: int | None = None,
    recipe: Recipe | None = None,
    builder: Builder | None = None,
) -> ModelConfig:
    """Interprets the `config.json` of `model`. `length` is the context that was asked for.

    With a `recipe`, or if it was not saved to generate, the model pools.
    """
    fields = Fields({**raw, WANTED_LENGTH: length}, f"config.json of {model}")
    name = _architecture(fields, model)
    kind = _KINDS[name]
    wrapper = WRAPPERS.get(kind)
    if not wrapper and raw.get("text_config"):  # an override has named the text model itself
        same = (each for each in WRAPPERS.values() if each.text == kind)
        wrapper = next(same, Wrapper(name, kind, tied=False))
    family, fields = _unwrap(fields, wrapper) if wrapper else ((FAMILIES | ENCODERS)[kind], fields)
    keys.refuse_impossible(fields, family.by_layer)
    naming = _WRAPPED if wrapper else Naming(family.prefixes)
    naming = naming._replace(aliases=family.aliases, interleaved_experts=family.interleaved_experts)
    config = trace(family, fields, name, naming, builder)
    if task := saved_task(raw, model):
        recipe = recipe or Recipe(task)
    if recipe:
        fields.skip(*_POOLING_KEYS.split())
        config = with_pooler(config, fields, family.classifier, recipe)
        if recipe.length and (length or 0) <= 0:
            config = replace(config, max_length=min(config.max_length, recipe.length))
    config = replace(config, fp8_cache=wants_fp8_cache(fields))
    config = with_formats(read_quantization(fields, config, model))
    fields.warn_of_unread(keys.HARMLESS_IN_CONFIG)
    return replace(config, warnings=tuple(dict.fromkeys(fields.warnings)))


def saved_task(raw: Mapping[str, Any], model: str) -> str | None:
    """What a model pools for, by its architecture. None if it generates."""
    fields = Fields(raw, f"config.json of {model}")
    usual = _architecture(fields, model)
    named = [str(each) for each in fields.get("architectures", list, [])]
    name = next((each for each in named if _of_family(each) in _KINDS), usual)
    if _KINDS[usual] not in ENCODERS and name.endswith(_GENERATING):
        return None
    return next((task for suffix, task in _TASKS.items() if name.endswith(suffix)), EMBED)


def overridden(raw: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Under a wrapper, a key that is not the wrapper's own goes to its text model."""
    text, inner = raw.get("text_config"), overrides.get("text_config", {})
    if not isinstance(text, dict) or not isinstance(inner, dict):
        return {**raw, **overrides}
    own = {k: v for k, v in overrides.items() if k in raw or k in ("architectures", "model_type")}
    inner = {k: v for k, v in overrides.items() if k not in own} | inner
    whole = {k: v for k, v in inner.items() if _WHOLE.fullmatch(str(k))}
    return {**raw, **own, **whole, "text_config": text | inner}


def trace(
    family: Family,
    fields: Fields,
    architecture: str,
    naming: Naming,
    builder: Builder | None = None,
) -> ModelConfig:
    builder = builder or Builder()
    logits, max_length, tied, unread = family.trace(builder, fields)
    graph = builder.finish(logits)
    return ModelConfig(
        architecture=architecture,
        graph=graph,
        naming=naming._replace(unread=naming.unread + unread),
        stored_dtype=fields.dtype(),
        vocab_size=logits.width if graph.head else graph.weights[0].rows,
        hidden_size=graph.nodes[0].width,
        layers=graph.output.layer,
        max_length=max_length,
        tied=tied,
    )


def _architecture(fields: Fields, model: str) -> str:
    """Where the two disagree, `model_type` wins over `architectures`, as in Transformers."""
    named = [_of_family(each) for each in fields.get("architectures", list, [])]
    kind = _usual(fields.raw.get("model_type"))
    by_name = next((name for name in _KINDS if name in named), None)
    by_type = next((name for name, each in _KINDS.items() if each == kind), None)
    name = by_type or by_name
    if name is None and (missing := MISSING.get(str(kind))):
        raise OctavoError(
            f"{model} needs {missing}, which Octavo does not have. Use DeepSeek V3 or Kimi K2."
        )
    if name is None or (named and by_name is None):
        others = f"one of {', '.join(_KINDS)}"
        if named and not str(named[0]).endswith(_GENERATING):
            encoders = ", ".join(each.architecture for each in ENCODERS.values())
            others = f"a model that is built on {encoders} or one of Octavo's decoders"
        raise OctavoError(
            f"{model} is of the architecture {shown(named[0] if named else kind)}, which Octavo "
            f"cannot run. Choose {others}."
        )
    if kind and by_name and by_name != by_type:
        fields.warn(f"model_type {shown(kind)} does not go with {by_name}. It runs as {name}")
    return name


def _of_family(name: Any) -> Any:
    """The architecture that stands for a family, whichever head this one has."""
    name = _usual(name)
    if str(name) in _KINDS or not (head := _HEADS.search(str(name))):
        return name
    stem, pools = name[: head.start()], head[2] == "Model" or head[2] in _TASKS
    kin = (each for each in _KINDS if _HEADS.sub("", each) == stem)
    return next((each for each in kin if pools or _KINDS[each] in ENCODERS), name)


def _usual(name: Any) -> Any:
    return SYNONYMS.get(str(name), name)


def _unwrap(outer: Fields, wrapper: Wrapper) -> tuple[Family, Fields]:
    """The text model's fields, with those of the wrapper that concern the whole checkpoint."""
    text = outer.get("text_config", dict)
    whole = {k: v for k, v in outer.raw.items() if v is not None and _WHOLE.fullmatch(str(k))}
    outer.skip(*whole)
    outer.warn_of_unread(keys.HARMLESS_IN_WRAPPER)
    raw = {"tie_word_embeddings": wrapper.tied} | text | whole
    fields = outer.within(raw, f"text_config in {outer.origin}")
    kind = _usual(fields.get("model_type", str, wrapper.text))
    if kind not in FAMILIES:
        fields.refuse(f"model_type is {shown(kind)}, not one of {', '.join(FAMILIES)}")
    return FAMILIES[kind], fields
