"""Parsers for option values. Each takes the command line's text or a Python value.

A parser returns the clean value, which it also accepts, or raises ValueError with the end of a
sentence that starts with the option's name.
"""

import json
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Any

from octavo.spec.errors import shown, suggest

Parser = Callable[[Any], Any]

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)\s*([kmgt])(i?b?)", re.IGNORECASE | re.ASCII)
_MOST_ITEMS = 256
_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}


class Secret(str):
    """Text that no `repr` gives away."""

    def __repr__(self) -> str:
        return "'***'"


def text(value: Any) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"must be some text, not {shown(value)}")
    return value


def output_file(value: Any) -> str:
    """A path that can be written, checked before the work that fills it."""
    path = os.path.expanduser(text(value))
    folder = os.path.dirname(path) or "."
    if os.path.isdir(path) or not os.path.isdir(folder) or not os.access(folder, os.W_OK):
        raise ValueError(f"must be a file in a folder that can be written, not {shown(value)}")
    return path


def anything(value: Any) -> Any:
    return value


def boolean(value: Any) -> bool:
    truth = _TRUTH.get(str(value).strip().lower())
    if truth is None:
        raise ValueError(f"must be true or false, not {shown(value)}")
    return truth


def integer(low: int, high: int = 2**31 - 1) -> Parser:
    """Whole numbers. Text may have a suffix: 1k and 1KB are 1000; 1K and 1KiB are 1024."""

    def parse(value: Any) -> int:
        whole = _whole(value.strip()) if isinstance(value, str) else value
        if isinstance(whole, bool) or not isinstance(whole, numbers.Integral):
            raise ValueError(f"must be a whole number, not {shown(value)}")
        if not low <= int(whole) <= high:
            bound = f"at least {low}" if int(whole) < low else f"at most {high}"
            raise ValueError(f"must be {bound}, not {shown(value)}")
        return int(whole)

    return parse


def _whole(word: str) -> int | None:
    if match := _SIZE.fullmatch(word):
        digits, unit, tail = match.groups()
        binary = "i" in tail.lower() or (unit.isupper() and not tail)
        return int(Decimal(digits) * (1024 if binary else 1000) ** ("kmgt".index(unit.lower()) + 1))
    try:
        return int(word)
    except ValueError:
        return None


def number(value: Any) -> float:
    try:
        result = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if math.isnan(result):
        raise ValueError(f"must be a number, not {shown(value)}")
    return result


def positive(high: float = math.inf) -> Parser:
    """Numbers above 0, up to and including `high`."""

    def parse(value: Any) -> float:
        if not 0 < number(value) <= high:
            limit = f" and at most {high:g}" if high < math.inf else ""
            raise ValueError(f"must be above 0{limit}, not {shown(value)}")
        return number(value)

    return parse


def choice(names: Iterable[str], **aliases: str) -> Parser:
    """One of some names, in any letter case and with `-` or `_`."""
    spellings = {name: name for name in names} | aliases
    meanings = {spelling.replace("-", "_"): name for spelling, name in spellings.items()}

    def parse(value: Any) -> str:
        # str() of a torch dtype is "torch.float16", and scripts do pass those.
        word = str(value).strip().lower().removeprefix("torch.")
        name = meanings.get(word.replace("-", "_"))
        if name is None:
            raise ValueError(f"cannot be {shown(value)}; {suggest(word, spellings)}")
        return name

    return parse


def listed(parse: Parser) -> Parser:
    """A list, or text with commas."""

    def parse_all(value: Any) -> tuple[Any, ...]:
        items = value if isinstance(value, list | tuple) else str(value).split(",")
        if not 0 < len(items) <= _MOST_ITEMS:
            raise ValueError(f"must have 1 to {_MOST_ITEMS} items, not {len(items)}")
        return tuple(map(parse, items))

    return parse_all


def pairs(separator: str) -> Parser:
    """Words such as `key=value`, or a mapping. No error shows them, as headers hold secrets."""

    def parse(value: Any) -> dict[str, str]:
        if isinstance(value, Mapping):
            value = [f"{key}{separator}{each}" for key, each in value.items()]
        words = value if isinstance(value, list | tuple) else [value]
        parts = [str(word).partition(separator) for word in words]
        if len(parts) > _MOST_ITEMS or not all(key.strip() and found for key, found, _ in parts):
            raise ValueError(f"must be up to {_MOST_ITEMS} words of the form KEY{separator}VALUE")
        return {key.strip(): each.strip() for key, _, each in parts}

    return parse


def json_object(value: Any) -> dict[str, Any]:
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, Mapping):
        raise ValueError(f'must be a JSON object such as {{"key": 1}}, not {shown(value)}')
    return dict(parsed)
