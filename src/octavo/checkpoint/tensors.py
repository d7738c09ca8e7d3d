"""Reads the weights of a table, in the table's formats, from safetensors files or made up."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from octavo.backends.arrays import NUMPY_TYPES, join_rows
from octavo.backends.reference.weights import dequantize
from octavo.checkpoint.balance import Balance
from octavo.checkpoint.dummy import Dummy
from octavo.checkpoint.experts import Stacks
from octavo.checkpoint.files import FLOATS, Stored, TensorFiles
from octavo.checkpoint.leftovers import refuse_operations, warn_of_leftovers
from octavo.checkpoint.matrices import LAYOUTS, Matrix
from octavo.checkpoint.rounding import quantize
from octavo.checkpoint.source import Source
from octavo.graph.sharding import weight_table
from octavo.spec.adapters import Factors
from octavo.spec.config import ModelConfig
from octavo.spec.errors import OctavoError
from octavo.spec.graph import Graph
from octavo.spec.weights import Part, Quantized, ReadWeight, Role, Split, Weight, WeightFormat

_OPEN_MATRICES = 3  # the parts of one weight


def open_weights(source: Source, config: ModelConfig, dummy: bool) -> ReadWeight:
    """A reader of the whole model's `weight_table`."""
    table = weight_table(config)
    if dummy:
        return _Reader(source.name, config, table, Dummy())
    parts = _Parts(files := TensorFiles(source, config.naming), config, table)
    warn_of_leftovers(files, source.unread_weights(), config.pooler is not None)
    return _Reader(source.name, config, table, parts)


def open_head(source: Source, config: ModelConfig, head: Graph, dummy: bool) -> ReadWeight:
    """A reader of the weights of a pooler's head. It gives floats, however they are stored."""
    config, folders = replace(config, graph=head), config.pooler.folders if config.pooler else ()
    if config.quantization and config.quantization.at_load:
        config = replace(config, quantization=None)
    if dummy:
        return _Reader(source.name, config, head.weights, Dummy())
    files = TensorFiles(source, config.naming, folders)
    return _Reader(source.name, config, head.weights, _Parts(files, config, head.weights))


def open_adapting(files: TensorFiles, config: ModelConfig) -> Callable[[Weight, Factors], Factors]:
    """Does to an adapter's channels what reading does to its weight's: rescale or reorder."""
    table = weight_table(config)
    parts = _Parts(files, config, table)
    reader = _Reader(files.name, config, table, parts)
    return lambda weight, factors: reader.reorder(weight, parts.balance.adapt(weight, factors))


class _Parts:
    """Checks every tensor's name, shape and type on construction, before any is read."""

    def __init__(self, files: TensorFiles, config: ModelConfig, table: list[Weight]) -> None:
        self._files = files
        storage = config.quantization.storage if config.quantization else {}
        self._packed = {k: each for k, each in storage.items() if each.packing in LAYOUTS}
        self._open: dict[str, Matrix] = {}
        tensors = self._files.tensors
        self._stacks = Stacks(tensors, table, config.naming.interleaved_experts)
        refuse_operations(self._files, config.quantization)
        for weight in (member for each in table for member in each.members):
            for part in weight.parts:
                # Planning has seen to it that these are equal, so any of them does.
                for alias in filter(tensors.__contains__, part.aliases):
                    tensors.setdefault(part.source, tensors.pop(alias))
                (self._matrix if part.source in self._packed else self._tensor)(weight, part)
        self.balance = Balance(config, self._stored)

    def plain(self, weight: Weight, part: Part, rows: np.ndarray) -> np.ndarray:
        return self.balance.read(weight, part, rows)

    def quantized(
        self, weight: Weight, part: Part, format: WeightFormat, rows: np.ndarray
    ) -> Quantized:
        if part.source in self._packed:
            return self._matrix(weight, part).read(self._stacks.place(weight, part).cut.place(rows))
        return quantize(self.plain(weight, part, rows), format, self.balance.importance(weight))

    def order(self, weight: Weight, part: Part) -> np.ndarray | None:
        return self._matrix(weight, part).order

    def _stored(self, weight: Weight, part: Part, rows: np.ndarray) -> np.ndarray:
        array = self._tensor(weight, part).array()
        array = array.T if weight.transposed else array.ravel() if weight.taps else array
        values: np.ndarray = array[self._stacks.place(weight, part).cut.place(rows)]
        return values.astype(np.float32) + weight.offset if weight.offset else values

    def _tensor(self, weight: Weight, part: Part) -> Stored:
        name, cut = self._stacks.place(weight, part)
        stored = self._files.tensors.get(name)
        if stored and stored.dtype not in FLOATS:
            raise stored.error(
                f"is quantized ({stored.dtype}), but lacks its scales or its scheme in "
                "config.json. Download the model again, or use its 16-bit checkpoint."
            )
        if weight.taps:
            return self._files.checked(name, FLOATS, (cut.whole // weight.taps, 1, weight.taps))
        shape = (cut.whole,) if weight.columns is None else (cut.whole, weight.columns)
        return self._files.checked(name, FLOATS, shape[::-1] if weight.transposed else shape)

    def _matrix(self, weight: Weight, part: Part) -> Matrix:
        name, cut = self._stacks.place(weight, part)
        if (module := name.removesuffix(".weight")) not in self._open:
            if len(self._open) == _OPEN_MATRICES:
                del self._open[next(iter(self._open))]
            storage, shape = self._packed[part.source], (cut.whole, weight.columns or 0)
            self._open[module] = LAYOUTS[storage.packing](self._files, module, *shape, storage)
        return self._open[module]


class _Reader:
    """Fuses parts, and brings them from their own formats to their weight's."""

    def __init__(
        self, name: str, config: ModelConfig, table: list[Weight], parts: _Parts | Dummy
    ) -> None:
        self._name, self._parts = name, parts
        storage = config.quantization.storage if config.quantization else {}
        self._at_load = config.quantization and config.quantization.at_load
        self._formats = {source: each.format for source, each in storage.items()}
        # Where an act-order matrix lost its order, the rows that feed it come in that order.
        self._unordered = {
            _mlp(weight): weight
            for weight in table
            if weight.format and not weight.format.reordered and self._reordered(weight)
        }
        self._order = lru_cache(maxsize=1)(lambda weight: parts.order(weight, weight.parts[0]))
        for weight in table:
            self._check_orders(weight)

    def __call__(self, weight: Weight, start: int, stop: int) -> Any:
        if not weight.parts:
            return np.full(stop - start, weight.offset, np.float32)
        if weight.expert:  # there are too many to check them all beforehand
            self._check_orders(weight)
        rows, pieces = self._stored_rows(weight, np.arange(start, stop)), []
        for part in weight.parts:
            if len(own := rows[(rows >= 0) & (rows < part.rows)]):
                pieces.append(self._piece(weight, part, own))
            rows = rows - part.rows
        return join_rows(pieces)

    def reorder(self, weight: Weight, factors: Factors) -> Factors:
        a, b = factors
        if self._unordered.get(_mlp(weight)) == weight:
            a = a.take(self._order(weight), axis=2)
        return Factors(a, b[self._stored_rows(weight, np.arange(len(b)))])

    def _stored_rows(self, weight: Weight, rows: np.ndarray) -> np.ndarray:
        if weight.split is Split.ROWS and (down := self._unordered.get(_mlp(weight))):
            order: Any = self._order(replace(down, expert=weight.expert))
            rows = rows - rows % len(order) + order[rows % len(order)]
        return rows

    def _piece(self, weight: Weight, part: Part, rows: np.ndarray) -> Any:
        stored, format = self._formats.get(part.source), weight.format
        if stored is None or (self._at_load and weight.role is Role.GATES):
            return self._parts.plain(weight, part, rows)
        piece = self._parts.quantized(weight, part, stored, rows)
        if format is None:
            return dequantize(piece, stored)
        scales, zeros = piece.scales.astype(NUMPY_TYPES[format.scales], copy=False), piece.zeros
        if zeros is None and format.zero_points:
            zeros = np.zeros(scales.shape, np.int8)
        if format.group != stored.group:
            groups = np.arange(0, weight.columns or 0, format.group) // stored.group
            scales = scales.take(groups, axis=1)
            zeros = None if zeros is None else zeros.take(groups, axis=1)
        order = piece.order if format.reordered else None
        return Quantized(np.ascontiguousarray(piece.codes), scales, zeros, order, piece.factors)

    def _reordered(self, weight: Weight) -> bool:
        return self._formats[weight.parts[0].source].reordered

    def _check_orders(self, weight: Weight) -> None:
        if not (weight.format and self._reordered(weight)):
            return
        orders = np.array([self._parts.order(weight, part) for part in weight.parts])
        if (orders != orders[0]).any():
            modules = ", ".join(weight.tensor(p).removesuffix(".weight") for p in weight.parts)
            raise OctavoError(
                f"{self._name}: {modules} take the same input, but each in an order of its own, "
                "which Octavo cannot fuse. Use a checkpoint without act-order."
            )


def _mlp(weight: Weight) -> str:
    """The module that holds the weight's own. BERT has one for each half."""
    return weight.parts[0].source.rsplit(".", 2)[0].replace(".intermediate", ".output")
