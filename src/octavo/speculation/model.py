"""Drafts with a second model, on a back end and a cache of its own.

Only known tokens count as computed. Guesses go into the blocks after them and into a second slot
for recurrent states, so there is nothing to roll back.
"""

import math
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from octavo.kv_cache.manager import KVCacheManager, Tables, held
from octavo.scheduling.sequence import Sequence
from octavo.spec.batch import Backend, Batch, LogitsRequest, SamplerOutput, Segment, StateSlots
from octavo.spec.plan import Plan
from octavo.speculation.draft import Draft, Guess

_NEXT = "model"  # the kind of a guess that has not been made yet
_PRIOR = 0.7
_LEVELS = 8  # of the model's confidence
_SMOOTHING = 0.1


@dataclass
class Context:
    """What the model holds of one sequence."""

    sequence: Sequence
    tables: Tables
    slot: int  # for the state after its known tokens. The next slot is for guesses.
    first: int  # the position in the sequence of its position 0
    computed: int
    hidden: list[bytes] = field(default_factory=list)  # an MTP head's input for each next token

    @property
    def behind(self) -> int:
        return len(self.sequence.tokens) - self.first - self.computed


class Drawn(NamedTuple):
    output: SamplerOutput
    hidden: bytes = b""  # what an MTP head goes on from


class _Input(NamedTuple):
    """A sequence's part in a step."""

    tokens: list[int]
    hidden: bytes
    segment: Segment
    slots: StateSlots
    draft: Draft | None  # that wants the token after those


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
        self._contexts: dict[Sequence, Context] = {}
        self._slots = list(range(0, 2 * self._plan.max_num_seqs, 2))

    def propose(self, drafts: list[Draft]) -> None:
        cost = self._seconds * self.price / max(len(drafts), 1)

        def pays(draft: Draft, chance: float) -> bool:
            return chance * draft.odds.chance(_NEXT, _PRIOR) > draft.floor + cost

        wanted = {each.sequence: each for each in drafts if pays(each, 1) and not _sure(each)}
        if not wanted:
            self._seconds *= 0.99  # so that a slow spell does not end drafting for good
        drawn = self._catch_up(wanted)
        while inputs := [
            self._guessed(draft, hidden)
            for draft, (output, hidden) in drawn.items()
            if self._take(draft, output) and pays(draft, draft.chance) and self._grow(draft)
        ]:
            began = time.monotonic()
            drawn = self._run(inputs)
            seconds = min(time.monotonic() - began, 2 * self._seconds or math.inf)
            self._seconds += (seconds - self._seconds) * (_SMOOTHING if self._seconds else 1)

    def finish(self, sequence: Sequence) -> None:
        if context := self._contexts.pop(sequence, None):
            self._cache.free(context.tables, keep=self._hits)
            self._slots.append(context.slot)

    def forget(self) -> None:
        self._cache.pool.forget()

    def _ready(self, wanted: dict[Sequence, Draft]) -> list[tuple[Context, int]]:
        """The contexts that are to catch up, each with the most tokens that it can run."""
        contexts = (self._contexts.get(each) or self._open(each) for each in wanted)
        return [(each, each.behind) for each in contexts if each]

    def _execute(self, batch: Batch) -> list[Drawn]:
        return list(map(Drawn, self._backend.submit(batch)()))

    def _open(self, sequence: Sequence, first: int = 0) -> Context | None:
        """None unless all its tokens fit, or it would catch up in vain again and again."""
        for other in [each for each in self._contexts if not each.block_tables]:  # preempted
            self.finish(other)
        cache, size, length = self._cache, self._plan.block_size, len(sequence.tokens) - first
        if not self._slots or length > self._plan.max_model_len:
            return None
        blocks = range((length - 1) // size if self._hits and sequence.shares else 0)
        tables, _ = cache.find_prefix(sequence.block_hash(at, size) for at in blocks)
        hits = held(tables)
        if cache.blocks_to_finish(tables, length) + cache.pool.count_unused(hits) > cache.pool.free:
            return None
        cache.pool.share(hits)
        context = Context(sequence, tables, self._slots.pop(), first, len(tables[0]) * size)
        self._contexts[sequence] = context
        return context

    def _catch_up(self, wanted: dict[Sequence, Draft]) -> dict[Draft, Drawn]:
        """Runs the known tokens, a step's worth at most. A long prompt takes several calls."""
        budget, inputs, starts = self._plan.max_num_batched_tokens, [], []
        for context, ready in sorted(self._ready(wanted), key=lambda each: each[0].behind):
            count = min(ready, budget)
            if not self._reach(context, context.computed + count):
                self.finish(context.sequence)
            elif count:
                budget -= count
                starts.append((context, context.computed))
                inputs.append(self._known(context, count, wanted.get(context.sequence)))
        drawn = self._run(inputs) if inputs else {}
        for context, start in starts:
            self._commit(context, start)
        return drawn

    def _known(self, context: Context, count: int, draft: Draft | None) -> _Input:
        start = context.first + context.computed
        segment = Segment(context.computed, count, context.tables)
        hidden, context.hidden = b"".join(context.hidden[:count]), context.hidden[count:]
        context.computed += count
        tokens = context.sequence.tokens[start : start + count]
        if draft := None if context.behind else draft:
            draft.clear()  # of other drafters' guesses, which would shift its random numbers
        return _Input(tokens, hidden, segment, StateSlots(context.slot, context.slot), draft)

    def _guessed(self, draft: Draft, hidden: bytes) -> _Input:
        """For its latest guess."""
        context, before = self._contexts[draft.sequence], len(draft.tokens) - 1
        segment = Segment(context.computed + before, 1, context.tables)
        slots = StateSlots(context.slot + bool(before), context.slot + 1)
        return _Input(draft.tokens[-1:], hidden, segment, slots, draft)

    def _run(self, inputs: list[_Input]) -> dict[Draft, Drawn]:
        batch = Batch(inputs=b"".join(each.hidden for each in inputs))
        vocab_size, drafts = self._plan.config.vocab_size, []
        for tokens, _, segment, slots, draft in inputs:
            batch.tokens += (token if token < vocab_size else 0 for token in tokens)
            batch.segments.append(segment)
            if self._plan.states:
                batch.states.append(slots)
            if draft:
                metadata = draft.metadata()
                if vocab_size != self._vocab_size:  # one of them is padded further
                    metadata = metadata._replace(allowed=None, bias=(), penalties=None, top_k=0)
                batch.logits_requests.append(LogitsRequest(len(batch.tokens) - 1, metadata, 0))
                drafts.append(draft)
        return dict(zip(drafts, self._execute(batch), strict=True))

    def _commit(self, context: Context, start: int) -> None:
        sequence, size = context.sequence, self._plan.block_size
        if shares := self._hits and sequence.shares:
            for index in range(start // size, context.computed // size):
                self._cache.publish(context.tables, index, sequence.block_hash(index, size))
        self._cache.trim(context.tables, context.computed, shares, ())

    def _take(self, draft: Draft, output: SamplerOutput) -> bool:
        """Whether the draft has taken the token, and has room for more."""
        if not 0 <= output.token < self._vocab_size:
            return False
        level = min(int(math.exp(output.logprob) * _LEVELS), _LEVELS - 1)
        guess = Guess(output.token, level, (level + 2) / (_LEVELS + 2), family=_NEXT)
        return draft.add(guess) and draft.open

    def _grow(self, draft: Draft) -> bool:
        context = self._contexts[draft.sequence]
        return self._reach(context, context.computed + len(draft.tokens))

    def _reach(self, context: Context, length: int) -> bool:
        """Takes the blocks for so many tokens, if there is room."""
        if fits := length <= min(self._cache.room(context.tables), self._plan.max_model_len):
            self._cache.grow(context.tables, length)
        return fits


def _sure(draft: Draft) -> bool:
    """Whether the guesses that it has for free are as good."""
    if not draft.tokens:
        return False
    first = draft.guesses[0]
    return draft.odds.chance(first.kind, first.prior) >= draft.odds.chance(_NEXT, _PRIOR)
