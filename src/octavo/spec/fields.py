"""Typed access to `config.json`, so that a bad value is named before it is used."""

import re
from collections.abc import Mapping
from typing import Any, NoReturn

from octavo.spec.errors import OctavoError, shown
from octavo.spec.formats import Encoding
from octavo.spec.ops import Activation

REQUIRED: Any = object()
_FIX = "Fix the file or pass --hf-overrides."
_MOST_NAMED = 20
_KINDS = {bool: "true or false", int: "a number", str: "text", list: "a list", dict: "an object"}
_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_python": Activation.GELU,
    "gelu_accurate": Activation.GELU_TANH,
    "gelu_python_tanh": Activation.GELU_TANH,
    "gelu_new": Activation.GELU_TANH,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "quick_gelu": Activation.QUICK_GELU,
    "relu": Activation.RELU,
    "relu2": Activation.RELU2,
}


class Fields:
    """A key that is null counts as missing."""

    def __init__(self, raw: Mapping[str, Any], origin: str, fix: str = _FIX) -> None:
        self.raw, self.origin, self._fix = raw, origin, fix
        self.warnings: list[str] = []
        self._read: set[str] = set()

    def within(self, raw: Mapping[str, Any], origin: str | None = None) -> "Fields":
        """Other fields, whose warnings join these."""
        inner = Fields(raw, origin or self.origin, self._fix)
        inner.warnings = self.warnings
        return inner

    def warn(self, problem: str) -> None:
        self.warnings.append(f"{self.origin}: {problem}.")

    def warn_of_unread(self, harmless: re.Pattern[str]) -> None:
        """Names the keys that are switched on, and that nobody has read or knows."""
        keys = (key for key, value in self.raw.items() if value and key not in self._read)
        if unread := [shown(key) for key in keys if not harmless.fullmatch(str(key))]:
            named = ", ".join(unread[:_MOST_NAMED]) + " and more" * (len(unread) > _MOST_NAMED)
            self.warn(f"Octavo ignores {named}. If the model depends on that, answers are wrong")

    def refuse(self, problem: str) -> NoReturn:
        raise OctavoError(f"{self.origin}: {problem}. {self._fix}".rstrip())

    def get(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        return self._checked(key, default, _KINDS[kind], lambda value: isinstance(value, kind))

    def size(self, key: str, default: Any = REQUIRED, low: int = 1, high: int = 2**30) -> Any:
        wanted = f"a whole number from {low} to {high}"
        return self._checked(key, default, wanted, lambda n: type(n) is int and low <= n <= high)

    def number(self, key: str, default: Any = REQUIRED) -> Any:
        def valid(value: Any) -> bool:
            return type(value) in (int, float) and 1e-38 < value < 1e38

        return self._checked(key, default, "a number above 0 that float32 holds", valid)

    def skip(self, *keys: str) -> None:
        """Keys that the family has, and that change nothing."""
        self._read.update(keys)

    def unless_null(self, key: str, default: Any) -> Any:
        """The default for a key whose null turns something off."""
        return None if key in self.raw else default

    def word(self, *keys: str) -> str:
        """The first of some synonyms that is there, in lower case and with dashes, or nothing."""
        words = (self.get(key, str, "") for key in keys)
        return str(next(filter(None, words), "")).strip().lower().replace("_", "-")

    def section(self, key: str) -> "Fields":
        return self.within(self.get(key, dict, {}))

    def sections(self, key: str) -> list["Fields"]:
        """The objects within an object."""
        outer = self.section(key)
        return [outer.section(name) for name in outer.raw]

    def activation(self, key: str, default: str) -> Activation:
        name = self.get(key, str, default).lower()
        if name not in _ACTIVATIONS:
            self.refuse(f"{key} is {shown(name)}, not one of {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[name]

    def dtype(self) -> Encoding:
        name = self.get("dtype", str, None) or self.get("torch_dtype", str, "float32")
        halves = {"bfloat16": Encoding.BFLOAT16, "float16": Encoding.FLOAT16}
        return halves.get(name.lower(), Encoding.FLOAT32)

    def _checked(self, key: str, default: Any, wanted: str, valid: Any) -> Any:
        self._read.add(key)
        value = self.raw.get(key)
        if value is None:
            return self.refuse(f"{key} is missing") if default is REQUIRED else default
        if not valid(value):
            self.refuse(f"{key} must be {wanted}, not {shown(value)}")
        return value
