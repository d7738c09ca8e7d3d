"""Decides before each step which sequences get a draft, and asks the drafters for it."""

import time
from collections.abc import Callable, Iterator

from octavo.engine.grammar_state import Constraint, GrammarState
from octavo.engine.sampling_state import SamplingState
from octavo.scheduling.scheduler import Scheduler, Work
from octavo.scheduling.sequence import Sequence
from octavo.spec.batch import Backend, Batch, Encoded, SamplerOutput
from octavo.spec.plan import Plan
from octavo.spec.request import Event
from octavo.spec.speculation import Speculation
from octavo.speculation.costs import Costs
from octavo.speculation.draft import Draft, Drafter, Guess, Odds
from octavo.speculation.head import MtpHead
from octavo.speculation.lookup import Lookup
from octavo.speculation.model import DraftModel

_FORCED = "forced", 0.99  # the kind and the prior of a token that a grammar leaves no choice of


class Speculator:
    def __init__(self, plan: Plan, settings: Speculation, model: DraftModel | None) -> None:
        self.costs, self.model, self._lookup = Costs(plan), model, Lookup(settings)
        self.drafters: list[Drafter] = [self._lookup, *filter(None, [model])]
        self._most_tokens, self._most_running = plan.draft_tokens, plan.most_running
        self._odds = Odds()
        self._drafts: dict[Sequence, Draft] = {}  # the latest of each
        self._spent = 0.0  # seconds, on those

    def active(self, scheduler: Scheduler) -> bool:
        """Under load, rows are better spent on sequences, if there are places for them."""
        sequences = len(scheduler.running) + scheduler.waiting
        return min(sequences, self._most_running) < self.costs.load

    def propose(self, ready: dict[Sequence, SamplingState], sequences: int) -> None:
        """For those that have just got a token, among so many that run."""
        began, drafts = time.monotonic(), []
        floor = self.costs.of_row(sequences)
        for sequence, state in ready.items():
            if last := self._drafts.pop(sequence, None):
                last.learn()
            limit = min(self._most_tokens, sequence.request.max_tokens - sequence.generated - 1)
            if limit and floor < 1:
                odds = last.odds if last else Odds(self._odds)
                drafts.append(Draft(sequence, odds, floor, limit, state.ends, state.after))
        if self.model:
            self.model.price = self.costs.of_second(sequences)
        for drafter in self.drafters:
            drafter.propose(drafts)
        for draft in drafts:
            self._drafts[draft.sequence] = draft
            if not draft.sequence.request.grammar:
                draft.sequence.draft = draft.tokens[:]
        self._spent = time.monotonic() - began

    def constrain(self, sequence: Sequence, grammar_state: GrammarState, deadline: float) -> None:
        """Keeps a draft within its grammar, and adds what that forces. It takes a mask for each
        token, and so runs in the masks' threads, until that time of the thread's clock."""
        draft = self._drafts.get(sequence)
        if not draft or draft.position != len(sequence.tokens):
            return
        guesses: Iterator[Guess] = iter(draft.guesses)
        ahead, steps = grammar_state, list[Constraint]()
        draft.clear()
        while draft.open and time.thread_time() < deadline:
            guess = next(guesses, None)
            if (forced := ahead.forced()) is not None:
                if not guess or guess.token != forced:
                    guesses = self._lookup.guesses(sequence, [*draft.tokens, forced])
                guess = Guess(forced, *_FORCED)
            if not (guess and ahead.allows(guess.token) and draft.add(guess)):
                break
            ahead = ahead if steps else ahead.fork()
            ahead.advance(guess.token)
            constraint = ahead.constraint()
            if ahead.problem:
                break
            steps.append(constraint)
        grammar_state.ahead, sequence.draft = steps, draft.tokens[: len(steps)]

    def submit(
        self,
        backend: Backend,
        step: list[Work],
        batch: Batch,
        collect: Callable[[list[SamplerOutput]], list[Event]],
    ) -> Callable[[], list[Event]]:
        """Runs a step, times it, and shows its hidden states to an MTP head."""
        began, spent, rows = time.monotonic(), self._spent, len(batch.tokens)
        head = self.model if isinstance(self.model, MtpHead) else None
        batch.hidden_rows = list(range(rows)) if head else []
        handle = backend.encode(batch) if head else backend.submit(batch)

        def wait() -> list[Event]:
            result = handle()
            sampled, hidden = result if isinstance(result, Encoded) else (result, None)
            events = collect(sampled)
            if all(start >= len(sequence.request.prompt) for sequence, start, _ in step):
                self.costs.learn(len(step), rows, len(events), time.monotonic() - began, spent)
            if head:
                head.observe(step, batch.segments, hidden)
            return events

        return wait

    def finish(self, sequence: Sequence) -> None:
        self._drafts.pop(sequence, None)
        for drafter in self.drafters:
            drafter.finish(sequence)

    def forget(self) -> None:
        for drafter in self.drafters:
            drafter.forget()
