"""A compiled grammar, and the matchers that follow it.

The copies of an `LLMatcher` share one lexer, which grows with every mask. It is behind a lock that
some calls wait for with the GIL held, and once it has met a limit it fails for all of them. So the
copies take turns here, and a lexer that is spent is built anew.
"""

import copy
import threading
import time
import weakref
from typing import Any

from octavo.grammars import limits
from octavo.spec.errors import RequestError

_SLOW_SECONDS = 0.01  # a mask that takes longer does more than walk the vocabulary
_LEXER_SECONDS = 0.5  # of slow masks, in which the lexers together may grow by some 40 MB
_GROWING: "weakref.WeakSet[Compiled]" = weakref.WeakSet()  # which share that time


class Compiled:
    """Threads may share one, but its matchers compute their masks one at a time."""

    def __init__(self, tokenizer: Any, source: str) -> None:
        self.first_mask = b""
        self.empty = False  # whether an end token is all that it allows
        self.matcher_bytes = limits.matcher_bytes(source)
        self._tokenizer = tokenizer
        self._source = source
        self._lock = threading.Lock()
        self._root: Any = None
        self._copies: weakref.WeakKeyDictionary[Matcher, _Copy] = weakref.WeakKeyDictionary()
        self._first_seconds = self._slow_seconds = 0.0

    @property
    def size(self) -> int:
        """An estimate of the bytes that it takes now."""
        return limits.kept_bytes(self._source, self._first_seconds + self._slow_seconds)

    def prepare(self) -> None:
        """Compiles the grammar, unless that is done."""
        if self.first_mask:
            return
        with self._lock:
            if self.first_mask:
                return
            began = time.thread_time()
            self._renew()
            probe = self._root.deep_copy()
            mask = probe.compute_bitmask()  # some faults show only now
            bits = int.from_bytes(mask, "little")
            self.empty = not bits & ~sum(1 << token for token in self._tokenizer.eos_tokens)
            if bits.bit_count() == 1:
                probe.consume_token(bits.bit_length() - 1)  # and some after a forced start
                probe.compute_bitmask()
            if probe.is_error():
                self._root = None
                raise limits.invalid(probe.get_error())
            self._first_seconds = time.thread_time() - began
            self.first_mask = mask

    def matcher(self) -> "Matcher":
        return Matcher(self)

    def fork(self, matcher: "Matcher", other: "Matcher") -> None:
        """Spares the other from following the same tokens."""
        with self._lock:
            if original := self._copies.get(matcher):
                self._copies[other] = twin = copy.copy(original)
                twin.inner = original.inner.deep_copy()

    def follow(self, matcher: "Matcher", tokens: list[int]) -> tuple[bytes, bool]:
        """The mask after a matcher's tokens, and whether only an end token can follow them."""
        with self._lock:
            for spent in (self._slow_seconds * len(_GROWING) > _LEXER_SECONDS, True):
                if spent:
                    self._renew()
                if matcher not in self._copies:
                    self._copies[matcher] = _Copy(self._root.deep_copy())
                own = self._copies[matcher]
                mask = own.mask_after(tokens)
                if own.seconds > _SLOW_SECONDS:
                    self._slow_seconds += own.seconds
                    _GROWING.add(self)
                if spent or not own.inner.is_error():
                    break
            if own.inner.is_error():
                raise limits.invalid(own.inner.get_error())
            if own.seconds > limits.MASK_SECONDS:
                raise RequestError(
                    f"the grammar is too ambiguous: one token took over {limits.MASK_SECONDS:g} s. "
                    "Give each text fewer ways to match.",
                    limits.PARAM,
                )
            return mask, own.inner.is_stopped()

    def _renew(self) -> None:
        from llguidance import LLMatcher

        self._copies.clear()
        self._root, self._slow_seconds = None, 0.0
        self._root = LLMatcher(
            self._tokenizer, self._source, log_level=0, limits=limits.parser_limits(self._source)
        )


class Matcher:
    """One choice's place in a grammar, for one thread at a time.

    `advance` only notes its token. The work is done, without the GIL, by the next call of `mask`
    or `complete`, and its result is kept.
    """

    def __init__(self, compiled: Compiled) -> None:
        self.error: str | None = None  # why the mask is empty: the cause and the fix
        self._compiled = compiled
        self._tokens: list[int] = []
        self._next: tuple[bytes, bool] | None = (compiled.first_mask, compiled.empty)

    @property
    def complete(self) -> bool:
        """Whether only an end token can follow."""
        return self._look_ahead()[1]

    def mask(self) -> bytes:
        """A bit for each token that may come next."""
        return self._look_ahead()[0]

    def fork(self) -> "Matcher":
        """One that goes on from here by itself."""
        other = copy.copy(self)
        other._tokens = self._tokens[:]
        self._compiled.fork(self, other)
        return other

    def advance(self, token: int) -> None:
        if not self.error:
            self._tokens.append(token)
            self._next = None

    def _look_ahead(self) -> tuple[bytes, bool]:
        if self._next is None:
            try:
                self._next = self._compiled.follow(self, self._tokens)
            except RequestError as error:
                self.error = str(error)
                self._next = bytes(len(self._compiled.first_mask)), False
        return self._next


class _Copy:
    """llguidance's matcher for one choice."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        self.seconds = 0.0  # that the last mask took
        self._consumed = 0

    def mask_after(self, tokens: list[int]) -> bytes:
        self._consume(tokens[self._consumed :])
        self._consumed = len(tokens)
        began = time.thread_time()
        mask = self.inner.compute_bitmask()
        self.seconds = time.thread_time() - began
        return mask

    def _consume(self, tokens: list[int]) -> None:
        """`consume_token` keeps the GIL. Only an executor with two matchers lets go of it."""
        from llguidance import LLExecutor

        executor: Any = None
        idle: Any = None
        slow = self.seconds > _SLOW_SECONDS
        for token in tokens:
            if not slow:
                began = time.thread_time()
                self.inner.consume_token(token)
                slow = time.thread_time() - began > _SLOW_SECONDS
                continue
            if not executor:
                executor, idle = LLExecutor(1), self.inner.deep_copy()
                idle.consume_token(2**32 - 1)  # no token, so it stops for good
            executor.consume_token_par([(self.inner, token), (idle, token)])
