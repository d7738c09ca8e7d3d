"""The fixed text that start-up runs. It is model-written."""

import random
import re
from contextlib import suppress

from octavo.checkpoint.source import Source
from octavo.spec.config import ModelConfig
from octavo.spec.errors import OctavoError
from octavo.spec.files import read_text
from octavo.spec.options import EngineOptions

TOKENS = 128

# Of several kinds, and in common words, so that each is one token.
TEXT = """The printer took a large sheet of paper and turned it into eight leaves. People could \
carry such a book in one hand, and read it on the road.
Question: Why does ice float on water? I think my teacher said that cold things were heavy!
for key in table: total = value * rate - cost
The police in London closed three schools last Monday after strong winds, while oil prices fell.
Add butter, sugar and two eggs; then mix well until smooth.
She never told him what happened that night, because he would not understand.
Our study shows how blood cells respond to light during early development."""

_ENTRY = re.compile(r'"(?<!\\")([Ġ▁]?)([!#-[\]-~]{1,16}|Ċ|\\n)": ?(\d{1,9})\b')


def tokens(options: EngineOptions, source: Source, config: ModelConfig) -> list[int]:
    """Looks the text's words up in the vocabulary, which is far quicker than loading a tokenizer.
    Without one, any common tokens do, because what is measured comes mostly from the weights."""
    size, pieces = config.vocab_size, re.findall(r" ?\w+|\n| ?\S", TEXT)
    known = _vocabulary(source if options.skip_tokenizer_init else source.of_tokenizer(options))
    found = [known[piece] for piece in pieces if known.get(piece, size) < size]
    found += random.Random(0).choices(range(min(size, 2000)), k=TOKENS)
    return (_start(source, size) + found)[: min(TOKENS, config.max_length)]


def _vocabulary(source: Source) -> dict[str, int]:
    """Its pieces in ASCII. There are two spellings of a leading space, and two of a line's end."""
    text = ""
    with suppress(OctavoError):  # whoever needs the tokenizer says what is wrong with it
        text = read_text(path) if (path := source.find("tokenizer.json")) else ""
    return {
        " " * len(space) + ("\n" if piece in ("Ċ", "\\n") else piece): int(token)
        for space, piece, token in _ENTRY.findall(text)
    }


def _start(source: Source, vocab_size: int) -> list[int]:
    """Some models go astray without their start token."""
    raw = source.settings("config.json")
    inner = raw.get("text_config")
    token = (inner if isinstance(inner, dict) else {}).get("bos_token_id", raw.get("bos_token_id"))
    return [token] if type(token) is int and 0 <= token < vocab_size else []
