"""Reads the values in tool calls, which models write in JSON or in Python."""

import ast
import json
import warnings
from typing import Any

from pydantic_core import from_json

_LONGEST_PYTHON = 2**16  # characters; Python's parser is slow
_CONSTANTS = {"true": True, "false": False, "null": None}
_CALL_KEYS = {"name", "arguments", "parameters", "type", "id"}


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def call_in(text: str) -> tuple[str, str] | None:
    """The name and the arguments in an object, if it is a call."""
    # The instructions in Qwen2.5's first template doubled the braces.
    call = _value(text[1:-1] if text.startswith("{{") else text)
    if isinstance(call, dict) and isinstance(call.get("function"), dict):
        call = call["function"]
    if not isinstance(call, dict) or not call.keys() <= _CALL_KEYS:
        return None
    name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
    if not name or not isinstance(name, str):
        return None
    return name, arguments if isinstance(arguments, str) else as_json(arguments)


def name_before_arguments(head: str) -> str | None:
    """The name in a call that has been written up to the brace that opens its arguments."""
    try:
        call = from_json(head + "}}")
    except ValueError:
        return None
    name, last = call.get("name"), next(reversed(call))
    fits = last in ("arguments", "parameters") and call.keys() <= _CALL_KEYS
    return name if fits and isinstance(name, str) else None


def arguments_in(text: str) -> str | None:
    """The JSON of `(city="Oslo")`, or of arguments that were quoted as one string."""
    if text.startswith("("):
        return from_python("f" + text, keywords=True)
    value = _value(text)
    return value if isinstance(value, str) else None


def parameter(schema: Any, key: str, text: str) -> Any:
    """A value that was written without quotes. Only its schema tells 7 from "7"."""
    match schema:
        case {"properties": dict(properties)} if _may_be_text(properties.get(key)):
            return text
    value = _value(text, text)
    return text if isinstance(value, str) else value


def _may_be_text(schema: Any) -> bool:
    match schema:
        case {"type": kinds}:
            return kinds == "string" or (isinstance(kinds, list) and "string" in kinds)
        case {"anyOf": list(options)} | {"oneOf": list(options)}:
            return any(map(_may_be_text, options))
    return False


def _value(text: str, otherwise: Any = None) -> Any:
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:
        translated = from_python(text)
        return otherwise if translated is None else json.loads(translated)


def from_python(text: str, keywords: bool = False) -> str | None:
    """The JSON of a literal, or of a call's keywords. Nothing is run."""
    if len(text) > _LONGEST_PYTHON:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # of unknown escapes
            tree = _JsonConstants().visit(ast.parse(text.strip(), mode="eval").body)
        if not keywords:
            value = ast.literal_eval(tree)
        elif isinstance(tree, ast.Call) and not tree.args and all(k.arg for k in tree.keywords):
            value = {each.arg: ast.literal_eval(each.value) for each in tree.keywords}
        else:
            return None
        translated = json.dumps(value, ensure_ascii=False, allow_nan=False)
        return translated.encode().decode()  # which refuses a lone surrogate
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return None


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node
