"""Settles whether the output head is the token table, which only the files can say."""

from contextlib import suppress
from dataclasses import replace

from octavo import models
from octavo.checkpoint.header import Entry, read_header
from octavo.checkpoint.source import Source
from octavo.spec.config import ModelConfig
from octavo.spec.errors import OctavoError

_HEAD = "lm_head"
_CHUNK = 2**20


def with_stored_head(source: Source, config: ModelConfig, download: bool) -> ModelConfig:
    """As in Transformers, a stored head that differs from the table is used, tied or not.

    Only weights that may hold such a head are downloaded for this, and only if `download`.
    """
    family = models.family_of(config)
    table = family.weights(config)[0].parts[0].source
    names = source.tensor_names(ask=download and config.tied)
    modules = {name.removeprefix(family.PREFIX).rpartition(".")[0] for name in names}
    has_table, has_head = table.removesuffix(".weight") in modules, _HEAD in modules
    paths = source.weights_at_hand()
    if not config.tied:
        if paths and has_table and not has_head:  # Transformers would make up a random one
            raise OctavoError(
                f"{source.name} lacks the tensor {_HEAD}.weight, and its config.json does not tie "
                "it to the token table. Download the model again or, if the two are one, pass "
                """--hf-overrides '{"tie_word_embeddings": true}'."""
            )
        return config
    if (names and not (has_table and has_head)) or not (names or download):
        return config
    if download:
        paths = source.weights()
    if not paths:
        note = f"{source.name} stores a head. If it differs from the token table, it adds memory."
        return replace(config, warnings=(*config.warnings, note))
    with suppress(Exception):  # loading reports any damage
        found = {k.removeprefix(family.PREFIX): v for p in paths for k, v in read_header(p).items()}
        head = found[f"{_HEAD}.weight"]
        quantized = has_table and table not in found
        if quantized or not _same(found[table], head):
            note = (
                f"{source.name} ties its head to the token table, but stores one that differs. "
                "The stored head is used."
            )
            return replace(config, tied=False, warnings=(*config.warnings, note))
    return config


def _same(one: Entry, other: Entry) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    with one.file.open("rb") as first, other.file.open("rb") as second:
        first.seek(one.start)
        second.seek(other.start)
        sizes = (min(_CHUNK, one.stop - at) for at in range(one.start, one.stop, _CHUNK))
        return all(first.read(size) == second.read(size) for size in sizes)
