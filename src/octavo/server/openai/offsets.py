"""Where each token of a completion begins in its text. Several may share one character."""

from collections.abc import Iterable

from octavo.frontend.detokenizer import Utf8Decoder


class Offsets:
    """Of an answer, whose text is made of its tokens' bytes."""

    def __init__(self, start: int) -> None:
        self._decoder = Utf8Decoder("replace")
        self._characters = start

    def next(self, data: bytes) -> int:
        offset = self._characters
        self._characters += len(self._decoder.decode(data))
        return offset


def in_prompt(text: str, tokens: Iterable[tuple[bytes, bool]]) -> list[int]:
    """Takes each token's bytes, and whether it is special. The tokenizer may have added such a
    token, or a space before a word."""
    decoder, offsets, at = Utf8Decoder("replace"), [], 0
    for data, special in tokens:
        offsets.append(at)
        piece = decoder.decode(data)
        if not text.startswith(piece, at):
            piece = "" if special else piece.removeprefix(" " * (text[at : at + 1] != " "))
        at = min(at + len(piece), len(text))
    return offsets
