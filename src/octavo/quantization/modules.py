"""The ways in which a `quantization_config` names modules."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from octavo.spec.errors import shown
from octavo.spec.fields import Fields


class Module(NamedTuple):
    """A matrix as Transformers knows it."""

    name: str
    kind: str  # its class
    columns: int
    layer: int | None


def matcher(fields: Fields, names: Iterable[str]) -> Callable[[Module], bool]:
    """A name is a class, some dotted parts with `*` for anything or, after `re:`, a pattern."""
    plain, patterns = set(), []
    for name in names:
        if name.startswith("re:"):
            patterns.append(regex(fields, name[3:], name))
        elif "*" in name:
            pieces = map(re.escape, re.split(r"\.?\*+", name))
            patterns.append(re.compile(rf"(.*\.)?{'.*'.join(pieces)}(\.|$)"))
        else:
            plain.add(name)

    def matches(module: Module) -> bool:
        parts = module.name.split(".")
        runs = (".".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j))
        named = module.kind in plain or not plain.isdisjoint(runs)
        return named or any(pattern.match(module.name) for pattern in patterns)

    return matches


def regex(fields: Fields, pattern: str, written: str = "") -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError):
        fields.refuse(f"{shown(written or pattern)} is no regular expression")
