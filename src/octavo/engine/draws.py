"""Turns a request's sampling parameters into what the back end needs for each token."""

import hashlib
import math
import struct

from octavo.engine.guide import Guide
from octavo.scheduling.sequence import Sequence
from octavo.spec.batch import Draw, Penalties
from octavo.spec.request import Request

_GREEDY_BELOW = 1e-5


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else, so that load cannot change an answer."""
    key = struct.pack("<Qqq", seed % 2**64, choice, position)
    return (int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()) >> 11) / 2**53


class Drawer:
    """Shared by the choices of one request."""

    def __init__(self, request: Request, vocab_size: int) -> None:
        params = request.params
        self._request = request
        self.stop_tokens = frozenset(params.stop_token_ids or ())
        # Nothing can follow the end of a grammar, so there the end token always counts.
        self.eos = frozenset() if params.ignore_eos and not request.grammar else request.eos
        self._guides: dict[int, Guide] = {}
        self._penalties = (
            params.repetition_penalty,
            params.presence_penalty,
            params.frequency_penalty,
        )
        self._fixed = Draw(
            allowed=_bitmask(params.allowed_token_ids, vocab_size),
            bias=list((params.logit_bias or {}).items()),
            temperature=params.temperature if params.temperature >= _GREEDY_BELOW else 0.0,
            min_p=params.min_p,
            top_k=params.top_k if 0 < params.top_k < vocab_size else 0,
            top_p=params.top_p,
        )
        # Then a draw cannot be described before the one before it is known.
        self.reads_tokens = bool(
            request.grammar or request.bad_words or self._penalties != (1, 0, 0)
        )

    def draw(self, sequence: Sequence, position: int) -> Draw:
        request, draw = self._request, self._fixed
        early = position - len(request.prompt) < request.params.min_tokens
        if request.grammar:
            if sequence.choice not in self._guides:
                self._guides[sequence.choice] = Guide(request.grammar)
            guide = self._guides[sequence.choice]
            if guide.complete:
                return Draw(allowed=guide.mask())
            draw = draw._replace(allowed=_both(draw.allowed, guide.mask()))
        if (early or request.bad_words) and (banned := self._banned(sequence, early)):
            draw = draw._replace(bias=[*draw.bias, *((token, -math.inf) for token in banned)])
        if self._penalties != (1, 0, 0):
            penalties = Penalties(*self._penalties, sequence.tokens, len(request.prompt))
            draw = draw._replace(penalties=penalties)
        if draw.temperature:
            draw = Draw._make((*draw[:-1], uniform(request.seed, sequence.choice, position)))
        return draw

    def advance(self, choice: int, token: int) -> None:
        """Notes a token that was drawn and did not end the choice."""
        if self._guides:
            self._guides[choice].advance(token)

    def _banned(self, sequence: Sequence, early: bool) -> list[int]:
        tokens, generated = sequence.tokens, sequence.generated
        banned = [
            word[-1]
            for word in self._request.bad_words
            if len(word) - 1 <= generated and tokens[len(tokens) - len(word) + 1 :] == word[:-1]
        ]
        if early:
            banned += self.stop_tokens | self.eos
        return banned


def allows_any(draw: Draw, vocab_size: int) -> bool:
    mask = -1 if draw.allowed is None else int.from_bytes(draw.allowed, "little")
    banned = _bitmask([token for token, bias in draw.bias if bias == -math.inf], vocab_size)
    return bool(mask & ~int.from_bytes(banned or b"", "little") & (1 << vocab_size) - 1)


def _both(first: bytes | None, second: bytes | None) -> bytes | None:
    if first is None or second is None:
        return first or second
    bits = int.from_bytes(first, "little") & int.from_bytes(second, "little")
    return bits.to_bytes(len(first), "little")


def _bitmask(tokens: list[int] | None, vocab_size: int) -> bytes | None:
    if tokens is None:
        return None
    mask = bytearray(-(-vocab_size // 8))
    for token in tokens:
        mask[token // 8] |= 1 << token % 8
    return bytes(mask)
