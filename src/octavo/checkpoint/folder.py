"""A model's files in a folder, and which of them hold the weights."""

import re
from pathlib import Path
from typing import Protocol

from octavo.spec.errors import OctavoError, shown
from octavo.spec.files import read_json

CONFIG, INDEX, SINGLE = "config.json", "model.safetensors.index.json", "model.safetensors"
# A tokenizer has at least one of these.
VOCABULARIES = (
    "tokenizer.json",
    "vocab.json",
    "tokenizer.model",
    "vocab.txt",
    "sentencepiece.bpe.model",
)

_SHARD = re.compile(r"(.+)-\d+-of-(\d+)\.safetensors")


class Files(Protocol):
    name: str

    def has(self, file: str) -> bool: ...

    def find(self, file: str) -> Path | None: ...

    def names(self, folder: str = "") -> list[str]:
        """Of the files directly in a sub-folder, with its name before each."""


class Folder:
    def __init__(self, name: str, path: Path) -> None:
        self.name, self._path = name, path

    def has(self, file: str) -> bool:
        return self.find(file) is not None

    def find(self, file: str) -> Path | None:
        path = self._path / file
        try:
            if path.is_file():
                return path
        except OSError as error:
            raise OctavoError(f"cannot read {path}: {error.strerror}. Check the path.") from None
        if path.is_symlink():
            raise OctavoError(f"{path} is a link to nothing. Copy the model with `cp -L`.")
        return None

    def names(self, folder: str = "") -> list[str]:
        paths = (path for path in (self._path / folder).glob("*") if not path.is_dir())
        return sorted(path.relative_to(self._path).as_posix() for path in paths)


def weight_names(files: Files) -> list[str]:
    """The files that Transformers would read. Failing them, one file or one set of shards."""
    config = files.find(CONFIG)
    named = config and read_json(config).get("transformers_weights")
    for name in [str(named)] if named else [SINGLE, INDEX]:
        if name.endswith(".safetensors") and _is_there(files, name):
            return [name]
        if name.endswith(".index.json") and _is_there(files, name):
            return _shards(files, name)
    others = [] if named else [each for each in other_weights(files) if "adapter" not in each]
    sets = {match.groups() if (match := _SHARD.fullmatch(each)) else (each, 1) for each in others}
    if [int(count) for _, count in sets] == [len(others)]:
        return others
    if others:
        raise OctavoError(
            f"{files.name} has no {SINGLE} and no index, and {shown(others)} are not one file or "
            f"one whole set of shards. Rename the right file to {SINGLE}, or download the rest."
        )
    raise OctavoError(
        f"{files.name} has no {named or SINGLE}. Octavo reads no other format: convert the "
        "weights, or pass --load-format dummy for random ones."
    )


def other_weights(files: Files) -> list[str]:
    """Without Mistral's copy in its own layout, and the hidden files that macOS leaves."""
    names = (name for name in files.names() if name.endswith(".safetensors"))
    return [name for name in names if not name.startswith(("consolidated", "."))]


def _shards(files: Files, index: str) -> list[str]:
    path = files.find(index)
    places = path and read_json(path).get("weight_map")
    if not places or not isinstance(places, dict):
        raise OctavoError(f"{path} has no weight_map. Download the model again.")
    shards = sorted({str(each) for each in places.values()})
    for shard in shards:
        if not _is_there(files, shard):
            raise OctavoError(
                f"{files.name} lacks {shown(shard)}, which {index} lists. Download the model again."
            )
    return shards


def _is_there(files: Files, name: str) -> bool:
    """A name that one file gives for another may not lead out of the model."""
    return Path(name).name == name and files.has(name)
