"""Reads the model that drafts, if there is one, and checks it against the target."""

from dataclasses import replace
from typing import Any

from octavo import models
from octavo.checkpoint.head import with_stored_head
from octavo.checkpoint.source import Source
from octavo.models.mtp import read_head
from octavo.spec.config import ModelConfig
from octavo.spec.errors import OctavoError
from octavo.spec.files import read_json
from octavo.spec.options import EngineOptions

_VOCABULARIES = ("tokenizer.json", "vocab.json", "tokenizer.model")


def draft_source(options: EngineOptions, target: Source) -> Source:
    name, revision = options.speculation.model, options.speculation.revision
    if not name or (name, revision or options.revision) == (options.model, options.revision):
        return target
    return Source(name, revision, options.download_dir, options.hf_token)


def with_drafter(
    options: EngineOptions, source: Source, config: ModelConfig, fresh: bool
) -> ModelConfig:
    if options.speculation.method not in ("draft_model", "mtp") or config.pooler:
        return config
    own = draft_source(options, source)
    raw = own.config(fresh)
    if options.speculation.method == "mtp":
        raw = models.overridden(raw, options.hf_overrides or {})
        draft = replace(read_head(raw, own.name, options.max_model_len), tied=config.tied)
        if draft.hidden_size != config.hidden_size:
            raise OctavoError(f"the head of {own.name} is not {source.name}'s. Leave its name out.")
    else:
        draft = models.read_config(raw, own.name)
        if options.load_format != "dummy":
            draft = with_stored_head(own, draft, download=fresh)
    if draft.pooler:
        raise OctavoError(f"{own.name} cannot generate, and so cannot draft. Choose a decoder.")
    if own is not source:
        _check_tokenizer(own, source.of_tokenizer(options))
    return replace(config, draft=draft)


def _check_tokenizer(draft: Source, target: Source) -> None:
    for file in _VOCABULARIES:
        if (own := draft.find(file)) and (other := target.find(file)):
            read = _tokens if file.endswith(".json") else lambda path: path.read_bytes()
            if read(own) == read(other):
                return
            raise OctavoError(
                f"the draft model {draft.name} has another tokenizer than {target.name}. Choose "
                'one of the same family, or the method "suffix", which needs no second model.'
            )


def _tokens(path: Any) -> Any:
    """What each id stands for. How a text is cut into them does not matter to a draft."""
    whole = read_json(path)
    if not isinstance(model := whole.get("model"), dict):
        return whole
    added = {each.get("id"): each.get("content") for each in whole.get("added_tokens") or ()}
    return model.get("vocab"), added
