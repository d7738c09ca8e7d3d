"""One process's share of a model, and its communicator."""

from dataclasses import dataclass
from itertools import accumulate, takewhile
from typing import Any, Protocol

from octavo.spec.config import ModelConfig
from octavo.spec.model import Weight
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
    config: ModelConfig  # with this rank's heads, MLP and vocabulary; zeros pad uneven shares
    layers: range
    kv_heads: range  # which of the model's it holds
    tensor: int = 0  # its place in its tensor group
    communicator: Communicator | None = None  # None if it is alone
    gpu: int = 0  # among those that the process sees

    @classmethod
    def whole(cls, plan: Plan) -> "Rank":
        return cls(plan.config, range(plan.config.layers), range(plan.config.kv_heads))

    @classmethod
    def of(
        cls, plan: Plan, index: int, communicator: Communicator | None = None, gpu: int = 0
    ) -> "Rank":
        """Ranks are numbered stage by stage."""
        config, width = plan.config, plan.tensor_parallel
        stage, tensor = divmod(index, width)
        shard = config.shard(width) if width > 1 else config
        head = tensor * config.kv_heads // width
        layers = stage_layers(config.layers, plan.pipeline_parallel)[stage]
        return cls(shard, layers, range(head, head + shard.kv_heads), tensor, communicator, gpu)

    @property
    def first(self) -> bool:
        return self.layers.start == 0

    @property
    def last(self) -> bool:
        """Only the last stage has logits. The others give no sampler output."""
        return self.layers.stop == self.config.layers


def stage_layers(layers: int, stages: int) -> list[range]:
    """Spare layers go to the stages before the last, which has the head."""
    least, spare = divmod(layers, stages)
    depths = [least + (stages - 1 - spare <= stage < stages - 1) for stage in range(stages)]
    return [range(end - depth, end) for depth, end in zip(depths, accumulate(depths), strict=True)]


def stage_table(table: list[Weight], config: ModelConfig, layers: range) -> list[Weight]:
    """The weights that the stage with these layers holds."""
    first, last = layers.start == 0, layers.stop == config.layers
    before = list(takewhile(lambda weight: weight.layer is None, table))
    rest = [w for w in table[len(before) :] if (last if w.layer is None else w.layer in layers)]
    return (before if first else before[:1] if last and config.tied else []) + rest
