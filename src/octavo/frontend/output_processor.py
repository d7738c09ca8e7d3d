"""Builds the Python API's output from the engine's events."""

from collections import defaultdict

from octavo.frontend.detokenizer import Detokenizer, TextRules
from octavo.spec.batch import NO_TOKEN, SamplerOutput
from octavo.spec.outputs import CompletionOutput, Logprob, RequestOutput
from octavo.spec.request import Event, Request
from octavo.spec.scores import ranked


class OutputProcessor:
    def __init__(self, request: Request, prompt: str | None, rules: TextRules) -> None:
        params = request.params
        self.request = request
        choices = [CompletionOutput(index) for index in range(params.n)]
        if params.logprobs is not None:
            for choice in choices:
                choice.logprobs, choice.cumulative_logprob = [], 0.0
        self.output = RequestOutput(request.id, prompt, list(request.prompt), None, choices)
        self._rules = rules
        self._texts: defaultdict[int, Detokenizer] = defaultdict(lambda: Detokenizer(rules))
        self._unfinished = params.n

    def update(self, event: Event) -> None:
        """Takes an event of an unfinished choice."""
        choice, sampled = self.output.outputs[event.choice], event.sampled
        if event.choice == 0:
            self.output.num_cached_tokens = event.cached_tokens
        if event.prompt_scores is not None:
            self.output.prompt_logprobs = [None, *map(self._logprobs, event.prompt_scores)]
        if sampled.token != NO_TOKEN:
            choice.token_ids.append(sampled.token)
            if choice.logprobs is not None:
                choice.logprobs.append(self._logprobs(sampled))
                choice.cumulative_logprob = (choice.cumulative_logprob or 0.0) + sampled.logprob
        text = self._texts[event.choice]
        choice.text += text.push(event)[1]
        if text.finish_reason:
            choice.finish_reason, choice.stop_reason = text.finish_reason, text.stop_reason
            self._unfinished -= 1
            self.output.finished = not self._unfinished

    def _logprobs(self, sampled: SamplerOutput) -> dict[int, Logprob]:
        return {
            token: Logprob(logprob, rank, self._rules.decoded(token))
            for token, (logprob, rank) in ranked(sampled).items()
        }
