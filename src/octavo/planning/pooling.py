"""Settles whether a model pools, and how: by the options, its files and its architecture."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from octavo import models
from octavo.checkpoint.modules import MODULES, Modules
from octavo.checkpoint.source import Source
from octavo.models.pooling import Recipe
from octavo.spec.config import ModelConfig
from octavo.spec.errors import OctavoError, first_line, shown
from octavo.spec.fields import Fields
from octavo.spec.files import read_text
from octavo.spec.options import EngineOptions
from octavo.spec.pooling import CLASSIFY, EMBED, TOKEN_CLASSIFY, TOKEN_EMBED, PoolingType, Verdict

_TOKENS = "classifier_from_token"
_MOST_TOKENS = 4096
_CONTRAST, _APART = "from_2_way_softmax", "no_post_processing"
# Each with the names that vLLM has or had for it.
_TYPE = ("pooling_type", "seq_pooling_type")
_ACTIVATION = ("use_activation", "normalize", "activation", "softmax")


def find_recipe(options: EngineOptions, source: Source, raw: Mapping[str, Any]) -> Recipe | None:
    """None if the model is to generate. `raw` is its config."""
    saved = models.saved_task(raw, source.name)
    asked = options.convert if options.convert in (EMBED, CLASSIFY) else None
    if options.runner == "generate":
        if asked:
            raise OctavoError(f"--convert {asked} needs --runner pooling, not generate.")
        if saved:
            raise OctavoError(f"{source.name} has no head to generate with. Leave --runner out.")
        return None
    fields = Fields(raw, f"config.json of {source.name}")
    tokens = asked != EMBED and fields.get(_TOKENS, list, None)
    if not (saved or asked or tokens or source.has(MODULES)):
        if options.runner != "pooling":
            return None
        if options.convert == "none":
            raise OctavoError(f"{source.name} was saved to generate. Pass --convert embed to pool.")

    tokenizer = source.of_tokenizer(options)
    if tokens:
        recipe = Recipe(CLASSIFY, verdict=_verdict(fields, tokenizer))
    elif source.find(MODULES):
        recipe = _from_modules(source, generates=not saved)
    else:
        recipe = Recipe(saved or EMBED)
    if asked and asked != recipe.task:
        recipe = Recipe(asked, length=recipe.length, lower_case=recipe.lower_case)
    if recipe.task == CLASSIFY and not (recipe.type or recipe.verdict) and saved in (None, EMBED):
        raise OctavoError(
            f"{source.name} was not saved with a classifier. Use a model that was, or name the "
            f"""tokens that a decoder is to score: --hf-overrides '{{"{_TOKENS}": [...]}}'."""
        )
    # Newer files have the length only here. Where there is none, it is a huge number.
    most = (tokenizer.settings("tokenizer_config.json") or {}).get("model_max_length")
    usual = most if type(most) is int and most > 1 else None
    return replace(recipe, length=recipe.length or usual)


def with_settings(options: EngineOptions, config: ModelConfig) -> ModelConfig:
    """Lays --pooler-config over what the files say."""
    pooler, fields = config.pooler, Fields(options.pooler_config or {}, "--pooler-config", fix="")
    if not fields.raw:
        return config
    if not pooler:
        fields.refuse(f"{options.model} generates. Pass --runner pooling too, or leave this out")
    for key, value in fields.raw.items():
        if value is not None and key not in (*_TYPE, *_ACTIVATION, "dimensions"):
            fields.refuse(f"{shown(key)} is not pooling_type, use_activation or dimensions")
    embeds, name = EMBED in pooler.tasks, fields.word(*_TYPE).upper() or pooler.type.value
    if name not in PoolingType.__members__:
        fields.refuse(f"pooling_type is {shown(name)}, not CLS, LAST, MEAN or ALL")
    if (type := PoolingType(name)) is PoolingType.ALL:
        tasks: tuple[str, ...] = (TOKEN_EMBED if embeds else TOKEN_CLASSIFY,)
    else:
        tasks = pooler.tasks if embeds else (CLASSIFY,)
    if (dimensions := fields.size("dimensions", None, high=pooler.width)) and not embeds:
        fields.refuse(f"dimensions are an embedding's, and {options.model} classifies")
    given = (fields.get(key, bool, None) for key in _ACTIVATION)
    active = next((each for each in given if each is not None), pooler.use_activation)
    pooler = replace(pooler, type=type, tasks=tasks, use_activation=active, dimensions=dimensions)
    return replace(config, pooler=pooler)


def refuse_pooling(config: ModelConfig, model: str) -> None:
    if config.pooler:
        fix = "" if config.encoder else ", or pass --runner generate if this one has a head"
        raise OctavoError(
            f"eval and calibrate compare logits, and {model} is a pooling model, which gives "
            f"none. Use a model that generates{fix}."
        )


def _from_modules(source: Source, generates: bool) -> Recipe:
    try:
        return Modules(source).recipe()
    except OctavoError as error:
        hint = " To generate with it, pass --runner generate." * generates
        raise OctavoError(f"{error}{hint}") from None


def _verdict(fields: Fields, tokenizer: Source) -> Verdict:
    """As vLLM takes it: tokens by their names, and a method."""
    names = fields.get(_TOKENS, list)
    qwen = fields.get("is_original_qwen3_reranker", bool, False)
    method = fields.get("method", str, _CONTRAST if qwen or len(names) == 2 else _APART)
    if method not in (_CONTRAST, _APART):
        fields.refuse(f"method is {shown(method)}, not {_CONTRAST} or {_APART}")
    if method == _CONTRAST and len(names) != 2:
        fields.refuse(f'{_TOKENS} must be two tokens, such as ["no", "yes"]')
    if len(names) > _MOST_TOKENS or not all(isinstance(each, str) for each in names):
        fields.refuse(f"{_TOKENS} must be up to {_MOST_TOKENS} tokens, each as text")
    if not (path := tokenizer.find("tokenizer.json")):
        fields.refuse(f"{_TOKENS} needs a tokenizer.json, which {tokenizer.name} lacks")
    from tokenizers import Tokenizer

    try:
        ids = list(map(Tokenizer.from_str(read_text(path)).token_to_id, names))
    except Exception as error:  # the library has no class for its own
        raise OctavoError(f"cannot read {path}: {first_line(error)}. Download it again.") from None
    if None in ids:
        fields.refuse(f"{_TOKENS} has {shown(names[ids.index(None)])}, which is not one token")
    return Verdict(tuple(each or 0 for each in ids), method == _CONTRAST)
