"""Reads just enough of Lark to find its JSON schemas, and how deep it nests."""

import contextlib
import graphlib
import json
import re

# Strings, comments and regexes are skipped, as they may hold the word too.
_LEXEME = re.compile(
    r'"(?:[^"\\\n]++|\\.)*+"?|(?://|#).*|/(?:[^/\\]++|\\.)*+/?|(?P<schema>%json\s*+)'
)
_DEFINITION = re.compile(r"^[ \t?!]*+([\w-]++)[^:\n]*+:", re.MULTILINE)
_WORD = re.compile(r'[A-Za-z_][\w-]*|[+*{~()\[\]"]')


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


def repeat_depth(grammar: str) -> int:
    """How deep repeats nest, through terminals that use others."""
    bare = _LEXEME.sub('""', grammar)
    _, *parts = _DEFINITION.split(bare)
    pairs = zip(parts[::2], parts[1::2], strict=True)
    uses = {name: _repeats_around(body) for name, body in pairs if name.isupper()}
    depths: dict[str, int] = {}
    with contextlib.suppress(graphlib.CycleError):  # llguidance says what is wrong
        for name in graphlib.TopologicalSorter(uses).static_order():
            inner = (count + depths[used] for used, count in uses.get(name, {}).items())
            depths[name] = max(inner, default=0)
    return max(depths.values(), default=0)


def _repeats_around(body: str) -> dict[str, int]:
    """For each name in a definition, the most repeats that it stands within."""
    found: dict[str, int] = {}
    groups, pending = [0], 0
    for word in reversed(_WORD.findall(body)):  # a repeat follows what it repeats
        if word in "+*{~":
            pending += 1
            continue
        if word in ")]":
            groups.append(groups[-1] + pending)
        elif word in "([" and len(groups) > 1:
            groups.pop()
        elif word.isupper():
            found[word] = max(found.get(word, 0), groups[-1] + pending)
        pending = 0
    return found
