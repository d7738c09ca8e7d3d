"""One definition of a set of options, for flags, YAML keys and keyword arguments alike."""

import argparse
import difflib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from octavo.spec.errors import OctavoError, shown, suggest
from octavo.spec.values import Parser, anything, boolean, json_object, number

_EMPTY = ("", "none", "null", "[]", "{}", "()", "set()")


class Feature(NamedTuple):
    """Something of vLLM's that Octavo lacks."""

    name: str
    fix: str = "Leave it out."


INERT = Feature("nothing")


@dataclass(frozen=True)
class Flag:
    default: Any
    parse: Parser
    help: str
    aliases: tuple[str, ...] = ()
    many: bool = False  # takes several words on the command line
    optional: bool = False  # may stand without its value, and is then true
    switch: bool = False  # takes none, and has a `--no-` form
    inert: bool = False  # cannot change a result
    missing: bool = False  # is refused, unless its value leaves the feature off
    guards: bool = False  # its default lets more in, so a file may not leave it empty

    def read(self, name: str, value: Any) -> Any:
        """The clean value. None means the default."""
        try:
            return self.default if value is None else self.parse(value)
        except ValueError as error:
            raise OctavoError(f"{dashed(name)} {error}") from None

    def spellings(self, name: str) -> list[str]:
        words = [dashed(name), *self.aliases]
        negated = [word for word in words if word.startswith("--") and not name.startswith("no_")]
        return words + [f"--no-{word[2:]}" for word in negated if self.switch]

    def add_to(self, parser: argparse.ArgumentParser, name: str, **settings: Any) -> None:
        text = self.help.replace("%", "%%")
        if text and self.default is not None and self.default is not False:
            text += f" (default: {'on' if self.switch else self.default})"
        if self.switch:
            negative = name.startswith("no_")
            settings["action"] = "store_true" if negative else argparse.BooleanOptionalAction
        elif self.optional:
            settings |= {"nargs": "?", "const": True, "metavar": "X"}
        else:
            settings |= {"nargs": "+" if self.many else None, "metavar": "X"}
        names = (dashed(name), *self.aliases)
        parser.add_argument(*names, dest=name, help=text or argparse.SUPPRESS, **settings)


Table = dict[str, Flag]


def flag(default: Any, parse: Parser, help: str, *aliases: str, **traits: bool) -> Any:
    """Declares a field of a `Flags` dataclass."""
    switch = parse is boolean or isinstance(default, bool)
    spec = Flag(default, parse, help, aliases, switch=switch, **traits)
    return field(default=default, metadata={"flag": spec})


def dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Flags:
    """Base of the option sets. Every value is parsed on construction."""

    def __post_init__(self) -> None:
        for name, spec in self.flags().items():
            object.__setattr__(self, name, spec.read(name, getattr(self, name)))

    @classmethod
    def flags(cls) -> Table:
        return {each.name: each.metadata["flag"] for each in fields(cls) if each.metadata}


def table(groups: Mapping[Feature, str]) -> Table:
    """Reads the notation of `vllm_flags.py`. A JSON flag comes before its keys."""
    flags: Table = {}
    for feature, entries in groups.items():
        for entry in entries.split():
            spellings, _, values = entry.partition("=")
            spelling, *aliases = spellings.split(",")
            name, _, key = spelling[2:].replace("-", "_").partition(".")
            if key:
                flags[name] = replace(flags[name], parse=_keyed(flags[name].parse, key, feature))
                continue
            parse: Parser = anything if values else boolean
            if missing := feature is not INERT:
                parse = _refusing(feature, [] if values.startswith("X") else values.split("|"))
            traits = {"many": values == "X...", "switch": not values, "missing": missing}
            flags[name] = Flag(None, parse, "", tuple(aliases), inert=not missing, **traits)
    return flags


def sift(given: Mapping[str, Any], unused: Table) -> tuple[str, ...]:
    """The given flags that have no effect. Those that ask for a missing feature are refused."""
    values = {name: unused[name].read(name, given[name]) for name in given if name in unused}
    return tuple(
        dashed(f"no_{name}" if value is False and unused[name].switch else name)
        for name, value in values.items()
        if value is not None
    )


def hint(word: str, spellings: Mapping[str, Flag]) -> str:
    """For a word that is no flag. It names none that would be refused."""
    nearest = difflib.get_close_matches(word, spellings, n=1)
    if nearest and spellings[nearest[0]].missing:
        return "see --help"
    return suggest(word, (each for each, spec in spellings.items() if not spec.missing))


def _refusing(feature: Feature, off: list[str]) -> Parser:
    """Takes only what leaves a feature off. A switch has the one value "" here."""
    switch = off == [""]

    def parse(value: Any) -> Any:
        if _among(value, _EMPTY):
            return None
        if switch and not boolean(value):
            return False
        if _among(value, off):
            return value
        # Other values are not shown: JSON may hold a secret.
        named = f"{shown(value)} " if off and not switch else ""
        others = f" The flag takes {', '.join(off)}." if len(off) > 1 else ""
        raise ValueError(f"{named}{_refusal(feature)}{others}")

    return parse


def _keyed(parse: Parser, key: str, feature: Feature) -> Parser:
    def parse_object(value: Any) -> Any:
        if not _among(json_object(value).get(key), (*_EMPTY, "false")):
            raise ValueError(f"with {key} {_refusal(feature)}")
        return parse(value)

    return parse_object


def _refusal(feature: Feature) -> str:
    return f"asks for {feature.name}, which Octavo does not have. {feature.fix}"


def _among(value: Any, words: Iterable[str]) -> bool:
    word = str(value).strip().lower().replace("'", '"')
    with suppress(ValueError):
        word = f"{number(value):g}"
    return word in words
