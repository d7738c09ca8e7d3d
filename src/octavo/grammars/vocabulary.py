"""A model's tokens, as llguidance needs them."""

from types import SimpleNamespace
from typing import Any, NamedTuple

_CANONICAL_CHARS = 512  # of forced text, only the first token is used
_NO_TEXT = b"<[%d]>"  # how llguidance decodes an id that has no token


class Vocabulary(NamedTuple):
    """All that a process needs to compile grammars."""

    tokenizer: str  # as in tokenizer.json
    size: int
    eos: list[int]


def load_tokenizer(vocabulary: Vocabulary) -> Any:
    """An `LLTokenizer` with one token for each row of the embedding. Raises `ValueError`."""
    from llguidance import LLTokenizer, TokenizerWrapper

    definition, size, eos = vocabulary
    if not eos:
        raise ValueError("it has no end token")
    if not definition:
        raise ValueError("it has no tokenizer.json")
    known = LLTokenizer(definition, slices=[])
    rows = range(min(size, known.vocab_size))

    def spell(text: str) -> list[int]:
        """Tokens for text that a grammar forces: the tokenizer's, if they spell just that.

        They do not if it normalizes the text, adds a space, or finds a special token in it.
        """
        head, tail = text[:_CANONICAL_CHARS], text[_CANONICAL_CHARS:]
        for tokens in (known.tokenize_str(head), known.greedy_tokenize(head)):
            usable = all(token < size and not known.is_special_token(token) for token in tokens)
            if usable and known.decode_bytes(tokens) == head.encode():
                return tokens + known.greedy_tokenize(tail)
        return [token for char in text for token in known.greedy_tokenize(char)]

    pieces = [known.decode_bytes([token]) for token in rows]
    pieces += (_NO_TEXT % token for token in range(len(rows), size))
    unused = [token for token, piece in enumerate(pieces) if piece == _NO_TEXT % token]
    return LLTokenizer(
        TokenizerWrapper(
            _Table(
                spell=spell,
                tokens=pieces,
                special_token_ids=[*filter(known.is_special_token, rows), *unused],
                eos_token_id=eos[0],
                bos_token_id=None,
            )
        ),
        eos_token=eos,
    )


class _Table(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        return self.spell(text.decode())
