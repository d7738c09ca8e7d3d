"""Structured outputs as llguidance's grammars. The library is imported when first needed."""

from octavo.grammars.compiler import Compiler
from octavo.grammars.limits import (
    CACHE_BYTES,
    MAX_BYTES,
    STACK_BYTES,
    TOKEN_BYTES,
    compile_bytes,
    matcher_bytes,
)
from octavo.grammars.matching import Compiled, Matcher
from octavo.grammars.sources import calls_grammar, source_of
from octavo.grammars.vocabulary import Vocabulary

__all__ = [
    "CACHE_BYTES",
    "MAX_BYTES",
    "STACK_BYTES",
    "TOKEN_BYTES",
    "Compiled",
    "Compiler",
    "Matcher",
    "Vocabulary",
    "calls_grammar",
    "compile_bytes",
    "matcher_bytes",
    "source_of",
]
