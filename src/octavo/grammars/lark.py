"""Reads just enough of Lark to find the JSON schemas in it."""

import json
import re

# Strings, comments and regexes are skipped, as they may hold the word too.
_LEXEME = re.compile(
    r'"(?:[^"\\\n]++|\\.)*+"?|(?://|#).*|/(?:[^/\\]++|\\.)*+/?|(?P<schema>%json\s*+)'
)


def split_schemas(grammar: str) -> tuple[list[str], list[str]]:
    """The texts around each `%json {...}`, and the schemas between them."""
    around, schemas, start, position = [], [], 0, 0
    while found := _LEXEME.search(grammar, position):
        position = found.end()
        if found["schema"]:
            try:
                end = json.JSONDecoder().raw_decode(grammar, position)[1]
            except ValueError:
                break  # llguidance says what is wrong
            around.append(grammar[start : found.start()])
            schemas.append(grammar[position:end])
            start = position = end
    return [*around, grammar[start:]], schemas
