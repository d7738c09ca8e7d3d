"""Lets a parser read text that arrives in pieces as if it were all there.

A parser is a generator, which yields to wait for the next piece. It never goes back, so its time
is linear in the text, and where the pieces are cut changes nothing.
"""

import functools
import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

_T = TypeVar("_T")
Wait = Generator[None, None, _T]

_SPACE = re.compile(r"\s*")
_WITHIN = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}


class Reader:
    """What has been read is held until the parser knows what it was, and calls `release`."""

    def __init__(self) -> None:
        self._text, self._at, self._ended = "", 0, False
        self._held: list[str] = []

    def feed(self, piece: str, final: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + piece, 0, final

    def release(self) -> str:
        held, self._held = self._held, []
        return "".join(held)

    def hold(self, text: str) -> None:
        """Undoes `release`."""
        self._held.append(text)

    def peek(self) -> Wait[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def next(self) -> Wait[str]:
        character = yield from self.peek()
        return self._read(self._at + len(character))

    def sees(self, word: str) -> Wait[bool]:
        while (ahead := self._text[self._at : self._at + len(word)]) != word:
            if self._ended or not word.startswith(ahead):
                return False
            yield
        return bool(word)

    def skip(self, word: str) -> Wait[bool]:
        return (yield from self.sees(word)) and bool(self._read(self._at + len(word)))

    def sees_one(self, words: Iterable[str]) -> Wait[str]:
        """The first of some words that comes next, or nothing."""
        for word in words:
            if (yield from self.sees(word)):
                return word
        return ""

    def words(self, phrase: str) -> Wait[bool]:
        """Reads as many of a phrase's words as come next, with any whitespace before each."""
        for word in phrase.split():
            yield from self.run()
            if not (yield from self.skip(word)):
                return False
        return True

    def run(self, characters: re.Pattern[str] = _SPACE) -> Wait[str]:
        """Reads all that a pattern such as `[a-z]*` matches."""
        parts = []
        while True:
            found = characters.match(self._text, self._at)
            parts.append(self._read(found.end() if found else self._at))
            if self._at < len(self._text) or self._ended:
                return "".join(parts)
            yield

    def string(self) -> Wait[None]:
        """Reads from a quotation mark to its partner."""
        within = _WITHIN[(yield from self.next())]
        while True:
            yield from self.run(within)
            if (yield from self.next()) != "\\":
                return
            yield from self.next()

    def until(self, tags: tuple[str, ...], give: Callable[[str], object]) -> Wait[str]:
        """Gives the text before the first tag, and returns the tag, or nothing at the end.

        The tag and the whitespace before it stay held.
        """
        tag = yield from self.before(tags, give)
        return self._read(self._at + len(tag))

    def before(self, tags: tuple[str, ...], give: Callable[[str], object]) -> Wait[str]:
        """As `until`, but leaves the tag unread."""
        while True:
            found = _tag_or_start(tags).search(self._text, self._at)
            stop = found.start() if found and (found[1] or not self._ended) else len(self._text)
            if certain := self._text[self._at : stop].rstrip():
                self._read(self._at + len(certain))
                give(self.release())
            tag = (found and found[1]) or ""
            self._read(stop)
            if tag or self._ended:
                return tag
            yield

    def _read(self, stop: int) -> str:
        text, self._at = self._text[self._at : stop], stop
        if text:
            self._held.append(text)
        return text


@functools.cache
def _tag_or_start(tags: tuple[str, ...]) -> re.Pattern[str]:
    starts = [re.escape(tag[:size]) for tag in tags for size in range(1, len(tag))]
    return re.compile(rf"({'|'.join(map(re.escape, tags))})|(?:{'|'.join(starts)})\Z")
