"""The constants that the kernels which write and read a layer's cache have in common."""

from dataclasses import dataclass
from typing import Any

from octavo.backends.gpu.kernels.numbers import Code


@dataclass(frozen=True)
class Side:
    """Keys or values. Their codes are [block, head, token, row], and their scales likewise."""

    code: Code
    row: int  # elements of the array
    groups: int  # scales for each head vector
    hadamard_stages: int  # stages of the Hadamard transform
    operand: Any  # the type in which attention multiplies them
    scaling: Any  # that in which 4-bit codes get their scales


@dataclass(frozen=True)
class Heads:
    queries: int
    kv: int
    size: int
    padded: int  # the power of two that a tile has for `size`
    block_size: int
    k: Side
    v: Side
