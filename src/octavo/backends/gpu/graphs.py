"""Steps of decodes alone, recorded once for each bucket of sizes and then replayed."""

from bisect import bisect_left
from collections.abc import Callable

import torch

from octavo.backends.gpu import layout
from octavo.backends.gpu.ops import Model
from octavo.backends.gpu.packing import Packer, StepInputs
from octavo.backends.gpu.runtime import ALIGNMENT, Capture
from octavo.spec.batch import NULL_BLOCK, Batch, Segment
from octavo.spec.weights import Tensor


def buckets(seqs: int) -> list[int]:
    most = min(seqs, layout.MOST_GRAPH_ROWS)
    usual = (1, 2, 4, 8, *range(16, 128, 16), *range(128, most, 32))
    return [*(each for each in usual if each < most), most]


class Graphs:
    """All read their step from one buffer, in which a bucket's arrays always lie the same."""

    def __init__(self, model: Model, packer: Packer, capture: Capture) -> None:
        plan, runtime = model.plan, model.runtime
        self._model, self._packer = model, packer
        self.buckets = buckets(plan.max_num_seqs)
        groups = len(plan.groups)
        most, blank = self.buckets[-1], Batch([0], [Segment(0, 1, [[NULL_BLOCK]] * groups)])
        size = sum(each.nbytes + ALIGNMENT for each in packer.pack(blank, most).arrays)
        size += 4 * most * groups * -(-plan.max_model_len // plan.block_size)
        self._inputs = runtime.empty(size, dtype=torch.uint8)
        self._incoming = None
        if not model.rank.first:
            self._incoming = runtime.empty(most, model.graph.nodes[0].width).zero_()
        self._recordings = {}
        for bucket in reversed(self.buckets):  # the smaller then fit the memory of the larger
            self._recordings[bucket] = capture(self._work(blank, bucket))

    def bucket(self, batch: Batch) -> int | None:
        rows = len(batch.tokens)
        if rows > min(len(batch.segments), self.buckets[-1]) or len(batch.logits_requests) > rows:
            return None
        return self.buckets[bisect_left(self.buckets, rows)]

    def replay(self, batch: Batch, bucket: int, incoming: Tensor | None) -> Tensor:
        """As `Model.forward`, with rows of padding. The result holds until the next replay."""
        self._stage(batch, bucket, incoming)
        replay, result = self._recordings[bucket]
        replay()
        return result

    def rerun(self, batch: Batch, bucket: int) -> Tensor:
        """Does plainly what a replay stands for."""
        return self._work(batch, bucket)()

    def _stage(self, batch: Batch, bucket: int, incoming: Tensor | None) -> StepInputs:
        if self._incoming is not None and incoming is not None:
            self._incoming[: len(incoming)].copy_(incoming)
        return self._packer.pack(batch, bucket).upload(self._model.runtime, self._inputs)

    def _work(self, batch: Batch, bucket: int) -> Callable[[], Tensor]:
        step = self._stage(batch, bucket, None)
        incoming = None if self._incoming is None else self._incoming[:bucket]
        return lambda: self._model.forward(step, incoming)
