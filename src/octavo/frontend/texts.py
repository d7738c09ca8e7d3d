"""Tokenizes a pooling model's texts and pairs of texts, many at a time, and cuts them if asked."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from octavo.frontend.template import ChatPrompt
from octavo.frontend.tokenizer import Tokenizer
from octavo.frontend.windows import WINDOW, Reserve, window_bytes
from octavo.spec.errors import RequestError
from octavo.spec.pooling_params import PoolingParams

Pair = tuple[str, str]
Render = Callable[..., ChatPrompt]  # a template, of a text or of a query and a document

_TEXT_COST = 16  # in characters of a window, whatever its length


class Tokens(NamedTuple):
    ids: list[int]
    second: int | None = None  # the position from which they have type 1


class Texts:
    """Unless they are to be cut, texts that are too long come out too long, if not whole."""

    def __init__(
        self, tokenizer: Tokenizer, most: int, params: PoolingParams, reserve: Reserve | None
    ) -> None:
        """`most` is the context's length."""
        self._tokenizer, self._reserve = tokenizer, reserve
        self._keep = kept(params, most) or most + 1
        self._cuts = self._keep <= most
        self._left = params.truncation_side == "left"
        self._framed = params.add_special_tokens is not False

    def singles(self, texts: Sequence[str]) -> Iterator[Tokens]:
        before, after = self._tokenizer.frame(self._framed)
        room = self._room(before, after)
        for ids in self._read(texts, room):
            yield Tokens(before + self._cut(ids, room) + after)

    def pairs(self, pairs: Sequence[Pair]) -> Iterator[Tokens]:
        """The longer text is cut first, as Transformers does it."""
        before, between, after, typed = self._tokenizer.pair_frame(self._framed)
        room = self._room(before, between, after)
        reach = max(room, WINDOW) if self._cuts else room  # to tell which is the longer
        queries = self._read([query for query, _ in itertools.groupby(a for a, _ in pairs)], reach)
        documents, last, a = self._read([b for _, b in pairs], reach), None, list[int]()
        for (query, _), b in zip(pairs, documents, strict=True):
            if query != last:
                last, a = query, next(queries)
            short = min(len(a), len(b), room // 2)
            counts = (room - short, short) if len(a) > len(b) else (short, room - short)
            first = before + self._cut(a, counts[0]) + between
            ids = first + self._cut(b, counts[1]) + after
            second = None if typed is None else len(first) - typed
            yield Tokens(ids, second if second != len(ids) else None)

    def templated(self, inputs: Sequence[tuple[str, ...]], render: Render) -> Iterator[Tokens]:
        """A cut spares the template's text on its side: at the end it asks for the verdict."""

        @functools.cache
        def spared() -> list[int]:
            way, probes = 1 if self._left else -1, ([x] * len(inputs[0]) for x in ("a", "1", ""))
            ends = (self._tokenizer.encode(render(*each), False)[::way] for each in probes)
            same = itertools.takewhile(lambda ids: len(set(ids)) == 1, zip(*ends, strict=False))
            return [ids[0] for ids in same][::way]

        for texts in inputs:
            ids = self._long(render(*texts), self._keep + 1)
            if len(ids) > self._keep and self._cuts:
                ids = self._cut(ids, self._room(spared()))
                ids = spared() + ids if self._left else ids + spared()
            yield Tokens(ids)

    def _room(self, *frame: list[int]) -> int:
        size = sum(map(len, frame))
        if self._cuts and size > self._keep:
            name = "truncate_prompt_tokens"
            raise RequestError(f"{name} must leave room for {size} special tokens. Raise it.", name)
        return max(self._keep - size, 0)

    def _cut(self, ids: list[int], count: int) -> list[int]:
        if len(ids) <= count:
            return ids
        return ids[len(ids) - count :] if self._left else ids[:count]

    def _read(self, texts: Sequence[str], count: int) -> Iterator[list[int]]:
        """The ids of each. A long text may give only the `count` that a cut would keep."""
        batch: list[str] = []
        size = 0
        for text in texts:
            if (size := size + len(text) + _TEXT_COST) > WINDOW:
                yield from self._short(batch)
                batch, size = [], len(text) + _TEXT_COST
            if size > WINDOW or isinstance(text, ChatPrompt):
                yield from self._short(batch)
                yield self._long(text, count)
                batch, size = [], 0
            else:
                batch.append(text)
        yield from self._short(batch)

    def _short(self, texts: list[str]) -> list[list[int]]:
        if texts and self._reserve:
            self._reserve(window_bytes((" " * _TEXT_COST).join(texts)))
        return self._tokenizer.encode_short(texts) if texts else []

    def _long(self, text: str, count: int) -> list[int]:
        side = "left" if self._left else "right"
        return self._tokenizer.encode_cut(text, count, side, False, self._reserve)[0]


def kept(params: PoolingParams, most: int) -> int | None:
    """The length to cut to. To keep more than the context's cannot make a text fit."""
    keep = most if params.truncate_prompt_tokens == -1 else params.truncate_prompt_tokens
    return keep if keep and keep <= most else None
