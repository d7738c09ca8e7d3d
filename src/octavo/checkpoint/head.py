"""Settles whether the output head is the token table, which only the files can say."""

from contextlib import suppress
from dataclasses import replace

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
    naming = config.naming
    table = config.graph.weights[0].parts[0].source.removesuffix(".weight")
    names = source.tensor_names(ask=download and config.tied)
    if not names and config.tied and download and source.on_hub:  # which gave no header
        source.weights()
        names = source.tensor_names(ask=False)
    outer = (name for name in names if not name.endswith(".bias") and ".layers." not in name)
    modules = {naming.source(name).rpartition(".")[0] for name in outer}
    if not config.tied and table in modules and _HEAD not in modules:
        raise OctavoError(  # where Transformers would make up a random head
            f"{source.name} lacks the tensor {_HEAD}.weight, and its config.json does not tie it "
            "to the token table. Download the model again or, if the two are one, pass "
            """--hf-overrides '{"tie_word_embeddings": true}'."""
        )
    if not (config.tied and {table, _HEAD} <= modules):
        return config
    paths = source.weights() if download else source.weights_at_hand()
    if not paths:
        note = f"{source.name} stores a head. If it differs from the token table, it adds memory."
        return replace(config, warnings=(*config.warnings, note))
    with suppress(Exception):  # one of them is packed, or damaged as loading will report
        found = {naming.source(k): v for p in paths for k, v in read_header(p).items()}
        if _same(found[f"{table}.weight"], found[f"{_HEAD}.weight"]):
            return config
    note = f"{source.name} ties its head to the token table, but stores another, which is used."
    return replace(config, tied=False, warnings=(*config.warnings, note))


def _same(one: Entry, other: Entry) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    with one.file.open("rb") as first, other.file.open("rb") as second:
        first.seek(one.start)
        second.seek(other.start)
        sizes = (min(_CHUNK, one.stop - at) for at in range(one.start, one.stop, _CHUNK))
        return all(first.read(size) == second.read(size) for size in sizes)
