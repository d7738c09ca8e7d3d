"""Turns a request's sampling parameters into what the back end needs for each token."""

import hashlib
import struct
from collections import defaultdict
from collections.abc import Collection, Iterable

from octavo.engine.grammar_state import Constraint, GrammarState
from octavo.engine.thinking import forced_token
from octavo.scheduling.sequence import Sequence
from octavo.spec.batch import Penalties, SamplingMetadata
from octavo.spec.request import Request

_GREEDY_BELOW = 1e-5


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else, so that load cannot change an answer."""
    key = struct.pack("<Qqq", seed % 2**64, choice, position)
    return (int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()) >> 11) / 2**53


class SamplingState:
    """Shared by all the choices, of any prompt, that have the same parameters."""

    def __init__(self, request: Request, vocab_size: int) -> None:
        params = request.params
        self.stop_tokens = frozenset(params.stop_token_ids or ())
        # Nothing can follow the end of a grammar, so there the end token always counts.
        self.eos = frozenset() if params.ignore_eos and not request.grammar else request.eos
        self.ends = self.stop_tokens | self.eos
        self.grammar_states: dict[Sequence, GrammarState] = {}
        self._vocab_size = vocab_size
        self._penalties = (
            params.repetition_penalty,
            params.presence_penalty,
            params.frequency_penalty,
        )
        # The last tokens of bad words, by the tokens before them.
        self._endings: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for *start, last in request.bad_words:
            self._endings[tuple(start)].append(last)
        allowed = self._without(self._mask(params.allowed_token_ids), self._endings.pop((), []))
        self._lengths: defaultdict[int, set[int]] = defaultdict(set)  # of those, by their last
        for before in self._endings:
            self._lengths[before[-1]].add(len(before))
        self._later = self._early = SamplingMetadata(
            allowed=allowed,
            bias=list((params.logit_bias or {}).items()),
            temperature=params.temperature if params.temperature >= _GREEDY_BELOW else 0.0,
            min_p=params.min_p,
            top_k=params.top_k if 0 < params.top_k < vocab_size else 0,
            top_p=params.top_p,
        )
        if params.min_tokens:
            endless = self._without(allowed, self.ends)
            self._early = self._later._replace(allowed=endless)
        # An answer that ended within its thought would never meet its grammar.
        thinks = request.grammar and request.grammar.thinking
        self._thinking = self._without(None, self.eos) if thinks else None
        # Then a draw cannot be described before the one before it is known.
        self.reads_tokens = bool(request.grammar or self._endings or request.thinking_budget)

    def metadata(self, sequence: Sequence, position: int, guesses: int = 0) -> SamplingMetadata:
        """For a position, which may be after some guesses of the sequence's draft."""
        constraint = None
        if grammar := sequence.request.grammar:
            if sequence not in self.grammar_states:
                self.grammar_states[sequence] = GrammarState(grammar)
            state = self.grammar_states[sequence]
            constraint = state.ahead[guesses - 1] if guesses else state.constraint()
        return self.after(sequence, position, sequence.draft[:guesses], constraint)

    def after(
        self,
        sequence: Sequence,
        position: int,
        guesses: list[int],
        constraint: Constraint | None = None,
    ) -> SamplingMetadata:
        request, tokens, penalized = sequence.request, sequence.tokens, self._penalties != (1, 0, 0)
        if guesses and (penalized or self._endings or request.thinking_budget):
            tokens = tokens + guesses
        early = position - len(request.prompt) < request.params.min_tokens
        metadata = self._early if early else self._later
        if constraint:
            if constraint.complete:
                return SamplingMetadata(allowed=constraint.mask)
            mask = constraint.mask or self._thinking
            metadata = metadata._replace(allowed=_both(metadata.allowed, mask))
        if request.thinking_budget and (forced := forced_token(request, tokens)):
            return SamplingMetadata(allowed=self._mask(forced))
        if self._endings:
            banned = self._banned(tokens, len(tokens) - len(request.prompt))
            metadata = metadata._replace(allowed=self._without(metadata.allowed, banned))
        allowed, bias, penalties, temperature, min_p, top_k, top_p, _ = metadata
        if penalized:
            known = tokens, len(request.prompt), 0 if guesses else sequence.id
            penalties = Penalties(*self._penalties, *known)
        elif not temperature:
            return metadata
        point = temperature and uniform(request.seed, sequence.choice, position)
        return SamplingMetadata(allowed, bias, penalties, temperature, min_p, top_k, top_p, point)

    def _banned(self, tokens: list[int], generated: int) -> list[int]:
        return [
            last
            for length in self._lengths.get(tokens[-1], ())
            if length <= generated
            for last in self._endings.get(tuple(tokens[-length:]), ())
        ]

    def _mask(self, tokens: Iterable[int] | None) -> bytes | None:
        if tokens is None:
            return None
        mask = bytearray(-(-self._vocab_size // 8))
        for token in tokens:
            mask[token // 8] |= 1 << token % 8
        return bytes(mask)

    def _without(self, allowed: bytes | None, banned: Collection[int]) -> bytes | None:
        if not banned:
            return allowed
        mask = bytearray(allowed or b"\xff" * -(-self._vocab_size // 8))
        for token in banned:
            mask[token // 8] &= ~(1 << token % 8)
        return bytes(mask)


def allows_any(metadata: SamplingMetadata, vocab_size: int) -> bool:
    mask = -1 if metadata.allowed is None else int.from_bytes(metadata.allowed, "little")
    return bool(mask & (1 << vocab_size) - 1)


def _both(first: bytes | None, second: bytes | None) -> bytes | None:
    if first is None or second is None:
        return first or second
    bits = int.from_bytes(first, "little") & int.from_bytes(second, "little")
    return bits.to_bytes(max(len(first), len(second)), "little")
