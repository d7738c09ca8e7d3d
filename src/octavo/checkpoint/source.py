"""A model's files, in a folder or on the Hugging Face hub."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from octavo.checkpoint.folder import CONFIG, INDEX, Files, Folder, other_weights, weight_names
from octavo.checkpoint.header import read_names
from octavo.console import log
from octavo.quantization.config import TENSOR_NAMES
from octavo.spec.errors import OctavoError, first_line
from octavo.spec.files import read_json
from octavo.spec.options import EngineOptions

if TYPE_CHECKING:
    from octavo.checkpoint.hub import Repository

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# Where some tools keep their settings, rather than in config.json.
_QUANTIZATION_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}


class Source:
    def __init__(
        self,
        name: str,
        revision: str | None = None,
        cache: str | None = None,
        token: str | bool | None = None,
    ) -> None:
        self.name = name
        self._hub: Repository | None = None
        self._told = 0  # of the hub's unchecked files
        try:
            folder = Path(name).expanduser()
            local, file = folder.is_dir(), folder.is_file()
        except (OSError, RuntimeError) as error:
            raise OctavoError(f"cannot open {name}: {first_line(error)}.") from None
        if file:
            raise OctavoError(f"{name} is a file. Pass the folder that holds config.json.")
        if not local:
            if not _HUB_NAME.fullmatch(name.rstrip("/")):
                raise OctavoError(f"there is no folder {name}. Pass a folder or a name on the hub.")
            from octavo.checkpoint import hub  # slow to import

            cache = cache and str(Path(cache).expanduser())
            self._hub = hub.Repository(name, revision, cache, token)
        self._files: Files = self._hub or Folder(name, folder)
        self._beside_config: Files = self._files

    def of_tokenizer(self, options: EngineOptions) -> "Source":
        if not options.tokenizer and not options.tokenizer_revision:
            return self
        name = options.tokenizer or self.name
        return Source(name, options.tokenizer_revision, options.download_dir, options.hf_token)

    @property
    def on_hub(self) -> bool:
        return self._hub is not None

    def find(self, file: str) -> Path | None:
        """The path of a file, downloaded if need be, or None if the model has no such file."""
        return next(iter(self.find_all([file])), None)

    def find_all(self, files: Iterable[str]) -> list[Path]:
        paths = [path for file in files if (path := self._files.find(file))]
        if self._hub and (unchecked := self._hub.unchecked[self._told :]):
            self._told += len(unchecked)
            log.warning(
                "Only the hub knows whether %s has %s. Going on with what is in the cache.",
                self.name,
                ", ".join(unchecked),
            )
        return paths

    def find_folder(self, name: str) -> list[Path]:
        """The files in a sub-folder, downloaded if need be. A missing folder has none."""
        return self.find_all(self._files.names(name))

    def config(self, fresh: bool = True) -> dict[str, Any]:
        """`config.json`, with what other files say of the weights' quantization.

        Unless it must be `fresh`, a cached copy is taken without asking the hub for a newer.
        """
        if self._hub:
            self._hub.needs_weights = True
        cached = self._at_hand()
        files = cached if cached and not fresh and cached.has(CONFIG) else self._files
        self._beside_config = files
        path = files.find(CONFIG)
        if path is None and not self._hub and files.has("adapter_config.json"):
            raise OctavoError(
                f"{self.name} is an adapter. Pass its base as the model, with --enable-lora, and "
                "name this in --lora-modules or in a LoRARequest."
            )
        if path is None:
            raise OctavoError(
                f"{self.name} has no config.json. Pass a model in Transformers' format."
            )
        config = dict(read_json(path))
        scheme = config.get("quantization_config") or config.get("compression_config")
        for file, method in _QUANTIZATION_FILES.items():
            if not scheme and (path := files.find(file)):
                scheme = {"quant_method": method} | read_json(path)
        if not scheme:
            return config
        names = self.tensor_names(ask=files is self._files)
        return config | {"quantization_config": scheme, TENSOR_NAMES: names}

    def has(self, file: str) -> bool:
        """The hub is asked only if it was for `config`."""
        return self._beside_config.has(file)

    def settings(self, file: str, kind: type = dict) -> Any:
        """What a JSON file holds, or None if there is none."""
        path = self.find(file)
        return path and read_json(path, kind)

    def weights(self) -> list[Path]:
        """The safetensors files, downloaded if need be."""
        names = weight_names(self._for_weights())
        return [path for name in names if (path := self._files.find(name))]

    def weights_at_hand(self) -> list[Path]:
        """The same if they need no download, or else none. Loading reports any damage."""
        with suppress(OctavoError):
            if files := self._at_hand():
                return [path for name in weight_names(files) if (path := files.find(name))]
        return []

    def unread_weights(self) -> list[str]:
        files = self._for_weights()
        return sorted(set(other_weights(files)) - set(weight_names(files)))

    def tensor_names(self, ask: bool) -> list[str]:
        """If they can be had without a download of the weights. The hub may be asked for them."""
        with suppress(Exception):
            if paths := self.weights_at_hand():
                return sorted(key for path in paths for key in read_names(path))
            files = self._files if ask else self._at_hand()
            if self._hub and ask and len(names := weight_names(self._hub)) == 1:
                return sorted(self._hub.tensor_names(names[0]))
            if files and (index := files.find(INDEX)):
                return sorted(read_json(index)["weight_map"])
        return []

    def _at_hand(self) -> Files | None:
        return self._hub.snapshot if self._hub else self._files

    def _for_weights(self) -> Files:
        """Without the hub, the cached weights do, whichever others it may have."""
        if self._hub and self._hub.down and self._hub.snapshot and self._hub.whole():
            return self._hub.snapshot
        return self._files
