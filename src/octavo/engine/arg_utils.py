"""The engine's flags as an object that a program fills in."""

import argparse
import os
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from octavo.spec import vllm_flags
from octavo.spec.options import EngineOptions, check_keywords
from octavo.spec.values import Parser

T = TypeVar("T")

_FLAGS = vllm_flags.ENGINE | EngineOptions.flags()


def _with_fields(cls: type[T]) -> type[T]:
    """Programs use `asdict`, `fields` and `replace` on it, so each flag is a dataclass field."""
    cls.__annotations__ = dict.fromkeys(_FLAGS, Any)
    for name, spec in _FLAGS.items():
        setattr(cls, name, spec.default)
    return dataclass(init=False, repr=False)(cls)


@_with_fields
class EngineArgs:
    """Takes the keyword arguments of `LLM`. Their values are checked when an engine is made."""

    def __init__(self, model: str | os.PathLike[str] | None = None, **flags: Any) -> None:
        check_keywords(flags, _FLAGS)
        vars(self).update(flags, model=model)

    def __repr__(self) -> str:
        given = (
            f"{name}={'***' if name == 'hf_token' else repr(value)}"
            for name, spec in _FLAGS.items()
            if (value := getattr(self, name)) != spec.default
        )
        return f"{type(self).__name__}({', '.join(given)})"

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Adds the flags to a program's own parser."""
        for name, spec in _FLAGS.items():
            # Programs compute with numbers, such as `args.max_model_len`.
            plain = not (spec.switch or spec.many or spec.inert or spec.missing)
            settings = {"type": _for_argparse(spec.parse)} if plain else {}
            spec.add_to(parser, name, default=spec.default, **settings)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """The program's own flags are passed over."""
        return cls(**{name: value for name, value in vars(args).items() if name in _FLAGS})


class AsyncEngineArgs(EngineArgs):
    """The same, under the name that `AsyncLLM` takes in vLLM."""


def _for_argparse(parse: Parser) -> Parser:
    def convert(word: str) -> Any:
        try:
            return parse(word)
        except ValueError as error:  # whose message argparse would drop
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert
