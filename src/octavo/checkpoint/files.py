"""The tensors in a model's safetensors files."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from octavo.checkpoint.folder import SINGLE
from octavo.checkpoint.header import read_header
from octavo.checkpoint.source import Source
from octavo.spec.config import Naming
from octavo.spec.errors import OctavoError, first_line

FLOATS = ("F64", "F32", "F16", "BF16")

_OLD_NORM = re.compile(r"(?<=LayerNorm\.)(gamma|beta)$")  # as TensorFlow named them
# BERT's. Softmax cancels it, so training lets it drift, until it costs 16-bit keys their precision.
_KEY_BIAS = ".attention.self.key.bias"
TYPES: dict[str, Any] = {
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}


class Stored(NamedTuple):
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str
    offset: int
    view: Callable[[np.ndarray], np.ndarray] | None = None  # takes it out of a larger tensor
    whole: tuple[int, ...] = ()  # the shape of that
    idle: bool = False  # it changes no result, and reads as zeros

    def array(self) -> np.ndarray:
        """Mapped from the file. Its pages count as the process's memory for as long as it lives."""
        if self.dtype not in TYPES:
            raise self.error(f"is of the type {self.dtype}, which Octavo cannot read.")
        if 0 in self.shape or self.idle:
            return np.zeros(self.shape, TYPES[self.dtype])
        # safetensors' own NumPy reader has no FP8.
        shape = self.whole or self.shape or (1,)
        mapped = np.asarray(np.memmap(self.file, TYPES[self.dtype], "r", self.offset, shape))
        return self.view(mapped) if self.view else mapped.reshape(self.shape)

    def error(self, problem: str) -> OctavoError:
        return OctavoError(f"{self.file}: {self.key} {problem}")


class TensorFiles:
    """Downloads the files and reads their headers. Keys lose their prefix.

    The tensors of sub-`folders` get the folder's name as theirs.
    """

    def __init__(self, source: Source, naming: Naming, folders: Iterable[str] = ()) -> None:
        self.name = source.name
        self.tensors: dict[str, Stored] = {}
        self.repeated: list[str] = []
        self._used: set[Stored] = set()
        for stored in (each for file in source.weights() for each in _contents(file)):
            if naming.skips(stored.key):
                continue
            key = naming.source(stored.key)
            if key.endswith(("gamma", "beta")):
                key = _OLD_NORM.sub(lambda old: "weight" if old[0] == "gamma" else "bias", key)
            if key in self.tensors:
                self.repeated.append(stored.key)
            self.tensors[key] = stored._replace(idle=key.endswith(_KEY_BIAS))
        for folder in folders:
            if not (path := source.find(f"{folder}/{SINGLE}")):
                raise OctavoError(
                    f"{self.name} has no {folder}/{SINGLE}. Octavo reads no other format: load the "
                    "model with sentence-transformers, and save it again."
                )
            self.tensors |= {f"{folder}.{each.key}": each for each in _contents(path)}

    def unused(self) -> list[Stored]:
        """The tensors that were never `checked`."""
        return [each for each in self.tensors.values() if each not in self._used]

    def checked(self, key: str, types: tuple[str, ...], *shapes: tuple[int, ...]) -> Stored:
        """A tensor that must be of one of the types and shapes."""
        stored = self.tensors.get(key)
        if stored is None:
            raise OctavoError(
                f"{self.name} lacks the tensor {key}, which its config.json calls for. "
                "Check that the two belong together, or download the model again."
            )
        if stored.dtype not in types:
            has, wanted = f"is of the type {stored.dtype}", " or ".join(types)
        elif stored.shape not in shapes:
            has = f"has the shape {list(stored.shape)}" + " for each expert" * bool(stored.view)
            wanted = str(list(shapes[0]))
        else:
            self._used.add(stored)
            return stored
        raise stored.error(
            f"{has}, but config.json calls for {wanted}. Check that the two belong together."
        )


def _contents(path: Path) -> list[Stored]:
    try:
        with safe_open(path, "np"):  # which checks the header
            header = read_header(path)
    except (SafetensorError, OSError) as error:
        raise OctavoError(
            f"{path} is truncated or damaged ({first_line(error)}). Download it again."
        ) from None
    return [Stored(path, key, each.shape, each.dtype, each.start) for key, each in header.items()]
