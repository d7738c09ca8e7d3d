"""Builds a request's output from the engine's events."""

import codecs
from collections.abc import Collection

from octavo.console import log
from octavo.spec.batch import NO_TOKEN, Picked
from octavo.spec.outputs import CompletionOutput, Logprob, RequestOutput
from octavo.spec.request import Event, Request
from octavo.text.stops import StopFilter
from octavo.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Reply:
    """A choice's text only ever grows, so the pieces of a stream join to the whole."""

    def __init__(
        self,
        request: Request,
        prompt: str | None,
        tokenizer: Tokenizer | None,
        markers: Collection[int] = (),
    ) -> None:
        """`markers` are special tokens that stay in the text, for a parser to find."""
        params = request.params
        self.request = request
        choices = [CompletionOutput(index) for index in range(params.n)]
        if params.logprobs is not None:
            for choice in choices:
                choice.logprobs, choice.cumulative_logprob = [], 0.0
        self.output = RequestOutput(request.id, prompt, request.prompt, None, choices)
        self._tokenizer = tokenizer if params.detokenize else None
        self._decoders = [_Utf8Decoder("replace") for _ in choices]
        self._stops = [
            StopFilter(params.stop or (), params.include_stop_str_in_output) for _ in choices
        ]
        self._unfinished = params.n
        self._skipped: Collection[int] = ()
        if tokenizer and params.skip_special_tokens:
            self._skipped = tokenizer.special.difference(markers) if markers else tokenizer.special

    def update(self, event: Event) -> str:
        """Takes an event of an unfinished choice, and returns the text that it adds.

        If a stop string finishes the choice, the caller must abort it in the engine.
        """
        choice, picked = self.output.outputs[event.choice], event.picked
        if event.not_finite:
            log.error("Request %s failed: the model's logits are not finite.", event.request_id)
        if event.choice == 0:
            self.output.num_cached_tokens = event.cached_tokens
        if event.prompt_scores is not None:
            self.output.prompt_logprobs = [None, *map(self._logprobs, event.prompt_scores)]
        if picked.token != NO_TOKEN:
            choice.token_ids.append(picked.token)
            if choice.logprobs is not None:
                choice.logprobs.append(self._logprobs(picked))
                choice.cumulative_logprob = (choice.cumulative_logprob or 0.0) + picked.logprob

        stops, ended = self._stops[event.choice], event.finish_reason is not None
        piece = self._decoders[event.choice].decode(self._bytes(event), final=ended)
        piece = stops.push(piece, armed=len(choice.token_ids) > self.request.params.min_tokens)
        if stops.matched is not None:
            choice.finish_reason, choice.stop_reason = "stop", stops.matched
        elif ended:
            choice.finish_reason, choice.stop_reason = event.finish_reason, event.stop_token
            piece += stops.flush()
        choice.text += piece
        self._unfinished -= choice.finished()
        self.output.finished = not self._unfinished
        return piece

    def _bytes(self, event: Event) -> bytes:
        params, token = self.request.params, event.picked.token
        if (
            self._tokenizer is None
            or token == NO_TOKEN
            or (event.finish_reason == "stop" and not params.include_stop_str_in_output)
            or token in self._skipped
        ):
            return b""
        return self._tokenizer.token_bytes(token)

    def _logprobs(self, picked: Picked) -> dict[int, Logprob]:
        """The actual token first, then the likeliest."""
        if picked.token == NO_TOKEN:
            return {}
        ranked = [(picked.token, picked.logprob, picked.rank)]
        ranked += ((token, logprob, rank) for rank, (token, logprob) in enumerate(picked.top, 1))
        return {token: Logprob(logprob, rank, self._text(token)) for token, logprob, rank in ranked}

    def _text(self, token: int) -> str | None:
        if self._tokenizer is None:
            return None
        return self._tokenizer.token_bytes(token).decode(errors="replace")
