"""Reads the weights of a table from safetensors files, or makes them up."""

import zlib
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from octavo import models
from octavo.checkpoint.source import Source
from octavo.spec.config import ModelConfig
from octavo.spec.errors import OctavoError, first_line, shown
from octavo.spec.files import read_json
from octavo.spec.model import Part, ReadWeight, Weight

_INDEX = "model.safetensors.index.json"
_FLOATS = ("F64", "F32", "F16", "BF16")


def open_weights(source: Source, config: ModelConfig, dummy: bool) -> ReadWeight:
    """A reader of the whole model's `weight_table`."""
    if dummy:
        return Dummy()
    return Safetensors(source, models.weight_table(config), models.family_of(config).PREFIX)


class _Stored(NamedTuple):
    file: Path
    key: str
    shape: list[int]
    dtype: str


class Safetensors:
    """Checks every tensor's name, shape and type on construction, before any is read."""

    def __init__(self, source: Source, table: list[Weight], prefix: str) -> None:
        self._name = source.name
        self._stored = {
            each.key.removeprefix(prefix): each
            for file in _files(source)
            for each in _contents(file)
        }
        if "lm_head.weight" in self._stored and all(each.name != "head" for each in table):
            # Of two tied tensors, a checkpoint may keep either.
            self._stored.setdefault(table[0].parts[0].source, self._stored["lm_head.weight"])
        for weight in table:
            for part in weight.parts:
                self._check(weight, part)

    def __call__(self, weight: Weight, start: int, stop: int) -> np.ndarray:
        pieces, offset = [], 0
        for part in weight.parts:
            low, high = max(start - offset, 0), min(stop - offset, part.rows)
            offset += part.rows
            if low < high:
                stored = self._stored[part.source]
                # Mapped pages count as the process's memory, so the file is closed after each read.
                with safe_open(stored.file, "np") as file:
                    view = file.get_slice(stored.key)
                    pieces.append(view[:, low:high].T if weight.transposed else view[low:high])
        if len(pieces) == 1:
            return np.asarray(pieces[0])
        mixed = len({piece.dtype for piece in pieces}) > 1
        return np.concatenate([piece.astype(np.float32) for piece in pieces] if mixed else pieces)

    def _check(self, weight: Weight, part: Part) -> None:
        stored = self._stored.get(part.source)
        if stored is None:
            raise OctavoError(
                f"{self._name} lacks the tensor {part.source}, which its config.json calls for. "
                "Check that the two belong together, or download the model again."
            )
        shape = [part.rows] if weight.columns is None else [part.rows, weight.columns]
        if weight.transposed:
            shape.reverse()
        if stored.shape != shape:
            raise OctavoError(
                f"{stored.file}: {stored.key} has the shape {stored.shape}, but config.json calls "
                f"for {shape}. Check that the two belong together."
            )
        if stored.dtype not in _FLOATS:
            raise OctavoError(
                f"{stored.file}: {stored.key} is quantized ({stored.dtype}). "
                "Use the model's 16-bit checkpoint."
            )


def _files(source: Source) -> list[Path]:
    index = source.find(_INDEX)
    if index is None:
        if single := source.find("model.safetensors"):
            return [single]
        raise OctavoError(
            f"{source.name} has no model.safetensors. Octavo reads no other format: convert the "
            "weights, or pass --load-format dummy for random ones."
        )
    shards: Any = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise OctavoError(f"{index} has no weight_map. Download the model again.")
    files = []
    for shard in sorted({str(each) for each in shards.values()}):
        file = source.find(shard) if Path(shard).name == shard else None
        if file is None:
            raise OctavoError(
                f"{source.name} lacks {shown(shard)}, which {_INDEX} lists. "
                "Download the model again."
            )
        files.append(file)
    return files


def _contents(path: Path) -> list[_Stored]:
    try:
        with safe_open(path, "np") as file:
            views = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (no dict)
            return [
                _Stored(path, k, view.get_shape(), view.get_dtype()) for k, view in views.items()
            ]
    except (SafetensorError, OSError) as error:
        raise OctavoError(
            f"{path} is truncated or damaged ({first_line(error)}). Download it again."
        ) from None


class Dummy:
    """Small random weights that depend only on a value's place, not on how the rows are read."""

    _PERIOD = 1_000_003  # a prime, so that rows do not repeat

    def __init__(self) -> None:
        noise = np.random.default_rng(0).uniform(-0.03, 0.03, self._PERIOD)
        self._noise = noise.astype(ml_dtypes.bfloat16)

    def __call__(self, weight: Weight, start: int, stop: int) -> np.ndarray:
        if weight.columns is None:
            return np.full(stop - start, 0 if weight.name.endswith("bias") else 1, np.float32)
        offset = zlib.crc32(weight.parts[0].source.encode()) + start * weight.columns
        return np.resize(np.roll(self._noise, -offset), (stop - start, weight.columns))
