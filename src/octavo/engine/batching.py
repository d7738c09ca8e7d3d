"""Turns a scheduled step into a back end's batch."""

from collections.abc import Mapping

from octavo.engine.sampling_state import SamplingState
from octavo.scheduling.scheduler import Scheduler, Work
from octavo.scheduling.sequence import Sequence
from octavo.spec.batch import Batch, LogitsRequest, Segment


def make_batch(step: list[Work], scheduler: Scheduler) -> Batch:
    """With no requests for logits yet."""
    batch = Batch()
    for sequence, start, stop in step:
        first, known = len(batch.tokens), len(sequence.tokens)
        if stop > known:
            batch.carried.append((first, sequence.logits_index))
            batch.tokens.append(0)
        else:
            batch.tokens += sequence.tokens[start:stop]
        if stop == known:
            batch.tokens += sequence.draft
        batch.segments.append(Segment(start, len(batch.tokens) - first, sequence.block_tables))
    if states := scheduler.states:
        batch.states = [states.slots(*each) for each in step]
    if any(each.sequence.request.adapter for each in step):
        batch.adapters = [scheduler.adapters.slot(each.sequence.request.adapter) for each in step]
    return batch


def request_logits(
    batch: Batch, step: list[Work], states: Mapping[str, SamplingState], vocab_size: int
) -> list[Sequence]:
    """Asks to score prompts, and to draw after each last token and each guess. Returns the owner
    of each request."""

    def top(count: int | None) -> int | None:
        return count if count is None or 0 <= count < vocab_size else vocab_size

    rows, wanted = 0, batch.logits_requests
    owners: list[Sequence] = []
    for (sequence, start, stop), segment in zip(step, batch.segments, strict=True):
        request, tokens = sequence.request, sequence.tokens
        offset = rows - start  # from a position to its row
        rows += segment.length
        if sequence.scoring:
            positions = range(sequence.scored, min(stop, len(request.prompt) - 1))
            count = top(request.params.prompt_logprobs)
            wanted += (LogitsRequest(offset + at, tokens[at + 1], count) for at in positions)
            owners += [sequence] * len(positions)
            sequence.scored += len(positions)
        if stop >= len(tokens):
            sequence.logits_index = len(wanted)
            count = top(-1 if request.logprob_token_ids else request.params.logprobs)
            for guesses in range(len(sequence.draft) + 1):
                metadata = states[request.id].metadata(sequence, stop + guesses, guesses)
                wanted.append(LogitsRequest(offset + stop - 1 + guesses, metadata, count))
                owners.append(sequence)
    return owners
