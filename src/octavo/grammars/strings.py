"""Rewrites a schema's `format` and `pattern` as those that llguidance has."""

import re

from octavo.grammars import formats
from octavo.grammars.document import Document, Node

_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?=|.", re.DOTALL)
_ONE_CLASS = re.compile(r"\^(\[(?:\\.|[^\]\\])++\]|\\[dwsDWS]|[\w.])([+*])\$")
# Pydantic's Decimal and Zod's duration, which look ahead only to rule out what has no digits.
DECIMAL = "^(?!^[-+.]*$)"
_WITHOUT_LOOKAHEAD = {
    DECIMAL + r"[+-]?0*\d*\.?\d*$": r"^[+-]?(?:\d+\.?\d*|\.\d+)$",
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$": (  # noqa: E501
        r"^P(?:\d+W|(?:\d+Y(?:\d+M)?(?:\d+D)?|\d+M(?:\d+D)?|\d+D)(?:T{0})?|T{0})$".format(
            r"(?:\d+H(?:\d+M)?(?:\d+S)?|\d+M(?:\d+S)?|\d+S)"
        )
    ),
}


def rewrite_string(document: Document, node: Node) -> None:
    if not isinstance(node.get("pattern", ""), str) or not isinstance(node.get("format", ""), str):
        return
    patterns = _conjuncts(node["pattern"]) if "pattern" in node else []
    name = formats.ALIASES.get(node.get("format", ""), node.get("format"))
    if name in formats.BUILT_IN:
        node["format"] = name
    elif name in formats.PATTERNS:
        patterns.append(formats.PATTERNS[node.pop("format")])
        document.spend(3 * len(patterns[-1]))
    elif name in formats.ANNOTATIONS or _spelled_out(node):
        node.pop("format", None)
    if patterns:
        node["pattern"] = patterns[0]
    if patterns[1:]:
        node["allOf"] = [*node.get("allOf", ()), *({"pattern": each} for each in patterns[1:])]


def key_pattern(names: Node) -> str | None:
    """One regex for a string schema, if there is one: two cannot be joined."""
    least, most = names.get("minLength", 0), names.get("maxLength", "")
    pattern = names.get("pattern")
    if pattern is None and (name := names.get("format", "path")) not in formats.ANNOTATIONS:
        pattern = formats.PATTERNS.get("idn-email" if name == "email" else name)
        if pattern is None:
            return None
    if pattern is None:
        return rf"^[\s\S]{{{least},{most}}}$"
    if not least and most == "":
        return pattern
    if simple := _ONE_CLASS.fullmatch(pattern):
        return f"^{simple[1]}{{{max(least, int(simple[2] == '+'))},{most}}}$"
    return None


def _spelled_out(node: Node) -> bool:
    """Zod names its own formats, and says in patterns what they mean."""
    return any(
        isinstance(each, dict) and "pattern" in each for each in (node, *node.get("allOf", ()))
    )


def _conjuncts(pattern: str) -> list[str]:
    """`^(?=a)b` as `^a` and `^b`, since llguidance cannot look ahead."""
    pattern = _WITHOUT_LOOKAHEAD.get(pattern, pattern)
    if not pattern.startswith("^(?="):
        return [pattern]
    ahead, depth, start = [], 0, 1
    for piece in _PIECE.finditer(pattern):
        depth += (piece[0][0] == "(") - (piece[0] == ")")
        if not depth and piece[0] == "|":
            return [pattern]
        if not depth and piece[0] == ")" and pattern.startswith("(?=", start):
            ahead.append(f"^(?:{pattern[start + 3 : piece.start()]})")
            start = piece.end()
    return (
        [pattern] if pattern[start:].startswith(tuple("?*{")) else ["^" + pattern[start:], *ahead]
    )
