"""LoRA adapters, as an engine and its back ends see them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

NO_ADAPTER = -1  # in the place of a slot


class Lora(NamedTuple):
    """A matmul's or a token table's room for adapters. Each row of a step may have another."""

    site: str  # no other operation in the graph has it
    slots: int
    rank: int  # the most


class Factors(NamedTuple):
    """What an adapter adds at one site, as NumPy arrays of float32, with its scale within `b`.

    Section s of a matmul's outputs gets `x @ a[s].T @ b[rows of s].T`. A token table is a matmul of
    one section, whose `x` is one-hot. Zeros pad the sections of a lower rank, or of none.
    """

    a: Any  # [sections, rank, inputs]
    b: Any  # [outputs, rank]


@dataclass(frozen=True)
class Adapter:
    """It has been checked against the model, and fits a slot."""

    digest: bytes  # of its content
    factors: Mapping[str, Factors] = field(compare=False, repr=False)  # by site, for all ranks
