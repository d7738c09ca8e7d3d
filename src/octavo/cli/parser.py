"""Reads sets of `Flags` from the command line and from a YAML file."""

import argparse
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from octavo.console import log
from octavo.spec import values, vllm_flags
from octavo.spec.errors import OctavoError, shown
from octavo.spec.files import Setting, read_yaml
from octavo.spec.flags import Flag, Flags, Table, dashed, hint, sift
from octavo.spec.options import EngineOptions

_OWN = dict.fromkeys(("--config", "--help"), Flag(None, values.anything, ""))
_DEEPEST = 16  # keys after a flag's name
_OTHERS = "vLLM's other flags are listed in the log if they have no effect, and else refused."


class _Dotted(NamedTuple):
    """One key of a JSON flag, as in `--hf-overrides.rope_parameters.factor 4`."""

    name: str
    path: str  # a last `+` adds to a list
    value: Any


class Parser(argparse.ArgumentParser):
    """The first word that is no flag is the model, unless a flag or the file names one."""

    def __init__(
        self,
        prog: str,
        description: str,
        *sets: type[Flags],
        words: str | None = None,
        vllm: Table | None = None,
    ) -> None:
        """`words` is the usage of the positional arguments after the model, if there may be any.

        `vllm` has the flags of vLLM's same command. The engine's come with `EngineOptions`.
        """
        self._sets = sets
        self._has_engine = any(issubclass(each, EngineOptions) for each in sets)
        declared = {name: spec for each in sets for name, spec in each.flags().items()}
        taken = {word for name, spec in declared.items() for word in spec.spellings(name)}
        others = (vllm_flags.ENGINE if self._has_engine else {}) | (vllm or {})
        self._unused = {name: spec for name, spec in others.items() if dashed(name) not in taken}
        self._flags = declared | self._unused
        self._names = {
            word: name for name, spec in self._flags.items() for word in spec.spellings(name)
        }
        self._takes_words = words is not None
        usage = [prog, "MODEL" if "model" in self._flags else None, words, "[flags]"]
        super().__init__(
            prog,
            " ".join(filter(None, usage)),
            description,
            _OTHERS if others else None,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        self.words: list[str] = []
        self.add_argument("words", nargs="*", default=[], help=argparse.SUPPRESS)
        self.add_argument(
            "--config", action="append", metavar="FILE", help="YAML whose keys are long flags"
        )
        for name, spec in self._flags.items():
            spec.add_to(self, name)

    def error(self, message: str) -> NoReturn:
        raise OctavoError(f"{message}. See {self.prog} --help.")

    def _parse_optional(self, word: str) -> Any:
        """A prompt such as "-Open the door" is not vLLM's -O with a value."""
        if " " in word.partition("=")[0] and self._names.get(word[:2]) in self._unused:
            return None
        return super()._parse_optional(word)

    def read(self, argv: Sequence[str]) -> list[Any]:
        """An instance of each set. The command line wins over files, and later files win."""
        end = argv.index("--") if "--" in argv else len(argv)
        plain, dotted = self._split(iter(argv[:end]))
        given = vars(self.parse_intermixed_args(plain))
        self.words = [*given.pop("words"), *argv[end + 1 :]]
        for word in () if self._takes_words else self.words:
            head, space, _ = word.partition(" ")
            if space and head.replace("_", "-") in self._names:  # its value may be a secret
                self.error(f"{head} and its value are one argument. Pass two, or join them with =")
        stored: dict[str, Any] = {}
        for path in given.pop("config", []):
            stored = self._read_file(path, stored)
        # A lone word is the prompt if the file has the model.
        spare = len(self.words) > (self._takes_words and "model" in stored)
        if "model" in self._flags and "model" not in given and spare:
            given["model"] = self.words.pop(0)
        if self.words and not self._takes_words:
            self.error(f"unexpected argument {shown(self.words[0])}")
        merged = _with_keys(stored | given, dotted)
        ignored = sift(merged, self._unused)
        if ignored and not self._has_engine:  # which lists them with its own
            log.info("Without effect here: %s", ", ".join(ignored))
        return [_instance(each, merged, ignored) for each in self._sets]

    def _split(self, words: Iterator[str]) -> tuple[list[str], list[_Dotted]]:
        """The words for argparse, spelled as it knows them, and the dotted flags."""
        plain, dotted = [], []
        for word in words:
            head, equals, value = word.partition("=")
            spelling, dot, path = head.partition(".")
            spelling = spelling.replace("_", "-")
            if spelling not in self._names:
                if head.startswith("--") and " " not in head and spelling not in _OWN:
                    raise OctavoError(f"unknown flag {shown(head)}; {self._hint(spelling)}")
                plain.append(word)
            elif " " in head:  # a prompt
                plain.append(word)
            elif dot:
                value = value if equals else next(words, "--")
                if value.startswith("--") and not equals:
                    self.error(f"argument {shown(head)}: expected one argument")
                dotted.append(_Dotted(self._names[spelling], path, _dotted_value(path, value)))
            elif equals and (negation := f"--no-{spelling[2:]}") in self._names:  # --switch=false
                name = self._names[spelling]
                plain.append(spelling if _truth(name, value) else negation)
            else:
                plain.append(spelling + equals + value)
        return plain, dotted

    def _hint(self, spelling: str, in_file: bool = False) -> str:
        """A file's keys have no dashes, and name neither another file nor the help."""
        start = 2 if in_file else 0
        known = {word: self._flags[name] for word, name in self._names.items()}
        known |= {} if in_file else _OWN
        long = {word[start:]: spec for word, spec in known.items() if word.startswith("--")}
        return hint(spelling[start:], long)

    def _read_file(self, path: str, earlier: dict[str, Any]) -> dict[str, Any]:
        stored: dict[str, Any] = {}
        dotted = []
        for setting in read_yaml(path):
            key, dot, keys = setting.key.strip().partition(".")
            spelling = dashed(key.lstrip("-").lower())
            if (name := self._names.get(spelling)) is None:
                problem = (
                    f"the unknown key {shown(setting.key)}; {self._hint(spelling, in_file=True)}"
                )
                raise OctavoError(f"{path} has {problem}")
            if dot:
                value = setting.value
                value = _dotted_value(keys, value) if isinstance(value, str) else value
                dotted.append(_Dotted(name, keys, value))
                continue
            if name in stored:
                raise OctavoError(f"{path} sets {dashed(name)[2:]} twice. Remove one.")
            spec = self._flags[name]
            if setting.value is None and spec.guards:
                raise OctavoError(f"{path} leaves {spelling[2:]} empty. Fill it in, or remove it.")
            stored[name] = _value(setting, spec)
            if spelling == f"--no-{dashed(name)[2:]}" and setting.value is not None:
                stored[name] = not _truth(name, setting.value)
        return _with_keys(earlier | stored, dotted)


def _instance(kind: type[Flags], given: dict[str, Any], ignored: tuple[str, ...]) -> Flags:
    own = {name: given[name] for name in kind.flags() if name in given}
    return kind(**own, ignored=ignored) if issubclass(kind, EngineOptions) else kind(**own)


def _truth(name: str, value: Any) -> bool:
    return bool(Flag(None, values.boolean, "").read(name, value))


def _value(setting: Setting, spec: Flag) -> Any:
    """What was typed, as on the command line. YAML's reading serves where that will not do."""
    if setting.value is not None:
        with suppress(ValueError):
            spec.parse(setting.typed)
            return setting.typed
    return setting.value


def _dotted_value(path: str, word: str) -> Any:
    if path.endswith("+"):
        return word.split(",")
    if word in ("True", "False"):  # as text, either would be true
        return word == "True"
    for parse in (json.loads, values.integer(0, 2**63)):  # which takes 32K
        with suppress(ValueError, RecursionError):
            return parse(word)
    return word


def _with_keys(given: dict[str, Any], dotted: list[_Dotted]) -> dict[str, Any]:
    for name, path, value in dotted:
        keys = path.removesuffix("+").split(".")
        if "" in keys or len(keys) > _DEEPEST:
            raise OctavoError(
                f"{dashed(name)} takes 1 to {_DEEPEST} keys between dots, not {shown(path)}."
            )
        whole = Flag({}, values.json_object, "").read(name, given.get(name))
        given = given | {name: _laid_over(whole, keys, value, path.endswith("+"))}
    return given


def _laid_over(old: Any, keys: list[str], value: Any, adds: bool) -> Any:
    if keys:
        old = old if isinstance(old, dict) else {}
        return old | {keys[0]: _laid_over(old.get(keys[0]), keys[1:], value, adds)}
    return old + value if adds and isinstance(old, list) and isinstance(value, list) else value
