"""One process's share of a model, and its communicator."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

from octavo.spec.plan import Plan


class Communicator(Protocol):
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
    layers: range
    first: bool = True
    last: bool = True  # only the last stage has logits, and the others give no sampler output
    tensor: int = 0  # its place in its tensor group
    communicator: Communicator | None = None  # None if it is alone
    gpu: int = 0  # among those that the process sees

    @classmethod
    def whole(cls, plan: Plan) -> "Rank":
        return cls(range(plan.config.layers))

    @classmethod
    def of(
        cls, plan: Plan, index: int, communicator: Communicator | None = None, gpu: int = 0
    ) -> "Rank":
        """Ranks are numbered stage by stage."""
        stage, tensor = divmod(index, plan.tensor_parallel)
        layers = stage_layers(plan.config.layers, plan.pipeline_parallel)[stage]
        last = stage == plan.pipeline_parallel - 1
        return cls(layers, stage == 0, last, tensor, communicator, gpu)


def stage_layers(layers: int, stages: int) -> list[range]:
    """Spare layers go to the stages before the last, which has the head."""
    least, spare = divmod(layers, stages)
    depths = [least + (stages - 1 - spare <= stage < stages - 1) for stage in range(stages)]
    return [range(end - depth, end) for depth, end in zip(depths, accumulate(depths), strict=True)]
