"""Reads sets of `Flags` from the command line and from a YAML file."""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

from octavo.spec import values
from octavo.spec.errors import OctavoError, shown, suggest
from octavo.spec.files import Setting, read_yaml
from octavo.spec.flags import Flag, Flags, dashed


class Parser(argparse.ArgumentParser):
    """The first word that is no flag is the model, unless a flag or the file names one."""

    def __init__(
        self, prog: str, description: str, *sets: type[Flags], words: str | None = None
    ) -> None:
        """`words` is the usage of the positional arguments after the model, if there may be any."""
        self._sets = sets
        self._flags = {name: spec for each in sets for name, spec in each.flags().items()}
        self._takes_words = words is not None
        usage = [prog, "MODEL" if "model" in self._flags else None, words, "[flags]"]
        super().__init__(
            prog,
            " ".join(filter(None, usage)),
            description,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        self.words: list[str] = []
        self.add_argument("words", nargs="*", default=[], help=argparse.SUPPRESS)
        self.add_argument(
            "--config", action="append", metavar="FILE", help="YAML whose keys are long flags"
        )
        self._spellings = {"--config": "config", "--help": "help"}
        for name, spec in self._flags.items():
            self._add(name, spec)

    def error(self, message: str) -> NoReturn:
        raise OctavoError(f"{message}. See {self.prog} --help.")

    def read(self, argv: Sequence[str]) -> list[Any]:
        """An instance of each set. The command line wins over files, and later files win."""
        end = argv.index("--") if "--" in argv else len(argv)
        given = vars(self.parse_intermixed_args([self._respell(word) for word in argv[:end]]))
        self.words = [*given.pop("words"), *argv[end + 1 :]]
        stored: dict[str, Any] = {}
        for path in given.pop("config", []):
            stored |= self._read_file(path)
        # A lone word is the prompt if the file has the model.
        spare = len(self.words) > (self._takes_words and "model" in stored)
        if "model" in self._flags and "model" not in given and spare:
            given["model"] = self.words.pop(0)
        if self.words and not self._takes_words:
            self.error(f"unexpected argument {shown(self.words[0])}")
        merged = stored | given
        return [each(**{k: merged[k] for k in each.flags() if k in merged}) for each in self._sets]

    def _add(self, name: str, spec: Flag) -> None:
        names = [dashed(name), *spec.aliases]
        self._spellings |= dict.fromkeys(names, name)
        switch = spec.parse is values.boolean or isinstance(spec.default, bool)
        text = spec.help.replace("%", "%%")
        if text and spec.default is not None and spec.default is not False:
            text += f" (default: {'on' if switch else spec.default})"
        settings: dict[str, Any] = {"dest": name, "help": text or argparse.SUPPRESS}
        if switch:
            self._spellings[f"--no-{names[0][2:]}"] = name
            self.add_argument(*names, action=argparse.BooleanOptionalAction, **settings)
        else:
            self.add_argument(*names, nargs="+" if spec.many else None, metavar="X", **settings)

    def _respell(self, word: str) -> str:
        name, equals, value = word.partition("=")
        if not name.startswith("--") or " " in name:
            return word
        name = name.replace("_", "-")
        if name not in self._spellings:
            raise OctavoError(f"unknown flag {shown(name)}; {suggest(name, self._spellings)}")
        negation = f"--no-{name[2:]}"
        if equals and negation in self._spellings:  # --switch=false
            try:
                return name if values.boolean(value) else negation
            except ValueError as error:
                raise OctavoError(f"{name} {error}") from None
        return name + equals + value

    def _read_file(self, path: str) -> dict[str, Any]:
        stored: dict[str, Any] = {}
        for setting in read_yaml(path):
            key = setting.key
            spelling = dashed(key.strip().lstrip("-").lower())
            name = self._spellings.get(spelling, "")
            if name not in self._flags:
                hint = suggest(spelling[2:], (dashed(each)[2:] for each in self._flags))
                raise OctavoError(f"{path} has the unknown key {shown(key)}; {hint}")
            if name in stored:
                raise OctavoError(f"{path} sets {dashed(name)[2:]} twice. Remove one.")
            spec = self._flags[name]
            if setting.value is None and spec.guards:
                raise OctavoError(f"{path} leaves {spelling[2:]} empty. Fill it in, or remove it.")
            stored[name] = _value(setting, spec)
            if spelling == f"--no-{dashed(name)[2:]}" and setting.value is not None:
                with suppress(ValueError):  # which the flag then reports
                    stored[name] = not values.boolean(setting.value)
        return stored


def _value(setting: Setting, spec: Flag) -> Any:
    """What was typed, as on the command line. YAML's reading serves where that will not do."""
    if setting.value is not None:
        with suppress(ValueError):
            spec.parse(setting.typed)
            return setting.typed
    return setting.value
