"""A tokenizer's control tokens, and a way to tokenize in which text cannot spell them.

A rendered chat is rewritten with a secret alias for each control token that its template made. A
twin of the tokenizer knows those tokens by their aliases alone.
"""

import functools
import re
import secrets
from collections.abc import Iterator
from typing import Any

from ahocorasick_rs import AhoCorasick, MatchKind
from tokenizers import AddedToken, Tokenizer

from octavo.frontend.formats import MARKERS

_TAG = re.compile(r"<.+>|\[.+\]")
_BARRED = re.compile(r"<[|\uff5c].+>")
_STRIDE = 2**16  # characters searched at once


class Controls:
    """The special tokens, and the other added tags that have a meaning in a chat."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.added_tokens_decoder
        special = set(tokenizer.all_special_ids)
        self.ids: dict[str, int] = {
            text: token
            for token, added in self._added.items()
            if (text := added.content).strip()
            if added.special or token in special or _is_tag(text, template)
        }
        self._search = AhoCorasick(self.ids, MatchKind.LeftmostLongest)
        self._longest = max(map(len, self.ids), default=0)
        self._secret = secrets.token_hex(8)

    def find(self, text: str) -> Iterator[tuple[int, str]]:
        """The place and text of each control token that a text spells."""
        start = 0
        while start < len(text):
            part, done = text[start : start + _STRIDE + self._longest], _STRIDE
            for _, first, last in self._search.find_matches_as_indexes(part):
                if first < _STRIDE:
                    yield start + first, part[first:last]
                    done = max(done, last)
            start += done

    def alias(self, control: str) -> str:
        return f"<{self._secret}{self.ids[control]}>"

    @functools.cached_property
    def folded(self) -> bool:
        """Whether a normalizer can turn other text, such as full-width signs, into a control."""
        normalizer = self._tokenizer.is_fast and self._tokenizer.backend_tokenizer.normalizer
        probe = "\uff1cA"
        folds = normalizer and probe not in normalizer.normalize_str(probe)
        return bool(folds) and any(self._added[token].normalized for token in self.ids.values())

    def encode(self, aliased: str) -> Any:
        """The twin's `Encoding`, whose ids `restore` turns into the model's."""
        return self._twin[0].encode_batch([aliased], add_special_tokens=False)[0]

    def restore(self, ids: list[int]) -> list[int]:
        meanings = self._twin[1]
        return [token for each in ids for token in meanings.get(each, (each,))]

    def encode_in_python(self, aliased: str) -> list[int]:
        """For a tokenizer that is written in Python, and so has no twin."""
        parts = re.split(f"<{self._secret}([0-9]+)>", aliased)
        plain = functools.partial(
            self._tokenizer.encode,
            add_special_tokens=False,
            split_special_tokens=True,
            verbose=False,
        )
        pieces = ([int(part)] if index % 2 else plain(part) for index, part in enumerate(parts))
        return [token for piece in pieces for token in piece]

    @functools.cached_property
    def _twin(self) -> tuple[Any, dict[Any, list[int]]]:
        """It shares the vocabulary, so it takes little memory."""
        original = self._tokenizer.backend_tokenizer
        twin = Tokenizer(original.model)
        twin.normalizer, twin.pre_tokenizer = original.normalizer, original.pre_tokenizer
        added = {
            token: AddedToken(
                self.alias(each.content), lstrip=each.lstrip, rstrip=each.rstrip, normalized=False
            )
            if each.content in self.ids
            else each
            for token, each in self._added.items()
        }
        twin.add_tokens(list(added.values()))
        # Some vocabularies also hold a control token as an ordinary piece.
        roles = self._tokenizer.special_tokens_map
        unknown = getattr(original.model, "unk_token", roles.get("unk_token"))
        meanings = {
            token: [piece.id for letter in text for piece in original.model.tokenize(letter)]
            for text, token in self.ids.items()
            if text != unknown and original.model.token_to_id(text) == token
        }
        return twin, meanings | {twin.token_to_id(added[i].content): [i] for i in added}


def _is_tag(text: str, template: str) -> bool:
    """Qwen's `<tool_response>` is not marked special. Nor are added words, which are no tags."""
    return bool(text in MARKERS or _BARRED.match(text) or (_TAG.match(text) and text in template))
