"""The operations that models are made of. Each takes and gives rows of float32, one for each token.

`backends/reference/ops.py` defines what a family can trace. The passes in `graph/` add the rest.
"""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from octavo.spec.weights import Weight


class Activation(Enum):
    SILU = "silu"
    GELU = "gelu"
    GELU_TANH = "gelu_tanh"
    RELU = "relu"


class LayerSpec(NamedTuple):
    """A layer's attention."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float  # on q·k
    window: int | None = None  # the tokens that a query sees, with its own
    softcap: float | None = None  # on the scores

    @property
    def sections(self) -> tuple[int, int, int]:
        """The widths of Q, K and V."""
        kv = self.kv_heads * self.head_size
        return self.heads * self.head_size, kv, kv

    def shard(self, ranks: int) -> "LayerSpec":
        return self._replace(heads=self.heads // ranks, kv_heads=max(self.kv_heads // ranks, 1))


@dataclass(frozen=True)
class Embed:
    """Looks up each token or, in a table of positions, its position."""

    weight: Weight


@dataclass(frozen=True)
class Norm:
    """RMS norm or, with a bias, layer norm, of each `weight.rows` columns apart.

    If ranks share a row, a second input has its mean square.
    """

    weight: Weight
    bias: Weight | None
    epsilon: float


@dataclass(frozen=True)
class Activate:
    function: Activation
    gated: bool  # the first half goes through the function, and multiplies the second


@dataclass(frozen=True)
class Matmul:
    """Fused, it may end in an activation, or add to a second input in place.

    If ranks share the weight's columns, only the first adds the bias and that input.
    """

    weight: Weight
    bias: Weight | None
    activation: Activate | None = None


@dataclass(frozen=True)
class Rope:
    """In each head, pair i of channels rotates by position * frequencies[i], and grows by `scale`.

    The pairs are neighbours if `interleaved`, and else `len(frequencies)` apart. Channels past
    the pairs stay as they are.
    """

    head_size: int
    frequencies: tuple[float, ...]
    scale: float = 1.0
    interleaved: bool = False


@dataclass(frozen=True)
class Attention:
    """Takes Q, K and V side by side, writes K and V to the layer's cache, and attends to it.

    Fused, it first applies QK-norm to each head, and then RoPE.
    """

    spec: LayerSpec
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    rope: Rope | None = None

    @property
    def norm_weights(self) -> list[Weight | None]:
        return [each.weight if each else None for each in (self.q_norm, self.k_norm)]


@dataclass(frozen=True)
class Add:
    pass


@dataclass(frozen=True)
class Mul:
    pass


@dataclass(frozen=True)
class Scale:
    factor: float


@dataclass(frozen=True)
class ScaleByPosition:
    """By 1 + beta * ln(1 + position // period)."""

    beta: float
    period: int


@dataclass(frozen=True)
class Softcap:
    """cap * tanh(x / cap)"""

    cap: float


@dataclass(frozen=True)
class Slice:
    """One of the sections of a row."""

    sections: tuple[int, ...]
    index: int

    @property
    def columns(self) -> slice:
        return slice(sum(self.sections[: self.index]), sum(self.sections[: self.index + 1]))


@dataclass(frozen=True)
class Concat:
    pass


@dataclass(frozen=True)
class MeanSquare:
    share: float  # of the whole row that this rank has


@dataclass(frozen=True)
class AllReduce:
    """Sums over the tensor group, in place."""


@dataclass(frozen=True)
class AllGather:
    """Joins the tensor group's columns, and cuts off their padding."""


@dataclass(frozen=True)
class Receive:
    """The residual stream from the stage before."""


@dataclass(frozen=True)
class Select:
    """Keeps the rows whose logits are wanted."""


@dataclass(frozen=True)
class Convert:
    """The same values, in the other of a back end's two layouts."""


Op = (
    Embed
    | Norm
    | Activate
    | Matmul
    | Rope
    | Attention
    | Add
    | Mul
    | Scale
    | ScaleByPosition
    | Softcap
    | Slice
    | Concat
    | MeanSquare
    | AllReduce
    | AllGather
    | Receive
    | Select
    | Convert
)
NEED_EVERY_ROW = (Embed, Rope, Attention, ScaleByPosition, Receive)  # they read the batch


def weights_of(op: Op) -> list[Weight]:
    match op:
        case Embed(weight):
            return [weight]
        case Norm(weight, bias) | Matmul(weight, bias):
            return [weight, bias] if bias else [weight]
        case Attention():
            return list(filter(None, op.norm_weights))
    return []


def width_of(op: Op, inputs: list[int]) -> int:
    """Of what a family can trace."""
    match op:
        case Embed(weight):
            return weight.columns or 0
        case Matmul(weight):
            return weight.rows
        case Activate(gated=True):
            return inputs[0] // 2
        case Attention(spec):
            return spec.sections[0]
        case Slice(sections, index):
            return sections[index]
        case Concat():
            return sum(inputs)
    return inputs[0]
