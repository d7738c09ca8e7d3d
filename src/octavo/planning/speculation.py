"""Reads the model that drafts, if there is one, and checks it against the target."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from octavo import models
from octavo.checkpoint.folder import VOCABULARIES
from octavo.checkpoint.head import with_stored_head
from octavo.checkpoint.source import Source
from octavo.models.mtp import read_head
from octavo.spec.config import ModelConfig
from octavo.spec.errors import OctavoError
from octavo.spec.files import read_json, read_text
from octavo.spec.options import EngineOptions

_OTHER_METHODS = re.compile("eagle3?|medusa|mlp_speculator|dflash", re.IGNORECASE)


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
        draft = _read_model(own, raw)
    if own is not source and not _same_tokens(own, source.of_tokenizer(options), draft, config):
        raise OctavoError(
            f"the draft model {own.name} has another tokenizer than {source.name}. Choose one of "
            'the same family, or the method "suffix", which needs no second model.'
        )
    if options.speculation.method != "mtp" and not options.dummy_weights:
        draft = with_stored_head(own, draft, download=fresh)
    return replace(config, draft=draft)


def _read_model(source: Source, raw: dict[str, Any]) -> ModelConfig:
    """vLLM infers other methods from a model. EAGLE's first heads claim to be a Llama's layer."""
    lone = raw.get("num_hidden_layers") == 1
    names = f"{raw.get('architectures')} {raw.get('model_type')} {source.name * lone}"
    if found := _OTHER_METHODS.search(names):
        raise OctavoError(
            f"{source.name} is a head for the method {found[0].lower()!r}, which Octavo does not "
            'have. Choose a small model of the same family, or the method "suffix".'
        )
    draft = models.read_config(raw, source.name)
    if draft.pooler or draft.encoder:
        raise OctavoError(f"{source.name} cannot generate, and so cannot draft. Choose a decoder.")
    return draft


def _same_tokens(own: Source, other: Source, draft: ModelConfig, target: ModelConfig) -> bool:
    """With no files to compare, only their numbers tell."""
    for file in VOCABULARIES:
        if (first := own.find(file)) and (second := other.find(file)):
            return _tokens(first) == _tokens(second)
    return draft.vocab_size == target.vocab_size


def _tokens(path: Path) -> object:
    """What each id stands for. How a text is cut into them does not matter to a draft."""
    if path.suffix != ".json":
        return read_text(path) if path.suffix == ".txt" else path.read_bytes()
    match whole := read_json(path):
        case {"model": {"vocab": vocab}, "added_tokens": list(added)}:
            entries = (each for each in added if isinstance(each, dict))
            return vocab, [(each.get("id"), each.get("content")) for each in entries]
    return whole
