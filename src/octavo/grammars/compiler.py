"""Compiles each grammar once."""

import threading
import weakref

from octavo.grammars.limits import CACHE_BYTES, PARAM, compile_bytes
from octavo.grammars.matching import Compiled
from octavo.grammars.vocabulary import Vocabulary, load_tokenizer
from octavo.spec.errors import RequestError, first_line


class Compiler:
    """Threads may share one. Making it holds the GIL, but compiling does not."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._lock = threading.Lock()
        self._alive: weakref.WeakValueDictionary[str, Compiled] = weakref.WeakValueDictionary()
        self._recent: dict[Compiled, int] = {}  # with their sizes, the oldest first
        self._tokenizer = self._problem = None
        try:
            self._tokenizer = load_tokenizer(vocabulary)
        except ValueError as error:
            self._problem = first_line(error)

    def compile(self, source: str) -> Compiled:
        if self._problem:
            raise RequestError(
                f"this model's tokenizer cannot give structured outputs ({self._problem}).", PARAM
            )
        with self._lock:
            compiled = self._alive.setdefault(source, Compiled(self._tokenizer, source))
        if compiled.prepare() or compiled in self._recent:
            self._keep(compiled, self._recent.get(compiled) or compile_bytes(source))
        return compiled

    def _keep(self, compiled: Compiled, size: int) -> None:
        with self._lock:
            self._recent.pop(compiled, None)
            if size <= CACHE_BYTES:
                self._recent[compiled] = size
            while sum(self._recent.values()) > CACHE_BYTES:
                del self._recent[next(iter(self._recent))]
