"""Small steps, recorded once for each bucket of sizes and then replayed."""

from collections.abc import Callable

import torch

from octavo.backends.gpu import layout
from octavo.backends.gpu.ops import Model
from octavo.backends.gpu.packing import Bucket, Packer
from octavo.backends.gpu.runtime import ALIGNMENT, Capture
from octavo.spec.batch import NULL_BLOCK, Batch, Segment
from octavo.spec.plan import Plan
from octavo.spec.weights import Tensor

_PREFILLS = 16  # each makes room for programs that mostly stay empty
_TEXTS = 64  # the same for a pooling model, which has nothing else


def buckets(plan: Plan) -> list[Bucket]:
    """In order. Small steps of decodes have their own, where an empty launch would show."""

    def sizes(usual: list[int], most: int) -> list[int]:
        return [*(each for each in usual if each < most), most]

    tokens, most = plan.max_num_batched_tokens, layout.decode_rows(plan)
    most, prefills = (most, _PREFILLS) if plan.config.graph.head else (1, _TEXTS)
    decodes = sizes([1, 2, 4, 8, *range(16, 128, 16), *range(128, 256, 32)], min(most, 256))
    usual = [16, *range(32, 512, 32), *range(512, 1024, 64), *range(1024, tokens, 256)]
    mixed = sizes(usual, layout.graph_rows(tokens, most))
    return sorted(
        [Bucket(rows, 0) for rows in decodes]
        + [Bucket(rows, min(rows // 2, plan.max_num_seqs, prefills)) for rows in mixed if rows > 1]
    )


class Graphs:
    """All read their step from one buffer, in which a bucket's arrays always lie the same."""

    def __init__(self, model: Model, packer: Packer, capture: Capture) -> None:
        plan, runtime, groups = model.plan, model.runtime, len(model.plan.groups)
        self._model, self._packer, self._capture = model, packer, capture
        self.buckets = buckets(plan)
        self._blank = Batch([0], [Segment(0, 1, [[NULL_BLOCK]] * groups)])
        largest = self.buckets[-1]
        size = sum(each.nbytes + ALIGNMENT for each in packer.pack(self._blank, largest).arrays)
        entries = -(-plan.max_model_len // plan.block_size)
        size += 4 * min(largest.rows, plan.max_num_seqs) * groups * entries
        self._inputs = runtime.empty(size, dtype=torch.uint8)
        self._incoming = None
        if not model.rank.first:
            self._incoming = runtime.empty(largest.rows, model.graph.nodes[0].width).zero_()
        self._recordings: dict[Bucket, tuple[Callable[[], None], Tensor]] = {}

    def record(self, bucket: Bucket) -> None:
        self._recordings[bucket] = self._capture(self._work(self._blank, bucket))

    def bucket(self, batch: Batch) -> Bucket | None:
        plan, selected = self._model.plan, len(batch.logits_requests) + len(batch.hidden_rows)
        if len(batch.segments) > plan.max_num_seqs:
            return None
        rows = max(len(batch.tokens), -(-selected // self._packer.selections))
        prefills = sum(each.length > 1 + plan.draft_tokens for each in batch.segments)
        return next((b for b in self.buckets if b.rows >= rows and b.prefills >= prefills), None)

    def replay(self, batch: Batch, bucket: Bucket, incoming: Tensor | None) -> Tensor:
        """As `Model.forward`, with rows of padding. The result holds until the next replay."""
        if self._incoming is not None and incoming is not None:
            self._incoming[: len(incoming)].copy_(incoming)
        self._model.runtime.stage(self._packer.pack(batch, bucket).arrays, self._inputs)
        replay, result = self._recordings[bucket]
        replay()
        return result

    def rerun(self, batch: Batch, bucket: Bucket) -> Tensor:
        """Does plainly what a replay stands for."""
        return self._work(batch, bucket)()

    def _work(self, batch: Batch, bucket: Bucket) -> Callable[[], Tensor]:
        step = self._packer.pack(batch, bucket).upload(self._model.runtime, self._inputs)
        incoming = None if self._incoming is None else self._incoming[: bucket.rows]
        return lambda: self._model.forward(step, incoming)
