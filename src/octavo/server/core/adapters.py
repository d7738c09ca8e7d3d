"""The adapters that a server has by name."""

import asyncio
import itertools
import weakref
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from octavo.checkpoint.adapters import Adapters
from octavo.console import log
from octavo.lora.request import LoRARequest
from octavo.server.core import limits
from octavo.server.core.budget import Claim, Pool, Share
from octavo.server.core.errors import ApiError
from octavo.spec.adapters import Adapter
from octavo.spec.errors import RequestError, shown

_COPIES = 2  # here, and in the engine's process


class ServedAdapters:
    """A request holds its own `Adapter`, so no change here can disturb it."""

    def __init__(self, adapters: Adapters, base_names: Collection[str]) -> None:
        self.named: dict[str, LoRARequest] = {}  # replaced and never changed, as threads read it
        self._adapters, self._base_names = adapters, base_names
        self._planned: weakref.WeakSet[Adapter] = weakref.WeakSet()  # in room that the plan has
        self._numbers = itertools.count(1)
        self._changing = asyncio.Lock()
        # A load may be a download, which requests are not to wait for.
        self._loader, self._reader = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    async def load(self, name: str, path: str, base: str | None, replace: bool = False) -> None:
        async with self._changing:
            self._check(name, replace)
            request = LoRARequest(name, next(self._numbers), path, base)
            try:
                await asyncio.wrap_future(self._loader.submit(self._adapters.load, request))
            except RequestError as error:
                raise RequestError(str(error), "lora_path") from None
            if old := self.named.get(name):
                self._adapters.drop(old)
            self.named = self.named | {name: request}
            log.info("Loaded the adapter %r from %s", name, path)

    async def unload(self, name: str) -> None:
        async with self._changing:
            self._adapters.drop(self._named(name, "lora_name"))
            self.named = {key: each for key, each in self.named.items() if key != name}
            log.info("Unloaded the adapter %r", name)

    async def take(self, name: str, claim: Claim) -> Adapter:
        """One that has left the memory is read again. Beyond --max-cpu-loras, requests pay."""
        request = self._named(name, "model")
        if (adapter := self._adapters.in_memory(request)) is None:
            adapter = await asyncio.wrap_future(self._reader.submit(self._read, request))
        if len(self._planned) < self._adapters.capacity:
            self._planned.add(adapter)
        if adapter not in self._planned:
            size = _COPIES * sum(a.nbytes + b.nbytes for a, b in adapter.factors.values())
            # However large it is, its turn comes.
            claim.hold({}, Share("model", Pool(adapter.digest, 1), min(size, claim.most // 2), 1))
        return adapter

    def _read(self, request: LoRARequest) -> Adapter:
        try:
            return self._adapters.get(request)
        except RequestError as error:
            log.error("Cannot read again the %s", error)
            problem = f"the files of the adapter {shown(request.lora_name)} cannot be read"
            raise ApiError(500, f"{problem} any more. See the server's log.", "model") from None

    def _named(self, name: str, param: str) -> LoRARequest:
        if (request := self.named.get(name)) is None:
            raise ApiError(404, f"there is no adapter {shown(name)}. See /v1/models.", param)
        return request

    def _check(self, name: str, replace: bool) -> None:
        if not (name.strip() and name.isprintable() and len(name) <= limits.ADAPTER_NAME):
            problem = f"must be 1 to {limits.ADAPTER_NAME} printable characters"
        elif name in self._base_names:
            problem = "is the model's own. Choose another"
        elif name in self.named and not replace:
            problem = "is taken. Choose another, or unload it, or set load_inplace"
        elif name not in self.named and len(self.named) >= limits.ADAPTERS:
            problem = f"would make more than {limits.ADAPTERS}. Unload one"
        else:
            return
        raise RequestError(f"the adapter's name {shown(name)} {problem}.", "lora_name")
