"""The contract between models and back ends: a table of weights and a few fused operations."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from octavo.spec.config import Activation, ModelConfig
from octavo.spec.config import WeightFormat as WeightFormat

Tensor = Any  # the back end's own; models only pass it on
Weights = Mapping[str, Tensor]


class Part(NamedTuple):
    """A tensor in the checkpoint."""

    source: str
    rows: int


class Split(Enum):
    """How tensor-parallel ranks share a weight."""

    ROWS = auto()  # of each half, if it is gated
    COLUMNS = auto()
    HEADS = auto()  # the rows of Q, of K and of V, by whole heads


class Quantized(NamedTuple):
    """Rows of a quantized matrix, as NumPy arrays. A weight is (code - zero) * scale."""

    codes: Any  # [rows, columns]: int8, from -8 to 7 for INT4, or float8_e4m3fn
    scales: Any  # [rows, groups], of the format's type
    zeros: Any = None  # [rows, groups] of int8, if the format has zero points
    order: Any = None  # [columns] of int32, if it is reordered: column j takes input order[j]


@dataclass(frozen=True)
class Weight:
    """A matrix [outputs, inputs], quantized or in the model's dtype, or a float32 vector."""

    name: str
    parts: tuple[Part, ...]  # stacked along the rows
    columns: int | None = None  # None for a vector
    layer: int | None = None  # None outside the layers
    transposed: bool = False  # the checkpoint holds [inputs, outputs]
    gated: bool = False  # the first half of the rows gates the second
    split: Split | None = None  # None if each rank holds all of it
    format: WeightFormat | None = None

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    def bias(self, parts: tuple[Part, ...]) -> "Weight":
        """The vector that goes with it. One that is added to the ranks' sum stays whole."""
        split = None if self.split is Split.COLUMNS else self.split
        return Weight(f"{self.name}_bias", parts, layer=self.layer, gated=self.gated, split=split)


class ReadWeight(Protocol):
    def __call__(self, weight: Weight, start: int, stop: int) -> Any:
        """Some rows of a weight, as `Quantized` if it has a format, else as a NumPy array of any
        floating type."""


class Ops(Protocol):
    """One step's operations, on a row for each token.

    A back end may reuse buffers: a result holds until the same operation is called again, and
    `project` consumes its residual. Among tensor-parallel ranks `embed` and `project` reduce, and
    `logits` gathers.
    """

    def embed(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        """Looks the step's tokens up in one table and adds their positions from another."""

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """RMS norm or, with a bias, layer norm. Only a matmul may take the result."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor: ...

    def attend(
        self,
        qkv: Tensor,
        cache: Tensor,
        scale: float,
        window: int | None = None,
        q_norm: Tensor | None = None,
        k_norm: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Applies QK-norm and RoPE, writes K and V to the layer's cache, and attends to it.

        Returns the heads' outputs, which only a matmul may take, and the cache.
        """

    def expand(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, gated: bool
    ) -> Tensor:
        """A matmul and its activation. Only a matmul may take the result."""

    def project(self, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor) -> Tensor:
        """A matmul, added to the residual stream."""

    def select(self, x: Tensor) -> Tensor:
        """Keeps the rows whose logits are wanted."""

    def logits(self, x: Tensor, weight: Tensor) -> Tensor: ...


class StageOps(Ops, Protocol):
    """The operations of a back end that can be a stage of a pipeline."""

    def receive(self) -> Tensor:
        """The residual stream from the stage before."""

    def send(self, x: Tensor) -> None:
        """Hands the residual stream to the next stage."""


class Family(Protocol):
    """What each module in `octavo.models` provides."""

    PREFIX: str  # that a checkpoint's tensor names may start with

    def weights(self, config: ModelConfig) -> list[Weight]: ...

    def embed(self, ops: Ops, w: Weights) -> Tensor: ...

    def layer(
        self, ops: Ops, config: ModelConfig, index: int, w: Weights, x: Tensor, cache: Tensor
    ) -> tuple[Tensor, Tensor]: ...

    def head(self, ops: Ops, w: Weights, x: Tensor) -> Tensor: ...
