"""One definition of a set of options, for flags, YAML keys and keyword arguments alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from octavo.spec.errors import OctavoError, suggest
from octavo.spec.values import Parser


@dataclass(frozen=True)
class Flag:
    default: Any
    parse: Parser
    help: str
    aliases: tuple[str, ...] = ()
    many: bool = False  # takes several words on the command line
    inert: bool = False  # accepted for vLLM's sake, and cannot change a result
    guards: bool = False  # its default lets more in, so a file may not leave it empty


def flag(default: Any, parse: Parser, help: str, *aliases: str, **traits: bool) -> Any:
    """Declares a field of a `Flags` dataclass."""
    return field(default=default, metadata={"flag": Flag(default, parse, help, aliases, **traits)})


def dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Flags:
    """Base of the option sets. Every value is parsed on construction; None means the default."""

    def __post_init__(self) -> None:
        for name, spec in self.flags().items():
            value = getattr(self, name)
            try:
                value = spec.default if value is None else spec.parse(value)
            except ValueError as error:
                raise OctavoError(f"{dashed(name)} {error}") from None
            object.__setattr__(self, name, value)

    @classmethod
    def flags(cls) -> dict[str, Flag]:
        return {each.name: each.metadata["flag"] for each in fields(cls)}

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        known = cls.flags()
        for name in keywords:
            if name not in known:
                raise OctavoError(f"unknown option {name!r}; {suggest(name, known)}")
        return cls(**keywords)

    def without_effect(self) -> list[str]:
        """The flags that were given and are ignored."""
        return [
            dashed(name)
            for name, spec in self.flags().items()
            if spec.inert and getattr(self, name) != spec.default
        ]
