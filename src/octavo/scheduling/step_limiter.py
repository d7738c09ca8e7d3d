"""Keeps steps short, because a new request cannot begin before the present step ends."""

from collections.abc import Iterable

from octavo.scheduling.sequence import Sequence
from octavo.spec.ops import multiplications
from octavo.spec.plan import Plan

_LEAST_WORK = 32  # below it, a step would spend its time reading the weights
_RECOVERY = 1.1  # a slow step cuts the allowance at once, and it grows back by this factor
_STEP_ENTRIES = 2**20  # of logit_bias, in all the rows of a step
_ENTRIES_OF_A_LOGPROB = 8
_DECODE_READS = 3  # reading the cache costs a lone query as much as so many more queries


class StepLimiter:
    """Work is counted in tokens at position 0. The steps so far tell how much fits the time."""

    def __init__(self, plan: Plan) -> None:
        config = plan.config
        layers = (node.op for node in config.graph if node.layer < config.layers)
        body = max(sum(map(multiplications, layers)), 1)
        queries = sum(op.spec.width for op in config.graph.attentions.values())
        self._per_position = 2 * queries / body
        self._per_logits_row = config.vocab_size * config.hidden_size / body
        self._vocab_size = config.vocab_size
        self._ranking = _ENTRIES_OF_A_LOGPROB * config.vocab_size  # for `logprob_token_ids`
        self.most_rankings = max(_STEP_ENTRIES // self._ranking, 1)  # in a step
        self._budget = plan.max_num_batched_tokens
        self._chunked = plan.chunked_prefill
        self._seconds = 0.0  # no limit
        self._allowed: float = _LEAST_WORK
        self._ceiling = float("inf")

    def limit(self, seconds: float) -> None:
        self._seconds = seconds if self._chunked else 0.0

    def weight(self, sequence: Sequence, pending: int) -> float:
        """What each of a sequence's pending tokens takes of a step's token budget: 1 or more."""
        request, params, scoring = sequence.request, sequence.request.params, sequence.scoring
        top = (params.prompt_logprobs if scoring else params.logprobs) or 0
        entries = _ENTRIES_OF_A_LOGPROB * (self._vocab_size if top < 0 else top)
        if not scoring:
            entries += self._ranking * bool(request.logprob_token_ids)
            entries = (entries + len(params.logit_bias or ())) // pending
        share = entries / _STEP_ENTRIES
        if self._seconds:
            work = self._work(sequence.num_computed_tokens, pending, scoring)
            share = max(share, work / pending / self._allowed)
        return max(share * self._budget, 1)

    def work(self, step: Iterable[tuple[Sequence, int, int]]) -> float:
        if not self._seconds:
            return 0.0
        total = 0.0
        for sequence, start, stop in step:
            guesses = len(sequence.draft) if stop == len(sequence.tokens) else 0
            total += self._work(start, stop - start + guesses, sequence.scoring or guesses > 0)
        return total

    def learn(self, work: float, seconds: float) -> None:
        """A small step is mostly overhead, and tells nothing unless it took too long."""
        if self._seconds and (2 * work >= self._allowed or seconds > self._seconds):
            fitting = work * self._seconds / max(seconds, 1e-6)
            self._allowed = max(min(fitting, self._ceiling), _LEAST_WORK)
            if seconds > self._seconds or self._ceiling < fitting:
                self._ceiling = self._allowed * _RECOVERY

    def _work(self, start: int, count: int, scoring: bool) -> float:
        attention = (count + _DECODE_READS) * start * self._per_position
        return count + attention + (count if scoring else 1) * self._per_logits_row
