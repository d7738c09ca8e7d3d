"""Tokenizes a long text a window at a time, to the ids that it would get in one piece.

The `tokenizers` library takes hundreds of bytes for each character that it is given at once.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from octavo.spec.errors import RequestError

Reserve = Callable[[int], None]  # is told the most bytes that the next piece of work takes

WINDOW = 2**14  # characters
WIDEST = 2**18
BYTES_PER_ID = 48  # an integer, and its place in two lists
_BYTES_PER_BYTE = 640  # of UTF-8 in a window; 110 to 400 were measured
_MARGIN = 512  # characters at a window's edge, whose tokens may differ; no token is as long
_WORD_END = re.compile(r"[^\W_][\W_]")


def window_bytes(text: str) -> int:
    """What the library takes to tokenize a text at once."""
    return _BYTES_PER_BYTE * len(text.encode())


class Windows:
    """`encode` gives the library's `Encoding` of a text, and releases the GIL meanwhile."""

    def __init__(self, text: str, encode: Callable[[str], Any], reserve: Reserve) -> None:
        self._text, self._encode, self._reserve = text, encode, reserve
        self._ids_bytes = self._window_bytes = 0

    def all(self, most: int) -> list[int] | None:
        """The ids, or None if there were over `most` before the last window."""
        ids: list[int] = []
        self._expect(most)
        for piece in self._pieces(0, 0):
            if len(ids) > most:
                return None
            ids += piece
        return ids

    def first(self, count: int) -> list[int]:
        """The first ids. There are fewer than `count` only if the text has no more."""
        self._expect(count)
        return list(islice(chain.from_iterable(self._pieces(0, 0)), count))

    def last(self, count: int) -> list[int]:
        """The last ids. There are fewer than `count` only if the text has no more."""
        self._expect(count)
        span = 4 * (count + _MARGIN)
        while True:
            start = self._word_end(len(self._text) - span)
            ids: list[int] = []
            for piece in self._pieces(start, start and start + _MARGIN):
                ids += piece
                del ids[: max(len(ids) - count, 0)]
            if len(ids) == count or not start:
                return ids
            span = 2 * (len(self._text) - start)

    def _word_end(self, before: int) -> int:
        """A place from which tokens fall as in the whole text. In `aaa…` they would not."""
        for start in range(before - _MARGIN, 0, -_MARGIN):
            if found := _WORD_END.search(self._text, start, start + _MARGIN):
                return found.end() - 1
        return 0

    def _pieces(self, start: int, wanted: int) -> Iterator[list[int]]:
        """The ids of the tokens that begin at `wanted` or later, read from `start` on."""
        window = self._window(start, WINDOW)
        while window.stop < len(self._text):
            seam = window.stop - 2 * _MARGIN
            following = self._window(window.boundary(seam - _MARGIN), WINDOW)
            if window.between(seam, seam + _MARGIN) == following.between(seam, seam + _MARGIN):
                yield window.ids[window.index(wanted) : window.index(seam)]
                window, wanted = following, seam
            elif (size := 2 * (window.stop - window.start)) <= WIDEST:
                window = self._window(window.start, size)
            else:
                raise RequestError(
                    f"the prompt repeats itself without a break for about {WIDEST} characters, "
                    "which is too long to tokenize. Shorten that run, or send token ids.",
                    "prompt",
                )
        yield window.ids[window.index(wanted) :] if wanted else window.ids

    def _window(self, start: int, size: int) -> "_Window":
        text = self._text[start : start + size]
        last, self._window_bytes = self._window_bytes, window_bytes(text)
        self._reserve(self._ids_bytes + last + self._window_bytes)  # two windows meet at a seam
        return _Window(self._encode(text), start, start + len(text))

    def _expect(self, ids: int) -> None:
        width = 1 if self._text.isascii() else 4
        self._ids_bytes = BYTES_PER_ID * min(ids, width * len(self._text))


class _Window:
    """Places are counted in characters of the whole text."""

    def __init__(self, encoding: Any, start: int, stop: int) -> None:
        self.start, self.stop = start, stop
        self.ids: list[int] = encoding.ids
        self._encoding = encoding

    def index(self, place: int) -> int:
        """Of the first token that begins at this place or later."""
        return bisect_left(range(len(self.ids)), place, key=self._place)

    def between(self, start: int, stop: int) -> list[tuple[int, int]]:
        return [(self._place(i), self.ids[i]) for i in range(self.index(start), self.index(stop))]

    def boundary(self, before: int) -> int:
        """Where a word begins shortly before this place, or else a token."""
        near = range(self.index(before - _MARGIN), self.index(before))
        word = self._encoding.token_to_word
        first = next((i for i in near if word(i) != word(i - 1)), near[0] if near else None)
        return before if first is None else self._place(first)

    def _place(self, index: int) -> int:
        return self.start + int(self._encoding.token_to_chars(index)[0])
