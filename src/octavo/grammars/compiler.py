"""Compiles each grammar once."""

import os
import threading
import weakref
from collections.abc import Callable

from octavo.grammars.limits import CACHE_BYTES, PARAM, compile_bytes
from octavo.grammars.matching import Compiled
from octavo.grammars.vocabulary import Vocabulary, load_tokenizer
from octavo.spec.errors import RequestError, first_line

_COMPILERS: "weakref.WeakSet[Compiler]" = weakref.WeakSet()


class Compiler:
    """Threads may share one. Making it holds the GIL, but compiling does not."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._forget()
        _COMPILERS.add(self)
        self._tokenizer = self._problem = None
        try:
            self._tokenizer = load_tokenizer(vocabulary)
        except ValueError as error:
            self._problem = first_line(error)

    def compile(self, source: str, reserve: Callable[[int], None] | None = None) -> Compiled:
        """`reserve` is told the most memory that the work may take, if there is any to do."""
        if self._problem:
            raise RequestError(
                f"this model's tokenizer cannot give structured outputs ({self._problem}).", PARAM
            )
        with self._lock:
            compiled = self._alive.setdefault(source, Compiled(self._tokenizer, source))
        if reserve and not compiled.first_mask:
            reserve(compile_bytes(source))
        compiled.prepare()
        self._keep(compiled)
        return compiled

    def is_special(self, token: int) -> bool:
        """Whether a grammar must name the token by its id, since no text matches it."""
        return bool(self._tokenizer and self._tokenizer.is_special_token(token))

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._alive: weakref.WeakValueDictionary[str, Compiled] = weakref.WeakValueDictionary()
        self._recent: dict[Compiled, None] = {}  # the oldest first

    def _keep(self, compiled: Compiled) -> None:
        with self._lock:
            self._recent.pop(compiled, None)
            self._recent[compiled] = None
            while sum(each.size for each in self._recent) > CACHE_BYTES:
                del self._recent[next(iter(self._recent))]


def _after_fork() -> None:
    """A thread that the fork lacks may hold a grammar's lock, even between calls."""
    for compiler in _COMPILERS:
        compiler._forget()


os.register_at_fork(after_in_child=_after_fork)
