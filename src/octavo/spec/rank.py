"""One process's share of a model, and its communicator."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Protocol

from octavo.spec.config import ModelConfig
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
        layers = stage_layers(plan.config, plan.pipeline_parallel)[stage]
        last = stage == plan.pipeline_parallel - 1
        return cls(layers, stage == 0, last, tensor, communicator, gpu)


def stage_layers(config: ModelConfig, stages: int) -> list[range]:
    """Spare layers go to the stages before the last, which has the head."""
    least, spare = divmod(config.layers, stages)
    depths = [least + (stage >= stages - 1 - spare) for stage in range(stages - 1)]
    slack = config.most_stages - stages
    starts = [min(each, stage + slack) for stage, each in enumerate(accumulate(depths, initial=0))]
    return [range(*each) for each in pairwise([*starts, config.layers])]
