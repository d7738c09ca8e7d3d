"""Finds PEFT's adapters, and keeps the last used in memory."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

from octavo.checkpoint.source import Source
from octavo.spec.adapters import Adapter
from octavo.spec.errors import OctavoError, RequestError, shown
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Plan

if TYPE_CHECKING:
    from octavo.checkpoint.adapters.base import Base

SETTINGS, TENSORS = "adapter_config.json", "adapter_model.safetensors"

_PARAM = "lora_request"
_LONGEST = 4096  # of a name or a path
_MOST_KNOWN = 8192  # more than --max-cpu-loras may be


class _Key(NamedTuple):
    name: str
    number: int
    path: str


class _Read(NamedTuple):
    digest: bytes
    files: list[Path]
    stamps: object  # of the files, before they were read


class Adapters:
    """For any thread. A request holds its own `Adapter`, so nothing here can disturb it.

    Each method takes something like a `LoRARequest`, and refuses with a `RequestError`.
    """

    def __init__(self, options: EngineOptions, source: Source, plan: Plan) -> None:
        self.capacity = options.max_cpu_loras or options.max_loras
        self._options, self._source, self._plan = options, source, plan
        # In these two, the longest unused is first.
        self._kept: dict[_Key, Adapter] = {}
        self._known: dict[_Key, _Read] = {}
        # One that was evicted need not be read again while a request holds it.
        self._alive: WeakValueDictionary[bytes, Adapter] = WeakValueDictionary()
        self._base: Base | None = None
        # Reading takes turns, which bounds its memory. What is in memory never waits for it.
        self._keeping, self._reading = threading.RLock(), threading.Lock()

    def get(self, request: Any, follow: bool = False) -> Adapter:
        """The copy in memory if there is one, unless it is to `follow` files that have changed."""
        key = self._key(request)
        if getattr(request, "load_inplace", False):
            return self.load(request)
        return self._recall(key, follow) or self._load(key, lambda: self._recall(key, follow))

    def in_memory(self, request: Any) -> Adapter | None:
        """It touches no file, so an event loop may ask."""
        return self._recall(self._key(request), follow=False)

    def load(self, request: Any) -> Adapter:
        """From its files as they are now. If that fails, the copy in memory stays."""
        return self._load(self._key(request), lambda: None)

    def drop(self, request: Any) -> None:
        key = self._key(request)
        with self._keeping:
            self._kept.pop(key, None)
            self._known.pop(key, None)

    def _recall(self, key: _Key, follow: bool) -> Adapter | None:
        with self._keeping:
            read = self._known.get(key)
            if not read or (follow and _stamps(read.files) not in (read.stamps, None)):
                return None
            adapter = self._alive.get(read.digest)
            return adapter and self._keep(key, read, adapter)

    def _load(self, key: _Key, meanwhile: Callable[[], Adapter | None]) -> Adapter:
        """`meanwhile` gives what another thread has read while this one waited."""
        try:
            files = self._find(key.path)
            with self._reading:
                if adapter := meanwhile():
                    return adapter
                stamps, adapter = _stamps(files), self._read(*files)
                return self._keep(key, _Read(adapter.digest, files, stamps), adapter)
        except OctavoError as error:
            raise RequestError(f"adapter {shown(key.name)}: {error}", _PARAM) from None

    def _keep(self, key: _Key, read: _Read, adapter: Adapter) -> Adapter:
        with self._keeping:
            adapter = self._alive.setdefault(adapter.digest, adapter)
            _put_last(self._kept, key, adapter, self.capacity)
            _put_last(self._known, key, read, _MOST_KNOWN)
        return adapter

    def _key(self, request: Any) -> _Key:
        if not self._plan.config.adapter_slots:
            raise RequestError(
                "the engine has no room for LoRA adapters. Start it with --enable-lora, which is "
                "enable_lora=True in Python.",
                _PARAM,
            )
        name, number, path = (
            getattr(request, f"lora_{n}", None) for n in ("name", "int_id", "path")
        )
        path = os.fspath(path) if isinstance(path, os.PathLike) else path
        if not (isinstance(name, str) and isinstance(number, int) and isinstance(path, str)):
            raise RequestError(
                f"{_PARAM} must be a LoRARequest(name, id, path), not {shown(request)}.", _PARAM
            )
        if not (0 < len(name) <= _LONGEST and 0 < len(path) <= _LONGEST and path.isprintable()):
            raise RequestError(
                f"an adapter's name and path must each be a line of 1 to {_LONGEST} characters.",
                _PARAM,
            )
        return _Key(name, number, path)

    def _find(self, path: str) -> list[Path]:
        if os.path.isfile(os.path.expanduser(path)):
            raise OctavoError(f"{path} is a file. Pass the folder that holds {SETTINGS}.")
        source = Source(path, None, self._options.download_dir, self._options.hf_token)
        if not (settings := source.find(SETTINGS)):
            raise OctavoError(
                f"{path} has no {SETTINGS}. Pass a folder that PEFT's save_pretrained wrote."
            )
        if not (tensors := source.find(TENSORS)):
            raise OctavoError(
                f"{path} has no {TENSORS}, and Octavo reads no pickles such as adapter_model.bin. "
                "Load it with PEFT, and save it with safe_serialization=True."
            )
        return [settings, tensors]

    def _read(self, settings: Path, tensors: Path) -> Adapter:
        from octavo.checkpoint.adapters import base, factors  # which import NumPy

        self._base = self._base or base.Base(self._options, self._source, self._plan)
        return factors.read_adapter(settings, tensors, self._base)


def _put_last(recent: dict, key: _Key, value: object, most: int) -> None:
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > most:
        del recent[next(iter(recent))]


def _stamps(files: list[Path]) -> object:
    """None if one is gone."""
    try:
        stats = [file.stat() for file in files]
    except OSError:
        return None
    return [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in stats]
