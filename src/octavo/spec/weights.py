"""A model's weights: where a checkpoint has each, how ranks share it, and how it is kept."""

import re
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from octavo.spec.formats import Encoding

Tensor = Any  # a back end's own
FUSED_EXPERTS = re.compile(r"(.*\.experts\.(?:gate_up|up|down)_proj)[._]?(.*)")  # module, suffix


@dataclass(frozen=True)
class WeightFormat:
    """How a quantized matrix is kept. `backends/reference/weights.py` defines it."""

    codes: Encoding  # INT4, INT8, E4M3 or E2M1
    group: int  # columns that share a scale in each row; the last group may be short
    scales: Encoding  # FLOAT16, BFLOAT16, FLOAT32 or, for NVFP4, E4M3
    zero_points: bool = False  # only with integer codes
    reordered: bool = False
    activations: bool = False  # its checkpoint rounds the inputs to the same kind of code

    def groups(self, columns: int) -> int:
        return -(-columns // self.group)

    @property
    def row_factors(self) -> bool:
        """Eight bits have too little range for scales, so each row has a float32 factor too."""
        return self.scales is Encoding.E4M3


class Packing(Enum):
    """How a checkpoint lays a quantized matrix out. `checkpoint/matrices.py` reads each."""

    AT_LOAD = auto()  # not at all: it is quantized as it is read
    GPTQ = auto()  # with each zero point less one
    GPTQ_V2 = auto()
    AWQ = auto()
    WORDS = auto()  # compressed-tensors' pack-quantized
    BYTES = auto()  # a code in each byte, in the shape of the matrix
    NIBBLES = auto()  # two 4-bit floats in each byte


class Storage(NamedTuple):
    """A quantized matrix as its checkpoint has it."""

    packing: Packing
    format: WeightFormat
    block_rows: int = 1  # rows that share their scales


@dataclass(frozen=True)
class Quantization:
    """The matrices that are quantized, by the `source` of a part."""

    method: str
    storage: dict[str, Storage] = field(hash=False, repr=False)
    formats: dict[str, WeightFormat] = field(hash=False, repr=False)  # by `Part.key` of the first
    mlp_unit: int = 1  # a rank's share of the MLP is a multiple of it, so that no group is cut
    notes: tuple[str, ...] = ()  # for the log

    @property
    def at_load(self) -> bool:
        return any(each.packing is Packing.AT_LOAD for each in self.storage.values())


class Quantized(NamedTuple):
    """Rows of a quantized matrix, as NumPy arrays. A weight is (code - zero) * scale * factor."""

    codes: Any  # [rows, columns]: int8, from -8 to 7 for INT4; float8_e4m3fn; or float4_e2m1fn
    scales: Any  # [rows, groups], of the format's type
    zeros: Any = None  # [rows, groups] of int8, if the format has zero points
    order: Any = None  # [columns] of int32, if it is reordered: column j takes input order[j]
    factors: Any = None  # [rows, 1] of float32, if the format has them


class Cut(NamedTuple):
    """One section of a tensor's rows. The sections may repeat, as they do head by head."""

    sizes: tuple[int, ...]  # of each section, in one repeat
    section: int
    repeats: int = 1

    @property
    def whole(self) -> int:
        return self.repeats * sum(self.sizes)

    def place(self, rows: Any) -> Any:
        """Where the section's rows are in the tensor."""
        repeat, row = divmod(rows, self.sizes[self.section])
        return repeat * sum(self.sizes) + sum(self.sizes[: self.section]) + row


class Part(NamedTuple):
    """A tensor in the checkpoint, or a cut of one."""

    source: str  # with {} in the place of an expert's number
    rows: int
    aliases: tuple[str, ...] = ()  # other names that it may be stored under
    cut: Cut | None = None

    @property
    def key(self) -> str:
        return f"{self.source}[{self.cut.section}]" if self.cut else self.source


class Role(Enum):
    TOKENS = auto()
    LAYER_TOKENS = auto()  # a second table, with a share for each layer
    POSITIONS = auto()
    TOKEN_TYPES = auto()  # which text of a pair a token is in
    HEAD = auto()
    QKV = auto()  # or any other matrix that gives heads
    GATES = auto()  # of a recurrence; as small and sensitive as a router
    LATENT = auto()  # of a `HeadMatmul`; never kept quantized, since one is read transposed
    OUT = auto()  # takes the heads
    UP = auto()  # widens in an MLP
    DOWN = auto()  # narrows again
    ROUTER = auto()  # small, and too sensitive to be quantized at load
    LINEAR = auto()  # any other matrix
    NORM = auto()  # or any other vector that multiplies
    BIAS = auto()


class Split(Enum):
    """How tensor-parallel ranks share a weight."""

    ROWS = auto()  # of each section, equally; zeros pad the shares
    HEADS = auto()  # of each section, by whole heads; ranks copy those that are too few
    COLUMNS = auto()


@dataclass(frozen=True)
class Weight:
    """A matrix [outputs, inputs], quantized or in the model's dtype, or a float32 vector."""

    name: str  # no other in its layer has it
    parts: tuple[Part, ...]  # stacked along the rows. With none, a vector is all `offset`.
    columns: int | None = None  # None for a vector
    layer: int | None = None  # None outside the layers
    role: Role = Role.LINEAR
    split: Split | None = None  # None if each rank holds all of it
    sections: tuple[int, ...] = ()  # of its rows, such as Q, K and V; by default the parts
    head_size: int | tuple[int, ...] = 1  # in all sections, or in each
    taps: int = 0  # if it is a convolution's: a vector of so many for each channel in turn
    transposed: bool = False  # the checkpoint holds [inputs, outputs]
    offset: float = 0.0  # added to what the checkpoint holds
    format: WeightFormat | None = None
    experts: int = 0  # if it is a stack, with such a matrix or vector for each expert
    expert: int = 0  # the one that is to be read

    def __post_init__(self) -> None:
        if not self.sections:
            object.__setattr__(self, "sections", tuple(part.rows for part in self.parts))

    @property
    def key(self) -> tuple[int | None, str]:
        return self.layer, self.name

    @property
    def rows(self) -> int:
        return sum(self.sections)

    @property
    def size(self) -> int:
        """The values that a checkpoint has of it, or of one expert if it is a stack."""
        return sum(part.rows for part in self.parts) * (self.columns or 1)

    @property
    def head_sizes(self) -> tuple[int, ...]:
        size = self.head_size
        return (size,) * len(self.sections) if isinstance(size, int) else size

    @property
    def heads(self) -> int:
        """In its first section."""
        return self.sections[0] // self.head_sizes[0]

    @property
    def depth(self) -> int:
        return self.experts or 1

    @property
    def members(self) -> list["Weight"]:
        """What a reader takes: each of a stack, or else the weight itself."""
        return [replace(self, expert=each) for each in range(self.depth)]

    def tensor(self, part: Part) -> str:
        """The name in the checkpoint."""
        return part.source.format(self.expert)


def fused_module(stack: Weight) -> str:
    """Where a checkpoint has all the experts' matrices in one tensor."""
    experts, own = stack.parts[0].source.split("{}.")
    return experts + ("gate_up_proj" if stack.parts[1:] else own.partition(".")[0])


def fused_suffix(suffix: str) -> str:
    """What the suffix of a fused tensor is in a module of its own."""
    if suffix.startswith("scale"):
        return f"weight_{suffix.removesuffix('s')}"
    return {"": "weight", "blocks": "weight_packed"}.get(suffix, suffix)


class ReadWeight(Protocol):
    def __call__(self, weight: Weight, start: int, stop: int) -> Any:
        """Some rows of a weight, as `Quantized` if it has a format, else as a NumPy array of any
        floating type."""
