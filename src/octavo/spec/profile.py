"""A profile: cache formats chosen for each layer of one model, and the file that holds them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from octavo.spec.errors import OctavoError, shown
from octavo.spec.files import read_text
from octavo.spec.formats import CACHE_DTYPES, Encoding, KVFormat, LayerFormat
from octavo.spec.values import choice

VERSION = 1

_KEYS: dict[str, Any] = {
    "version": int,
    "model": str,
    "shape": dict,
    "weights": str | None,
    "layers": list,
}
_NOTES = "notes"  # for people: nothing in it is read
_encoding = choice(CACHE_DTYPES, int8_per_token_head="int8", int4_per_token_head="int4")


@dataclass(frozen=True)
class Profile:
    model: str  # its name when it was calibrated, for messages only
    shape: tuple[tuple[str, int | str], ...]  # as `planning/profiles.py` takes it
    weights: str | None  # a digest of the checkpoint; None fits any weights of that shape
    format: KVFormat

    def refusal(self, path: str | None, model: str, difference: str) -> OctavoError:
        return OctavoError(
            f"the profile {path} was made for {self.model!r}, and {model} is another model: "
            f"{difference}. Make one for it with `octavo calibrate`."
        )


def profile_text(profile: Profile, notes: Mapping[str, Any]) -> str:
    """JSON with a line for each layer."""
    head = {
        "version": VERSION,
        "model": profile.model,
        "shape": dict(profile.shape),
        "weights": profile.weights,
        _NOTES: notes,
    }
    lines = [f'  "{key}": {json.dumps(value)},' for key, value in head.items()]
    layers = ",\n".join(
        "    " + json.dumps({"layer": index, "k": k.value, "v": v.value})
        for index, (k, v) in enumerate(profile.format.layers)
    )
    return "\n".join(["{", *lines, '  "layers": [', layers, "  ]", "}", ""])


def read_profile(path: str) -> Profile:
    text = read_text(path)
    try:
        return _parse(json.loads(text, object_pairs_hook=_without_repeats))
    except json.JSONDecodeError as error:
        problem = f"it is not valid JSON ({error.msg}, line {error.lineno})"
    except RecursionError:
        problem = "it is nested too deeply"
    except ValueError as error:
        problem = str(error)
    raise OctavoError(
        f"cannot use the profile {path}: {problem.rstrip('?')}. Fix it, or make a new one with "
        "`octavo calibrate`."
    )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"it sets {shown(key)} twice")
        found[key] = value
    return found


def _parse(raw: Any) -> Profile:
    if not isinstance(raw, dict) or "version" not in raw:
        raise ValueError("it must be a JSON object with a version")
    if raw["version"] != VERSION:
        raise ValueError(
            f"it has version {shown(raw['version'])}, and this Octavo reads version {VERSION}"
        )
    if unknown := raw.keys() - _KEYS.keys() - {_NOTES}:
        raise ValueError(f"it has the unknown key {shown(min(unknown))}")
    for key, kind in _KEYS.items():
        if key not in raw:
            raise ValueError(f"it has no {key!r}")
        if not isinstance(raw[key], kind) or isinstance(raw[key], bool):
            raise ValueError(f"{key!r} cannot be {shown(raw[key])}")
    if not all(type(each) in (int, str) for each in raw["shape"].values()):
        raise ValueError("its shape may hold only whole numbers and text")
    layers = tuple(_layer(index, each) for index, each in enumerate(raw["layers"]))
    if not layers or raw["shape"].get("layers") != len(layers):
        count = shown(raw["shape"].get("layers"))
        raise ValueError(f"it lists {len(layers)} layers, and its shape has {count}")
    return Profile(raw["model"], tuple(raw["shape"].items()), raw["weights"], KVFormat(layers))


def _layer(index: int, raw: Any) -> LayerFormat:
    def refuse(problem: str) -> NoReturn:
        raise ValueError(f"layer {index} {problem}")

    if not isinstance(raw, dict) or raw.keys() != {"layer", "k", "v"}:
        refuse(f'must be like {{"layer": {index}, "k": "int8", "v": "int4"}}, not {shown(raw)}')
    if type(raw["layer"]) is not int or raw["layer"] != index:
        refuse(f"is missing: layer {shown(raw['layer'])} stands in its place")
    try:
        return LayerFormat(Encoding(_encoding(raw["k"])), Encoding(_encoding(raw["v"])))
    except ValueError as error:
        refuse(str(error))
