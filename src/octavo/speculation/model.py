"""Drafts with a second model, or with a model's own MTP head, on a back end and cache of its own.

Only known tokens count as computed. Guesses go into the blocks after them and into a second slot
for recurrent states, so there is nothing to roll back.
"""

import math
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from octavo.kv_cache.manager import KVCacheManager, Tables, held
from octavo.scheduling.scheduler import Work
from octavo.scheduling.sequence import Sequence
from octavo.spec.batch import Backend, Batch, LogitsRequest, SamplerOutput, Segment, StateSlots
from octavo.spec.plan import Plan
from octavo.speculation.draft import Draft, Guess

_NEXT = "model"  # the kind of a guess that has not been made yet
_PRIOR = 0.7
_LEVELS = 8  # of the model's confidence
_SMOOTHING = 0.1


@dataclass
class _Context:
    tables: Tables
    slots: int  # the first of its two
    first: int = 0  # the position in the sequence of its position 0
    computed: int = 0
    hidden: list[Any] = field(default_factory=list)  # for MTP: the rows of the tokens after those


class DraftModel:
    def __init__(self, plan: Plan, backend: Backend, target: Plan) -> None:
        self.price = 0.0  # of a second, in tokens
        self._plan, self._backend, self._vocab_size = plan, backend, target.config.vocab_size
        # Block hashes are the sequences' own, and stand for keys and values of tokens alone.
        self._hits = plan.prefix_caching and not (plan.states or plan.encodes)
        self._hits &= plan.block_size == target.block_size
        self._seconds = 0.0  # of a step
        self.reset()

    def reset(self) -> None:
        self._cache = KVCacheManager(self._plan)
        self._contexts: dict[Sequence, _Context] = {}
        self._slots = list(range(0, 2 * self._plan.max_num_seqs, 2))

    def observe(self, step: list[Work], segments: list[Segment], hidden: Any) -> None:
        """Gives an MTP head the target's hidden states, each of which goes with the next token."""
        for (sequence, *_), (start, length, _) in zip(step, segments, strict=True):
            own, hidden = hidden[:length][: len(sequence.tokens) - 1 - start], hidden[length:]
            if not sequence.block_tables:
                continue
            context = self._contexts.get(sequence)
            end = context.first + context.computed + len(context.hidden) - 1 if context else -1
            if not 0 <= end - start <= len(own):  # after a prefix hit, or a pause
                self.finish(sequence)
                context, end = self._open(sequence, start + 1), start
            if context:
                context.hidden.extend(own[end - start :])

    def propose(self, drafts: list[Draft]) -> None:
        cost = self._seconds * self.price / max(len(drafts), 1)

        def pays(draft: Draft, chance: float) -> bool:
            return chance * draft.odds.chance(_NEXT, _PRIOR) > draft.floor + cost

        wanted = {each.sequence: each for each in drafts if pays(each, 1) and not _sure(each)}
        if not wanted:
            self._seconds *= 0.99  # so that a slow spell does not end drafting for good
        going = self._catch_up(wanted)
        for draft, *_ in going:
            draft.clear()
        while going := [
            (draft, hidden)
            for draft, output, hidden in going
            if self._take(draft, output) and pays(draft, draft.chance) and self._grow(draft)
        ]:
            began = time.monotonic()
            going = self._run([(d.sequence, d.tokens[-1:], [row], d) for d, row in going])
            seconds = min(time.monotonic() - began, 2 * self._seconds or math.inf)
            self._seconds += (seconds - self._seconds) * (_SMOOTHING if self._seconds else 1)

    def finish(self, sequence: Sequence) -> None:
        if context := self._contexts.pop(sequence, None):
            self._cache.free(context.tables, keep=self._hits)
            self._slots.append(context.slots)

    def forget(self) -> None:
        self._cache.pool.forget()

    def _open(self, sequence: Sequence, first: int = 0) -> _Context | None:
        for other in [each for each in self._contexts if not each.block_tables]:  # preempted
            self.finish(other)
        if not self._slots:
            return None
        size = self._plan.block_size
        blocks = range((len(sequence.tokens) - 1) // size * (self._hits and sequence.shares))
        tables, _ = self._cache.find_prefix(sequence.block_hash(at, size) for at in blocks)
        self._cache.pool.share(held(tables))
        context = _Context(tables, self._slots.pop(), first, len(tables[0]) * size)
        return self._contexts.setdefault(sequence, context)

    def _catch_up(self, wanted: dict[Sequence, Draft]) -> list[Any]:
        """Runs the known tokens, a step's worth at most. A long prompt takes several calls."""
        if not self._plan.encodes:
            for sequence in wanted.keys() - self._contexts.keys():
                self._open(sequence)
        budget, work = self._plan.max_num_batched_tokens, []
        behind = {s: len(s.tokens) - c.first - c.computed for s, c in self._contexts.items()}
        for sequence in sorted(behind, key=behind.__getitem__):
            if not (context := self._contexts.get(sequence)):
                continue
            ready = len(context.hidden) if self._plan.encodes else behind[sequence]
            count = min(ready, budget) * (self._plan.encodes or sequence in wanted)
            if context.computed + count > self._room(context):
                self.finish(sequence)
            elif count:
                self._cache.grow(context.tables, context.computed + count)
                start, budget = context.first + context.computed, budget - count
                draft = wanted.get(sequence) if count == behind[sequence] else None
                work.append((sequence, sequence.tokens[start : start + count], None, draft))
        return self._run(work) if work else []

    def _run(self, work: list[Any]) -> list[Any]:
        """Takes sequences with tokens, the hidden rows if those are guesses, and any draft that
        wants the next. Gives those drafts, each with that token and its hidden row."""
        batch, plan, inputs = Batch(), self._plan, []
        for sequence, tokens, hidden, draft in work:
            context = self._contexts[sequence]
            start, known = context.computed, context.slots
            if hidden:
                start += len(draft.tokens) - 1
                slots = StateSlots(known + (len(draft.tokens) > 1), known + 1)
            else:
                slots, hidden = StateSlots(known, known), context.hidden[: len(tokens)]
                del context.hidden[: len(tokens)]
                context.computed += len(tokens)
            batch.tokens += (token if token < plan.config.vocab_size else 0 for token in tokens)
            batch.segments.append(Segment(start, len(tokens), context.tables))
            batch.states += [slots] * bool(plan.states)
            inputs += hidden
            if draft:
                batch.logits_requests.append(self._request(draft, len(batch.tokens) - 1))
        if plan.encodes:
            batch.inputs = np.array(inputs, np.float32).tobytes()
            batch.hidden_rows = [each.row for each in batch.logits_requests]
            outputs, rows = self._backend.encode(batch)()
        else:
            outputs = rows = self._backend.submit(batch)()
        for (sequence, *_), segment in zip(work, batch.segments, strict=True):
            self._commit(sequence, segment.start)
        return list(zip(filter(None, (each[3] for each in work)), outputs, rows, strict=True))

    def _request(self, draft: Draft, row: int) -> LogitsRequest:
        metadata = draft.metadata()
        if self._plan.config.vocab_size != self._vocab_size:  # one of them is padded further
            metadata = metadata._replace(allowed=None, bias=(), penalties=None, top_k=0)
        return LogitsRequest(row, metadata, logprobs=0)

    def _commit(self, sequence: Sequence, start: int) -> None:
        context, size = self._contexts[sequence], self._plan.block_size
        if shares := self._hits and sequence.shares:
            for index in range(start // size, context.computed // size):
                self._cache.publish(context.tables, index, sequence.block_hash(index, size))
        self._cache.trim(context.tables, context.computed, shares, ())

    def _take(self, draft: Draft, output: SamplerOutput) -> bool:
        if not 0 <= output.token < self._vocab_size:
            return False
        level = min(int(math.exp(output.logprob) * _LEVELS), _LEVELS - 1)
        guess = Guess(output.token, level, (level + 2) / (_LEVELS + 2), family=_NEXT)
        return draft.add(guess) and draft.open

    def _grow(self, draft: Draft) -> bool:
        context = self._contexts[draft.sequence]
        length = context.computed + len(draft.tokens)
        if fits := length <= self._room(context):
            self._cache.grow(context.tables, length)
        return fits

    def _room(self, context: _Context) -> int:
        return min(self._cache.room(context.tables), self._plan.max_model_len)


def _sure(draft: Draft) -> bool:
    """Whether the guesses that it has for free are as good."""
    usual = draft.odds.chance(_NEXT, _PRIOR)
    return bool(draft.tokens) and draft.odds.chance(*draft.guesses[0][1:3]) >= usual
