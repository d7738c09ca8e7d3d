"""Structured outputs as llguidance's grammars. The library is imported when first needed."""

import functools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from octavo.spec.errors import RequestError, first_line
from octavo.spec.sampling import StructuredOutputsParams

MAX_BYTES = 256 * 1024
STACK_BYTES = 256 * 2**20  # for a thread that compiles: llguidance recurses along chains of rules
_MAX_GBNF_RULES = 1024  # turning them into Lark takes quadratic time, in Python
_PARAM = "structured_outputs"
# Room to indent, but a model that likes whitespace cannot write it for ever.
_JSON_STYLE: Any = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,24}"}


class Vocabulary(NamedTuple):
    """All that a process needs to compile grammars."""

    tokenizer: str  # as in tokenizer.json
    size: int
    eos: list[int]


class Compiler:
    """Threads may share one, and it lets go of the GIL while it compiles."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        from llguidance import LLTokenizer

        self.compile = functools.lru_cache(maxsize=32)(self._compile)
        self._tokenizer = None
        self._problem = "it has no end token"
        if vocabulary.eos:
            try:
                self._tokenizer = LLTokenizer(*vocabulary)
            except ValueError as error:
                self._problem = first_line(error)

    def _compile(self, source: str) -> Any:
        """A matcher at the start of the grammar. It is shared: advance only a copy."""
        from llguidance import LLMatcher, LLParserLimits

        if self._tokenizer is None:
            raise RequestError(
                f"this model's tokenizer cannot give structured outputs ({self._problem}).", _PARAM
            )
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=limits)
        matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            raise _invalid(matcher.get_error())
        return matcher


def source_of(wanted: StructuredOutputsParams) -> str:
    from llguidance import LLMatcher, grammar_from

    try:
        if wanted.regex is not None:
            return grammar_from("regex", _bounded(wanted.regex))
        if wanted.choice is not None:  # one terminal, as a rule takes only 2,000 branches
            choices = " | ".join(map(_quote, wanted.choice))
            return grammar_from("lark", _bounded(f"start: CHOICE\nCHOICE: {choices}"))
        if wanted.grammar is not None:
            if wanted.grammar.count("::=") > _MAX_GBNF_RULES:
                raise RequestError(f"GBNF may have {_MAX_GBNF_RULES} rules. Use Lark.", _PARAM)
            return grammar_from("grammar", _bounded(wanted.grammar))
        schema = {"type": "object"} if wanted.json_object else wanted.json
        text = schema if isinstance(schema, str) else json.dumps(schema)
        return LLMatcher.grammar_from_json_schema(_bounded(text), defaults=_JSON_STYLE)
    except RequestError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise _invalid(str(error)) from None


def calls_grammar(tools: Mapping[str, Mapping[str, Any]], several: bool) -> str:
    """A Lark grammar for a JSON list of calls. Each schema stays a root, so its `$ref`s hold."""
    more = '(", " call)*' if several else ""
    rules = [f'start: "[" call {more} "]"']
    rules.append("call: " + " | ".join(f"call_{index}" for index in range(len(tools))))
    for index, (name, schema) in enumerate(tools.items()):
        head = _quote(f'{{"name": {_quote(name)}, "arguments": ')
        rules.append(f'call_{index}: {head} arguments_{index} "}}"')
        rules.append(
            f"arguments_{index}: %json {json.dumps({'x-guidance': _JSON_STYLE, **schema})}"
        )
    return "\n".join(rules)


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _bounded(text: str) -> str:
    if (size := len(text.encode())) > MAX_BYTES:
        raise RequestError(
            f"the schema or grammar has {size} bytes, and the limit is {MAX_BYTES}.", _PARAM
        )
    return text


def _invalid(problem: str) -> RequestError:
    gist = " ".join(problem.replace("<non-verbose/>", "").split())[:300].rstrip(".")
    return RequestError(f"the schema or grammar is not valid: {gist}.", _PARAM)
