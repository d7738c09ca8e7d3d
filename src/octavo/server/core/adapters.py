"""The adapters that a server has by name."""

import asyncio
import itertools
import weakref
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from octavo.checkpoint.adapters import Adapters
from octavo.console import log
from octavo.lora.request import LoRARequest
from octavo.server.core import limits
from octavo.server.core.budget import Claim, Pool, Share
from octavo.server.core.errors import ApiError
from octavo.spec.adapters import Adapter
from octavo.spec.errors import RequestError, shown

_COPIES = 2  # here, and in the engine's process


@dataclass
class Named:
    request: LoRARequest
    find: Callable[[], Adapter | None]  # for as long as it is in memory


class ServedAdapters:
    """A request holds its own `Adapter`, so no change here can disturb it."""

    def __init__(self, adapters: Adapters, base_names: Collection[str]) -> None:
        self.named: dict[str, Named] = {}  # is replaced and never changed, as threads read it
        self._adapters, self._base_names = adapters, base_names
        self._alive: weakref.WeakSet[Adapter] = weakref.WeakSet()
        self._numbers = itertools.count(1)
        self._changing = asyncio.Lock()
        # A load may be a download, which requests are not to wait for.
        self._loader, self._reader = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    async def load(self, name: str, path: str, base: str | None, replace: bool = False) -> None:
        async with self._changing:
            self._check(name, replace)
            request = LoRARequest(name, next(self._numbers), path, base)
            try:
                adapter = await asyncio.wrap_future(
                    self._loader.submit(self._adapters.load, request)
                )
            except RequestError as error:
                raise RequestError(str(error), "lora_path") from None
            if old := self.named.get(name):
                self._adapters.drop(old.request)
            self.named = self.named | {name: Named(request, weakref.ref(adapter))}
            log.info("Loaded the adapter %r from %s", name, path)

    async def unload(self, name: str) -> None:
        async with self._changing:
            self._adapters.drop(self._named(name, "lora_name").request)
            self.named = {key: each for key, each in self.named.items() if key != name}
            log.info("Unloaded the adapter %r", name)

    async def take(self, name: str, claim: Claim) -> Adapter:
        """One that has left the memory is read again."""
        named = self._named(name, "model")
        if (adapter := named.find()) is None:
            adapter = await asyncio.wrap_future(self._reader.submit(self._read, named))
        self._alive.add(adapter)
        if len(self._alive) > self._adapters.capacity:  # which is all that the plan counts
            size = _COPIES * sum(a.nbytes + b.nbytes for a, b in adapter.factors.values())
            claim.hold({}, Share("model", Pool(adapter.digest, 1), min(size, claim.most // 2), 1))
        return adapter

    def _read(self, named: Named) -> Adapter:
        try:
            adapter = named.find() or self._adapters.get(named.request)
        except RequestError as error:
            log.error("Cannot read again the %s", error)
            problem = f"the files of the adapter {shown(named.request.lora_name)} cannot be read"
            raise ApiError(500, f"{problem} any more. See the server's log.", "model") from None
        named.find = weakref.ref(adapter)
        return adapter

    def _named(self, name: str, param: str) -> Named:
        if (named := self.named.get(name)) is None:
            raise ApiError(404, f"there is no adapter {shown(name)}. See /v1/models.", param)
        return named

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
