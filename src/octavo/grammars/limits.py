"""What a grammar may cost, and what it is told when it costs more."""

import json
import re
from typing import Any

from octavo.grammars.formats import PATTERNS
from octavo.grammars.lark import split_schemas
from octavo.spec.errors import RequestError

PARAM = "structured_outputs"

MAX_BYTES = 256 * 1024
MAX_EXPANDED_BYTES = 4 * 2**20  # of a schema that is multiplied out
MAX_MIN_LENGTH = 16_384
MAX_MULTIPLE = 100_000
MAX_REPEAT_DEPTH = 256  # compiling takes cubic time in it, which no fuel limits
STACK_BYTES = 256 * 2**20  # for a thread that compiles: llguidance recurses along chains of rules
CACHE_BYTES = 16 * 2**20  # for the grammars that no request uses
TOKEN_BYTES = 512  # by which a matcher grows with each token
MASK_SECONDS = 2.0  # of processor time; an ambiguous grammar takes longer with each token

_LEXER_STATES = 32_768
_BYTES_A_SECOND = 100 * 2**20
# Keywords whose cost does not follow from their length.
_COSTLY = re.compile(r'"(?:pattern|patternProperties|multipleOf|allOf)"\s*:')
_COUNTED = re.compile(r'"m(?:in|ax)Length"\s*:')
# Lark with no regex, no count and no terminal but that of a list of choices.
_PLAIN_LARK = re.compile(r"(?:[a-z\d_:|()*\s]++|CHOICE)*+")
# One short regex without counts, which cannot expand; about 3 MiB were measured.
_SMALL_REGEX = re.compile(r"start: /(?:[^{/\\]|\\.){,256}/\s*")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')

_LEAST_COUNT = re.compile(r"[{~]\s*0*([1-9]\d{0,17})")
_FORCED_BYTES = 100_000

_TOO_MUCH = {
    "too many expressions|too many states|fuel|lexer configuration|Unable to determine": (
        "a regex or terminal in it has too many ways to match. Avoid large counts, and repeats "
        "within repeats"
    ),
    "Too many items|Current row has": (
        "the parser has too many ways to go on. Make the rules less ambiguous, or join them in "
        "terminals"
    ),
    "schema too large|grammar size|stack level": "it expands to too many rules. Make it smaller",
}
_UNENFORCED = {
    r"Unimplemented keys: \[(.{,200})\]": r"it has \1. Remove that, and check the answer instead",
    r"Unknown format: (.{,80})": r"it has the format \1. Give a pattern instead",
    "oneOf constraints": "a value may match two branches of a oneOf. Use anyOf, or give each a tag",
}


def compile_bytes(source: str) -> int:
    """An upper estimate of the memory for compiling a grammar, and for its lexer as it grows."""
    if _SMALL_REGEX.fullmatch(source):
        return 16 * 2**20
    rest, schemas = ([], [source]) if source.startswith("{") else split_schemas(source)
    text = "".join(schemas)
    for pattern in PATTERNS.values():  # these are known to be cheap
        text = text.replace(f'"pattern":{json.dumps(pattern)}', "")
    lark = "".join(rest)
    size = len(text) + len(lark) + len(source) // 8
    if _COSTLY.search(text) or not _PLAIN_LARK.fullmatch(_STRING.sub("", lark)):
        return 80 * 2**20 + 1400 * size
    return (24 if _COUNTED.search(text) else 8) * 2**20 + 450 * size


def kept_bytes(source: str, seconds: float) -> int:
    """The memory of a grammar that has taken so long: a lexer grows at a bounded rate."""
    return 256 * 1024 + 200 * len(source) + int(seconds * _BYTES_A_SECOND)


def matcher_bytes(source: str) -> int:
    """An upper estimate of one choice's memory, to which each token adds `TOKEN_BYTES`."""
    return 256 * 1024 + 4 * len(source)


def may_force_much(text: str) -> bool:
    """Whether counts such as `a{999}` could fix a text so long that it must not be read ahead."""
    length = len(text)
    for count in _LEAST_COUNT.finditer(text):
        if int(count[1]) > 1 and (length := length * int(count[1])) > _FORCED_BYTES:
            return True
    return False


def parser_limits(source: str) -> Any:
    """llguidance's own limits, which the estimates above rest on."""
    from llguidance import LLParserLimits

    return LLParserLimits(
        initial_lexer_fuel=min(300_000 + 16 * len(source), 1_500_000),
        step_lexer_fuel=10_000_000,  # about a second; counted repeats of \w need millions
        max_lexer_states=_LEXER_STATES,
        max_items_in_row=2000 + len(source) // 2,  # every optional property can come first
        precompute_large_lexemes=False,
        verbose_errors=False,
    )


def bounded(text: str) -> str:
    if (size := len(text.encode())) > MAX_BYTES:
        raise RequestError(
            f"the schema or grammar has {size} bytes, and the limit is {MAX_BYTES}.", PARAM
        )
    return text


def invalid(problem: str) -> RequestError:
    """Our error for a library's."""
    headline = problem.partition("\n")[0]
    for pattern, cause in _TOO_MUCH.items():
        if re.search(pattern, headline):
            return too_complex(cause)
    for pattern, what in _UNENFORCED.items():
        if found := re.search(pattern, headline):
            return RequestError(f"the schema cannot be enforced: {found.expand(what)}.", PARAM)
    if re.search("NoExtensionBias|doesn't satisfy the grammar", headline):
        return RequestError(
            "no token of this model can go on in the schema or grammar. Leave out characters that "
            "its tokenizer lacks, and rules that match nothing.",
            PARAM,
        )
    # The lines around a schema may be of a grammar that was written for tools, not by the client.
    problem = headline.partition("failed to compile JSON schema: ")[2] or problem
    gist = " ".join(problem.replace("<non-verbose/>", "").split())
    gist = gist if len(gist) <= 300 else f"{gist[:150]} ... {gist[-150:]}"
    return RequestError(f"the schema or grammar is not valid: {gist.rstrip('.')}.", PARAM)


def too_complex(cause: str) -> RequestError:
    return RequestError(f"the schema or grammar is too complex: {cause}.", PARAM)
