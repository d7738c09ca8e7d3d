"""The text to measure on, as windows of tokens. The built-in texts are model-written."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from octavo.frontend.tokenizer import Tokenizer
from octavo.spec.errors import OctavoError, RequestError
from octavo.spec.files import read_text

EVALUATION = Path(__file__).with_name("evaluation.txt")
CALIBRATION = Path(__file__).with_name("calibration.txt")

_JSON = (".json", ".jsonl", ".ndjson")
_TEXT_KEYS = ("text", "prompt", "content")
_CHARACTERS_A_TOKEN = 32  # more than any text has, so that a huge file is not tokenized whole
_RECALLED = 200  # tokens, and at most a fifth of a window
SHORTEST_RECALL = 128  # in a shorter window nothing is far


class Recall(NamedTuple):
    """Distinct tokens in a random order, then prose, then the same again. Only attention to far
    tokens can tell what comes next in the repeat, whereas prose leans on the latest ones."""

    tokens: list[int]
    repeat: int  # the position where it starts


def read_windows(
    path: str | Path, tokenizer: Tokenizer | None, vocab_size: int, length: int, total: int
) -> list[list[int]]:
    """Cuts each document into windows of up to `length` tokens, until there are `total`."""
    lead = _lead(tokenizer)
    windows: list[list[int]] = []
    for where, document in _documents(path):
        try:
            tokens = _tokens(document, tokenizer, total * _CHARACTERS_A_TOKEN)
        except RequestError as error:
            raise OctavoError(f"{where}: {error}") from None
        if not all(0 <= token < vocab_size for token in tokens):
            raise OctavoError(
                f"{where} has a token outside the model's {vocab_size}. Check the ids, or that "
                "the tokenizer is the model's."
            )
        tokens = tokens[len(lead) :] if tokens[: len(lead)] == lead else tokens
        for start in range(0, len(tokens), length - len(lead)):
            window = (lead + tokens[start : start + length])[: min(length, total)]
            if len(window) > 1:
                windows.append(window)
                total -= len(window)
        if total < 2:
            break
    if not windows:
        raise OctavoError(f"{path} has no text of two tokens or more. Pass a longer one.")
    return windows


def recall_windows(
    windows: list[list[int]], tokenizer: Tokenizer | None, length: int
) -> list[Recall]:
    """Of up to `length` tokens each, from the windows' own, and about as many in all."""
    lead = _lead(tokenizer)
    text = [token for window in windows for token in window[len(lead) :]]
    length, distinct = min(length, len(lead) + len(text)), list(dict.fromkeys(text))
    count = min(_RECALLED, length // 5, len(distinct))
    if length < SHORTEST_RECALL or count < 2:
        return []
    found = []
    for index in range(round((len(lead) + len(text)) / length)):
        recalled = random.Random(index).sample(distinct, count)
        size = length - len(lead) - 2 * count
        start = min(index * length, len(text) - size)
        found.append(
            Recall(lead + recalled + text[start : start + size] + recalled, length - count)
        )
    return found


def _lead(tokenizer: Tokenizer | None) -> list[int]:
    """A model that was trained with a start token needs it in every window."""
    first = tokenizer.encode("")[:1] if tokenizer else []
    return first if tokenizer and first == [tokenizer.token_for("bos_token")] else []


def _documents(path: str | Path) -> Iterator[tuple[str, Any]]:
    """Each with its place, for messages."""
    text, suffix = read_text(path), Path(path).suffix.lower()
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    sniffed = suffix != ".txt" and lines and isinstance(_parsed(lines[0][1]), dict)
    whole = _parsed(text) if suffix in _JSON else None
    if isinstance(whole, list) and not all(type(each) is int for each in whole):
        for number, item in enumerate(whole, 1):
            yield f"{path} item {number}", item
    elif suffix in _JSON or sniffed:
        for number, line in lines:
            if (document := _parsed(line)) is None:
                raise OctavoError(
                    f"{path} line {number} is not valid JSON. Put one document on each line, or "
                    "save plain text as .txt."
                )
            yield f"{path} line {number}", document
    else:
        yield str(path), text.strip()


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _tokens(document: Any, tokenizer: Tokenizer | None, most_characters: int) -> list[int]:
    if isinstance(document, dict):
        fields = {key.strip().lower(): value for key, value in document.items()}
        keys = ("messages", "prompt_token_ids", *_TEXT_KEYS)
        key = next((key for key in keys if fields.get(key) is not None), "")
        document = fields.get(key)
        if key == "messages":
            document = _needed(tokenizer).render_chat(document)
    if isinstance(document, list) and all(type(each) is int for each in document):
        return document
    if not isinstance(document, str):
        raise RequestError('a document needs a "text", "prompt", "messages" or "prompt_token_ids".')
    text = document[:most_characters].encode(errors="replace").decode()  # of lone surrogates
    return _needed(tokenizer).encode(text, add_special_tokens=False)


def _needed(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise OctavoError(
            "text needs a tokenizer. Leave --skip-tokenizer-init out, or pass --text with JSONL "
            'whose lines have "prompt_token_ids".'
        )
    return tokenizer
