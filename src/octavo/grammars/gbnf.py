"""llama.cpp's grammars, as Lark."""

import re
from collections.abc import Iterator
from typing import Any

from octavo.grammars.limits import PARAM, invalid
from octavo.spec.errors import RequestError, shown

_MAX_RULES = 1024
_FIRST_RULE = re.compile(r"(?:\s++|#[^\r\n]*+)*+[\w-]++\s*+::=")
_ESCAPE = re.compile(r"\\(?:u([\da-fA-F]{4})|U([\da-fA-F]{8})|.)")


def is_gbnf(grammar: str) -> bool:
    return bool(_FIRST_RULE.match(grammar))


def to_lark(grammar: str) -> str:
    from llguidance.gbnf_to_lark import GrammarParser, resolve

    if grammar.count("::=") > _MAX_RULES:
        raise RequestError(f"GBNF may have {_MAX_RULES} rules. Use Lark.", PARAM)
    try:
        rules = _numbered(_used_first(GrammarParser().parse(_ESCAPE.sub(_unescaped, grammar))))
        resolve(rules)
        return "\n".join(map(str, rules.values()))
    except Exception as error:  # the library raises the base class
        raise invalid(f"as GBNF, {error}") from None


def _unescaped(escape: re.Match[str]) -> str:
    """The library drops the leading zeros of a Unicode escape, and then cannot read it."""
    if not (digits := escape[1] or escape[2]):
        return escape[0]
    return chr(code) if (code := int(digits, 16)) > 0x7F else rf"\x{code:02x}"


def _used_first(rules: dict[str, Any]) -> dict[str, Any]:
    """Each rule after those that it uses. In any other order `resolve` takes quadratic time."""
    unseen, ordered = dict(rules), {}
    stack: list[tuple[str | None, Iterator[str]]] = [(None, iter(rules))]
    while stack:
        name, uses = stack[-1]
        if used := next((each for each in uses if each in unseen), None):
            stack.append((used, (node.name for node in _references(unseen.pop(used)))))
        else:
            stack.pop()
            if name:
                ordered[name] = rules[name]
    return ordered


def _numbered(rules: dict[str, Any]) -> dict[str, Any]:
    """GBNF's names may clash in Lark: `start`, or `a-b` with `aB`."""
    names = {name: f"r{index}" for index, name in enumerate(rules)} | {"root": "root"}
    for rule in rules.values():
        for node in (rule, *_references(rule)):
            if node.name not in rules:
                raise ValueError(f"there is no rule {shown(node.name)}")
            node.name = names[node.name]
    return {rule.name: rule for rule in rules.values()}


def _references(rule: Any) -> Iterator[Any]:
    nodes = list(rule.children())
    for node in nodes:
        nodes += node.children()
        if hasattr(node, "name"):
            yield node
