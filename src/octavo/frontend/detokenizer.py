"""Turns a choice's tokens into text as they come, and ends it at a stop string."""

import codecs
from collections.abc import Collection

from octavo.console import log
from octavo.frontend.formats import HARMONY
from octavo.frontend.harmony import CALL_FRAME, as_tags
from octavo.frontend.reasoning import Thought
from octavo.frontend.stops import StopFilter, Stops
from octavo.frontend.tokenizer import Tokenizer
from octavo.spec.batch import NO_TOKEN
from octavo.spec.request import Event
from octavo.spec.sampling import SamplingParams

Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TextRules:
    """What the choices with the same parameters share."""

    def __init__(
        self,
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        markers: Collection[int] = (),
        thought: Thought | None = None,
    ) -> None:
        """`markers` are special tokens that stay in the text, for a parser to find."""
        self.params = params
        self.thought = thought
        self.stops = Stops(params.stop) if params.stop else None
        self._tokenizer = tokenizer if params.detokenize else None
        self.harmony_tags = markers if thought and thought.format is HARMONY else ()
        self._markers = markers
        self._skipped = tokenizer.special if tokenizer and params.skip_special_tokens else ()

    def shown(self, token: int) -> bytes:
        """What a token adds to an answer."""
        if self._tokenizer is None or (token in self._skipped and token not in self._markers):
            return b""
        return self._tokenizer.token_bytes(token)

    def decoded(self, token: int) -> str | None:
        if self._tokenizer is None:
            return None
        return self._tokenizer.token_bytes(token).decode(errors="replace")


class Detokenizer:
    """It gives only text that is certain, so the pieces of a stream join to the whole."""

    def __init__(self, rules: TextRules) -> None:
        self.count = 0  # of tokens
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self._rules = rules
        self._decoder = Utf8Decoder("replace")
        self._thoughts = rules.thought.parser() if rules.thought else None
        self._stops = rules.stops and StopFilter(
            rules.stops, rules.params.include_stop_str_in_output
        )

    def push(self, event: Event) -> tuple[str, str]:
        """The thinking and the answer that an event adds. Stop strings apply to the answer.

        If one finishes the choice, the caller must abort it in the engine.
        """
        params, token = self._rules.params, event.sampled.token
        if event.not_finite:
            log.error("Request %s failed: the model's logits are not finite.", event.request_id)
        self.count += token != NO_TOKEN
        self.finish_reason, self.stop_reason = event.finish_reason, event.stop_token
        ended = event.finish_reason is not None
        hidden = event.finish_reason == "stop" and not params.include_stop_str_in_output
        data = b"" if hidden or token == NO_TOKEN else self._rules.shown(token)
        if token in self._rules.harmony_tags:
            text = self._decoder.decode(b"", final=True) + as_tags(data.decode())
        else:
            text = self._decoder.decode(data, final=ended)
        thought = ""
        if self._thoughts:
            thought, text = self._thoughts.push(text, final=ended)
        if self._stops:
            text = _until_stop(self._stops, text, armed=self.count > params.min_tokens)
            if self._stops.matched is not None:
                self.finish_reason, self.stop_reason = "stop", self._stops.matched
            elif ended:
                text += self._stops.flush()
        return thought, text


def _until_stop(stops: StopFilter, text: str, armed: bool) -> str:
    """The frame of a Harmony call is not the model's text, so no stop string matches it."""
    passed = ""
    for index, part in enumerate(CALL_FRAME.split(text)):
        passed += stops.flush() + part if index % 2 else stops.push(part, armed)
        if stops.matched is not None:
            break
    return passed
