"""Finds each expert's matrices, also within tensors that hold those of all the experts."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from octavo.checkpoint.files import Stored
from octavo.spec.weights import FUSED_EXPERTS, Cut, Part, Weight, fused_module, fused_suffix


class Place(NamedTuple):
    """Where a part's rows are."""

    tensor: str
    cut: Cut


class Stacks:
    """Replaces each fused tensor with a view for each expert.

    A fused tensor is [expert, output, ...], with the gates first. If `interleaved`, they are the
    even outputs, and all but gpt-oss's own MXFP4 is [expert, input, output].
    """

    def __init__(self, tensors: dict[str, Stored], table: list[Weight], interleaved: bool) -> None:
        self._interleaved = interleaved
        self._fused: set[str] = set()
        counts = {fused_module(each): each.experts for each in table if each.experts}
        for match in filter(None, map(FUSED_EXPERTS.fullmatch, list(tensors))):
            if (module := match[1]) not in counts:
                continue
            self._fused.add(module)
            stored, count = tensors.pop(match[0]), counts[module]
            shared = math.prod(stored.shape) == 1  # one scale for all
            if not shared and stored.shape[:1] != (count,):
                raise stored.error(
                    f"has the shape {list(stored.shape)}, but config.json calls for {count} "
                    "experts. Check that the two belong together."
                )
            transposed = interleaved and match[2] not in ("blocks", "scales")
            shape = stored.shape[1:][:: -1 if transposed else 1]
            for expert in range(count):
                view = partial(_view, 0 if shared else expert, transposed)
                name = f"{module}[{expert}].{fused_suffix(match[2])}"
                tensors[name] = stored._replace(shape=shape, view=view, whole=stored.shape)

    def place(self, weight: Weight, part: Part) -> Place:
        if not weight.experts or (module := fused_module(weight)) not in self._fused:
            return Place(weight.tensor(part), part.cut or Cut((part.rows,), 0))
        name = f"{module}[{weight.expert}].{part.source.rpartition('.')[2]}"
        size, repeats = (1, part.rows) if self._interleaved else (part.rows, 1)
        return Place(name, Cut((size,) * len(weight.parts), weight.parts.index(part), repeats))


def _view(expert: int, transposed: bool, fused: np.ndarray) -> np.ndarray:
    return fused[expert, ...].T if transposed else fused[expert, ...]
