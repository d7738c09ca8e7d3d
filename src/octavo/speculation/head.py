"""Drafts with a model's own MTP head, which reads each token with the hidden state before it."""

from typing import Any

from octavo.scheduling.scheduler import Work
from octavo.scheduling.sequence import Sequence
from octavo.spec.batch import Batch, Segment
from octavo.speculation.draft import Draft
from octavo.speculation.model import Context, DraftModel, Drawn


class MtpHead(DraftModel):
    """The target's hidden states are not kept, so the head keeps up with every sequence."""

    def observe(self, step: list[Work], segments: list[Segment], hidden: Any) -> None:
        """Takes the rows of a target's step, once its tokens are known."""
        for (sequence, *_), (start, length, _) in zip(step, segments, strict=True):
            rows, hidden = hidden[:length], hidden[length:]
            if not sequence.block_tables:  # finished, or preempted
                continue
            rows = rows[: len(sequence.tokens) - 1 - start]  # without those of rejected guesses
            context = self._contexts.get(sequence)
            end = context.first + context.computed + len(context.hidden) - 1 if context else -1
            if not 0 <= end - start <= len(rows):  # a gap: after a prefix hit, or a time of load
                self.finish(sequence)
                context, end = self._open(sequence, first=start + 1), start
            if context:
                context.hidden += (row.tobytes() for row in rows[end - start :])

    def _ready(self, wanted: dict[Sequence, Draft]) -> list[tuple[Context, int]]:
        return [(each, len(each.hidden)) for each in self._contexts.values()]

    def _execute(self, batch: Batch) -> list[Drawn]:
        batch.hidden_rows = [each.row for each in batch.logits_requests]
        outputs, hidden = self._backend.encode(batch)()
        return [Drawn(each, row.tobytes()) for each, row in zip(outputs, hidden, strict=True)]
