"""A model's files, in a folder or on the Hugging Face hub."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from octavo.models.quantization import TENSOR_NAMES
from octavo.spec.errors import OctavoError, first_line
from octavo.spec.files import read_json

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_LARGEST_HEADER = 10**8  # that safetensors reads
# Where some tools keep their settings, rather than in config.json.
_QUANTIZATION_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}


class Source:
    def __init__(self, name: str, revision: str | None = None, cache: str | None = None) -> None:
        self.name = name
        self._revision = revision
        self._cache = str(Path(cache).expanduser()) if cache else None
        self._repository = name.rstrip("/")
        self._folder: Path | None = None
        try:
            folder = Path(name).expanduser()
            if folder.is_dir():
                self._folder = folder
            elif folder.is_file():
                raise OctavoError(f"{name} is a file. Pass the folder that holds config.json.")
        except (OSError, RuntimeError) as error:
            raise OctavoError(f"cannot open {name}: {first_line(error)}.") from None
        if self._folder is None and not _HUB_NAME.fullmatch(self._repository):
            raise OctavoError(f"there is no folder {name}. Pass a folder or a name on the hub.")

    def find(self, file: str) -> Path | None:
        """The path of a file, downloaded if need be, or None if the model has no such file."""
        if self._folder is None:
            return self._download(file)
        path = self._folder / file
        return path if path.is_file() else None

    def find_all(self, files: Iterable[str]) -> list[Path]:
        return [path for file in files if (path := self.find(file))]

    def find_folder(self, name: str) -> list[Path]:
        """The files in a sub-folder, downloaded if need be. A missing folder has none."""
        root = self._folder
        if root is None:
            from huggingface_hub import snapshot_download

            where: dict[str, Any] = {"revision": self._revision, "cache_dir": self._cache}
            root = Path(snapshot_download(self._repository, allow_patterns=f"{name}/*", **where))
        return sorted(path for path in (root / name).glob("*") if path.is_file())

    def config(self, fresh: bool = True) -> dict[str, Any]:
        """`config.json`, with what other files say of the weights' quantization.

        Unless it must be `fresh`, a cached copy is taken without asking the hub for a newer.
        """
        cached = None if fresh else self._cached("config.json")
        path = cached or self.find("config.json")
        if path is None:
            raise OctavoError(
                f"{self.name} has no config.json. Pass a model in Transformers' format."
            )
        config = dict(read_json(path))
        find = self._cached if cached else self.find
        scheme = config.get("quantization_config") or config.get("compression_config")
        for file, method in _QUANTIZATION_FILES.items():
            if not scheme and (path := find(file)):
                scheme = {"quant_method": method} | read_json(path)
        if not scheme:
            return config
        return config | {"quantization_config": scheme, TENSOR_NAMES: self._names(find, not cached)}

    def _names(self, find: Callable[[str], Path | None], ask: bool) -> list[str]:
        """Of the tensors, if they can be had without the weights. Loading reports any damage."""
        with suppress(Exception):
            if index := find(INDEX):
                return list(read_json(index)["weight_map"])
            if path := self.find(SINGLE) if self._folder else self._cached(SINGLE):
                with path.open("rb") as file:
                    size = min(int.from_bytes(file.read(8), "little"), _LARGEST_HEADER)
                    return list(json.loads(file.read(size)))
            if ask and not self._folder:
                from huggingface_hub import parse_safetensors_file_metadata as parse

                return list(parse(self._repository, SINGLE, revision=self._revision).tensors)
        return []

    def _cached(self, file: str) -> Path | None:
        if self._folder is not None:
            return None
        from huggingface_hub import try_to_load_from_cache

        try:
            known = try_to_load_from_cache(self._repository, file, self._cache, self._revision)
        except (OSError, ValueError):  # a bad name, which `_download` explains
            return None
        return Path(known) if isinstance(known, str) else None

    def _download(self, file: str) -> Path | None:
        import huggingface_hub as hub
        from huggingface_hub import errors

        where: dict[str, Any] = {"revision": self._revision, "cache_dir": self._cache}
        try:
            if self._revision and re.fullmatch("[0-9a-f]{40}", self._revision):
                known = hub.try_to_load_from_cache(self._repository, file, **where)
                if known is not None:  # a path, or the mark of a file that does not exist
                    return Path(known) if isinstance(known, str) else None
            path = Path(hub.hf_hub_download(self._repository, file, **where))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError:
            problem = "it is gated. Accept its terms on the hub, then set HF_TOKEN"
        except errors.RevisionNotFoundError:
            problem = f"it has no revision {self._revision}. Check --revision"
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            problem = (
                "no folder and no model on the hub has that name. "
                "Check the spelling; for a private model, set HF_TOKEN"
            )
        except Exception as error:  # the hub client passes on those of its HTTP library
            unreachable = isinstance(error, errors.LocalEntryNotFoundError)
            if unreachable and file != "config.json" and not file.endswith(".safetensors"):
                return None  # offline, a cache that lacks an optional file still works
            problem = (
                f"{file} is not in the local cache, and the hub did not provide it "
                f"({first_line(error.__cause__ or error)}). "
                "Check the name and the network, or pass a folder"
            )
        else:
            # All other files come from the same commit, and cached ones need no request.
            self._revision = path.parents[file.count("/")].name
            return path
        raise OctavoError(f"cannot load {self.name}: {problem}.")
