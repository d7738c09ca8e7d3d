"""One process's share of a model, and its links to the others."""

from dataclasses import dataclass
from typing import Any, Protocol

from octavo.spec.config import ModelConfig
from octavo.spec.plan import Plan


class Links(Protocol):
    """Arrays are contiguous [rows, width]: NumPy's float32 on a CPU, and torch's on a GPU."""

    def reduce(self, x: Any) -> None:
        """Replaces `x` by its sum over the tensor group, with the same bits on every rank."""

    def gather(self, x: Any, out: Any) -> None:
        """Fills out[i] with the `x` of the tensor group's rank i."""

    def send(self, x: Any) -> None:
        """To the same rank of the next stage. `x` may change once this returns."""

    def receive(self, x: Any) -> None:
        """From the same rank of the stage before."""


@dataclass(frozen=True)
class Rank:
    config: ModelConfig  # with this rank's heads, MLP and vocabulary; zeros pad uneven shares
    layers: range
    kv_heads: range  # which of the model's it holds
    tensor: int = 0  # its place in its tensor group
    links: Links | None = None  # None if it is alone
    gpu: int = 0  # among those that the process sees

    @classmethod
    def whole(cls, plan: Plan) -> "Rank":
        return cls(plan.config, range(plan.config.layers), range(plan.config.kv_heads))

    @property
    def first(self) -> bool:
        return self.layers.start == 0

    @property
    def last(self) -> bool:
        """Only the last stage has logits. The others give no item for a pick."""
        return self.layers.stop == self.config.layers
