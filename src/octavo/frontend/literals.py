"""Reads the values in tool calls, which models write in JSON or in Python."""

import ast
import itertools
import json
import warnings
from collections.abc import Set
from typing import Any

from pydantic_core import from_json

_LONGEST_PYTHON = 2**16  # characters; Python's parser is slow
_CONSTANTS = {"true": True, "false": False, "null": None}
_MOST_BRANCHES = 64  # of a schema, that are searched for an argument's types
_LONGEST_POINTER = 1024
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
_TYPES |= {list: "array", dict: "object", type(None): "null"}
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


def types(schema: Any, key: str) -> set[str]:
    """The types that a tool's schema names for an argument. With none, it may have any."""
    match schema:
        case {"properties": dict(properties)}:
            pending = [properties.get(key)]
        case _:
            return set()
    found: set[str] = set()
    for each in itertools.islice(pending, _MOST_BRANCHES):  # it grows, and $refs may form a ring
        match each:
            case {"type": str(kind)}:
                found.add(kind)
            case {"type": list(kinds)}:
                found.update(kind for kind in kinds[:_MOST_BRANCHES] if isinstance(kind, str))
            case {"enum": list(values)}:
                found.update(_TYPES[type(value)] for value in values[:_MOST_BRANCHES])
            case {"const": value}:
                found.add(_TYPES[type(value)])
            case {"$ref": str(pointer)}:
                pending.append(_target(schema, pointer))
            case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": list(options)}:
                pending += options[:_MOST_BRANCHES]
    return found


def _target(schema: Any, pointer: str) -> Any:
    for step in pointer[:_LONGEST_POINTER].split("/")[1:]:
        schema = schema.get(step) if isinstance(schema, dict) else None
    return schema


def typed(text: str, allowed: Set[str]) -> Any:
    """A value that was written without quotes. Only its types tell 7 from "7"."""
    if allowed == {"string"}:
        return text
    value = _value(text, text)
    kind = _TYPES[type(value)]
    fits = "string" not in allowed or kind in allowed or (kind == "integer" and "number" in allowed)
    return value if fits and kind != "string" else text


def _value(text: str, otherwise: Any = None) -> Any:
    try:
        value = from_json(text, allow_inf_nan=False)
        json.dumps(value, allow_nan=False)  # 1e999 is read as infinity
        return value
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
    except (SyntaxError, ValueError, TypeError, OverflowError, MemoryError, RecursionError):
        return None


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node
