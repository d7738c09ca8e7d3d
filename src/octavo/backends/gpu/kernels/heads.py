"""The constants that the kernels which write and read a layer's cache have in common."""

from dataclasses import dataclass
from typing import Any

from octavo.backends.gpu.kernels.numbers import Code


@dataclass(frozen=True)
class Side:
    """Keys or values. Their codes are [block, head, token, row], and their scales likewise."""

    code: Code
    size: int  # of a head vector
    padded: int  # the power of two that a tile has for it
    row: int  # elements of the array
    groups: int  # scales for each head vector
    stride: int  # elements from a block's codes to the next block's
    scales_stride: int
    hadamard_stages: int
    operand: Any  # the type in which attention multiplies them
    scaling: Any  # that in which 4-bit codes get their scales
    # The copy of 4-bit codes has the even pairs of channels first, and then the odd ones. So it
    # comes in the same four planes, and the queries and the sums serve both.
    halved: bool


@dataclass(frozen=True)
class Heads:
    queries: int
    kv: int
    written: int  # as many, or none if the cache is another layer's
    width: int  # of a token's Q, K and V
    block_size: int
    tables: int  # the cache groups, whose block tables and slots are interleaved
    rope_pairs: int
    interleaved: bool
    softcap: float  # on scores in base 2; 0 for none
    centre_pairs: int  # of the keys' RoPE, if they are centred
    centre_interleaved: bool
    centre_precision: str
    coarse: bool  # whether the first and the latest tokens are read from a copy
    fine: bool  # whether this is that copy
    k: Side
    v: Side
