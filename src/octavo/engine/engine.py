"""Joins the scheduler to a back end."""

from octavo.engine.draws import Drawer
from octavo.scheduling.scheduler import Scheduler, Work
from octavo.scheduling.sequence import Sequence
from octavo.spec.batch import NO_TOKEN, Backend, Batch, Pick, Picked, Segment
from octavo.spec.plan import Plan
from octavo.spec.request import Event, Request


class Engine:
    def __init__(self, plan: Plan, backend: Backend) -> None:
        self.plan = plan
        self.backend = backend
        self.scheduler = Scheduler(plan)
        self._open: dict[str, dict[int, Sequence]] = {}  # each request's unfinished choices
        self._drawers: dict[str, Drawer] = {}

    @property
    def busy(self) -> bool:
        return bool(self._open)

    def add(self, request: Request) -> None:
        self._drawers[request.id] = Drawer(request, self.plan.config.vocab_size)
        self._open[request.id] = dict(enumerate(self.scheduler.add(request)))

    def abort(self, request_id: str, choice: int | None = None) -> None:
        """Ends a request or one of its choices, if it has not ended yet."""
        choices = self._open.get(request_id, {})
        for index in list(choices) if choice is None else [choice]:
            if index in choices:
                self._finish(choices[index])

    def reset(self) -> None:
        """Drops every request and every cached prefix. Safe after a step was cut off anywhere."""
        self.scheduler = Scheduler(self.plan)
        self._open.clear()
        self._drawers.clear()

    def step(self) -> list[Event]:
        batch = Batch()
        owners: list[Sequence] = []  # of each pick
        for work in self.scheduler.schedule():
            self._extend(batch, work)
            owners += [work.sequence] * (len(batch.picks) - len(owners))
        if not batch.tokens:
            return []
        results = self.backend.submit(batch)()
        events = []
        for sequence, pick, picked in zip(owners, batch.picks, results, strict=True):
            if isinstance(pick.target, int):
                sequence.prompt_scores.append(picked)
            else:
                events.append(self._accept(sequence, picked))
        return events

    def _extend(self, batch: Batch, work: Work) -> None:
        sequence, start, stop = work
        request, tokens = sequence.request, sequence.tokens
        offset = len(batch.tokens) - start  # from a position to its row
        batch.tokens += tokens[start:stop]
        batch.segments.append(Segment(start, stop - start, sequence.blocks))
        if sequence.scores_prompt:
            positions = range(sequence.scored, min(stop, len(request.prompt) - 1))
            count = self._top(request.params.prompt_logprobs)
            batch.picks += (Pick(offset + at, tokens[at + 1], count) for at in positions)
            sequence.scored += len(positions)
        if stop == len(tokens):
            draw = self._drawers[request.id].draw(sequence)
            batch.picks.append(Pick(offset + stop - 1, draw, self._top(request.params.logprobs)))

    def _top(self, count: int | None) -> int | None:
        vocab_size = self.plan.config.vocab_size
        return count if count is None or 0 <= count < vocab_size else vocab_size

    def _accept(self, sequence: Sequence, picked: Picked) -> Event:
        request, token = sequence.request, picked.token
        drawer = self._drawers[request.id]
        sequence.tokens.append(token)
        reason, stop_token, scores = None, None, None
        if token == NO_TOKEN:
            reason = "error"
        elif token in drawer.eos:
            reason = "stop"
        elif token in drawer.stop_tokens:
            reason, stop_token = "stop", token
        elif sequence.generated == request.max_tokens:
            reason = "length"
        if sequence.scores_prompt:
            scores, sequence.prompt_scores = sequence.prompt_scores, []
            sequence.scores_prompt = False
        if reason:
            self._finish(sequence)
        else:
            drawer.advance(sequence.choice, token)
        cached = sequence.cached_tokens or 0
        return Event(request.id, sequence.choice, picked, reason, stop_token, cached, scores)

    def _finish(self, sequence: Sequence) -> None:
        self.scheduler.finish(sequence)
        request_id = sequence.request.id
        del self._open[request_id][sequence.choice]
        if not self._open[request_id]:
            del self._open[request_id], self._drawers[request_id]
