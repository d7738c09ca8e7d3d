"""Translates each kind of structured output into the text that llguidance compiles."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from octavo.grammars import gbnf, schemas
from octavo.grammars.lark import repeat_depth, split_schemas
from octavo.grammars.limits import MAX_REPEAT_DEPTH, bounded, invalid, may_force_much, too_complex
from octavo.spec.errors import RequestError
from octavo.spec.sampling import StructuredOutputsParams


def source_of(wanted: StructuredOutputsParams) -> str:
    kind, value = next(item for item in vars(wanted).items() if item[1] not in (None, False))
    if kind == "json_object":
        kind, value = "json", {"type": "object"}
    try:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return _translate(kind, bounded(text))
    except RequestError:
        raise
    except RecursionError:
        raise too_complex("it is nested too deeply") from None
    except (TypeError, AttributeError) as error:
        raise invalid(f"a keyword has a value of the wrong type ({error})") from None
    except ValueError as error:
        raise invalid(str(error)) from None


def calls_grammar(tools: Mapping[str, Mapping[str, Any]], several: bool) -> str:
    """A Lark grammar for a JSON list of calls. Each schema stays a root, so its `$ref`s hold."""
    more = '(", " call)*' if several else ""
    rules = [f'start: "[" call {more} "]"']
    rules.append("call: " + " | ".join(f"call_{index}" for index in range(len(tools))))
    for index, (name, schema) in enumerate(tools.items()):
        head = _quote(f'{{"name": {_quote(name)}, "arguments": ')
        rules.append(f'call_{index}: {head} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: %json {json.dumps(schema)}")
    return "\n".join(rules)


@functools.lru_cache(maxsize=8)  # the prompts of a request share their grammar
def _translate(kind: str, text: str) -> str:
    from llguidance import LLMatcher, regex_to_lark

    if kind == "choice":  # one terminal, which is far cheaper than a rule with as many branches
        return "start: CHOICE\nCHOICE: " + " | ".join(map(_quote, json.loads(text)))
    if kind == "regex":
        return _guarded(f"start: /{regex_to_lark(text, '')}/")
    text = text.removeprefix("\ufeff")
    if kind == "json":
        (schema,) = schemas.rewrite([text])
        if may_force_much(schema):  # only Lark has the option against that
            return _guarded(f"start: %json {schema}")
        return LLMatcher.grammar_from_json_schema(schema)
    text = text.replace("\r\n", "\n")
    if text.lstrip().startswith("{"):
        raise invalid("it is JSON, not Lark or GBNF. Pass a schema as json")
    if gbnf.is_gbnf(text):
        return _guarded(gbnf.to_lark(text))
    (head, *tails), embedded = split_schemas(text)
    pairs = zip(schemas.rewrite(embedded), tails, strict=True)
    return _guarded(head + "".join(f"%json {schema}{tail}" for schema, tail in pairs))


def _guarded(lark: str) -> str:
    if repeat_depth(lark) > MAX_REPEAT_DEPTH:
        raise too_complex(f"repeats may nest {MAX_REPEAT_DEPTH} deep in its terminals")
    return lark + '\n%llguidance {"no_forcing": true}' if may_force_much(lark) else lark


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
