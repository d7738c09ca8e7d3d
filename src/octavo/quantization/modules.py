"""The ways in which a `quantization_config` names modules."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from octavo.spec.errors import shown
from octavo.spec.fields import Fields

_T = TypeVar("_T")


class Module(NamedTuple):
    """A matrix as Transformers knows it."""

    name: str
    kind: str  # its class
    columns: int
    layer: int | None
    aliases: tuple[str, ...] = ()  # what other tools and releases call it


def chooser(fields: Fields, choices: Mapping[str, _T]) -> Callable[[Module], _T | None]:
    """Finds what `choices` have for a module: by its name, else by a pattern, else by its class.

    A name is some dotted parts, with `*` for anything or, after `re:`, a pattern.
    """
    patterns = []
    for key, choice in choices.items():
        if key.startswith("re:"):
            patterns.append((regex(fields, key[3:], key), choice))
        elif "*" in key:
            pieces = map(re.escape, re.split(r"\.?\*+", key))
            patterns.append((re.compile(rf"(.*\.)?{'.*'.join(pieces)}(\.|$)"), choice))

    def choose(module: Module) -> _T | None:
        names = module.name, *module.aliases
        for run in (run for name in names for run in _runs(name) if run in choices):
            return choices[run]
        found = (choice for pattern, choice in patterns if any(map(pattern.match, names)))
        return next(found, choices.get(module.kind))

    return choose


def matcher(fields: Fields, names: Iterable[str]) -> Callable[[Module], bool]:
    choose = chooser(fields, dict.fromkeys(names, True))
    return lambda module: bool(choose(module))


def _runs(name: str) -> Iterator[str]:
    """Of its dotted parts, the most particular first."""
    parts = name.split(".")
    return (".".join(parts[i:j]) for j in range(len(parts), 0, -1) for i in range(j))


def regex(fields: Fields, pattern: str, written: str = "") -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError):
        fields.refuse(f"{shown(written or pattern)} is no regular expression")
