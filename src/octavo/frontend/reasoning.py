"""Splits a model's thinking from its answer, in text that arrives in pieces."""

import re
from typing import TYPE_CHECKING, NamedTuple

from octavo.frontend.formats import FORMATS, HARMONY, THOUGHTS, ThoughtFormat, ToolFormat
from octavo.frontend.harmony import HarmonyParser
from octavo.frontend.reader import Reader, Wait
from octavo.spec.request import Thinking, ThinkingBudget

if TYPE_CHECKING:
    from octavo.frontend.template import ChatPrompt
    from octavo.frontend.tokenizer import Tokenizer

_EVERYTHING = re.compile(".*", re.DOTALL)


class Thought(NamedTuple):
    """A thought that the model may write, or must finish."""

    format: ThoughtFormat
    begun: bool  # by the prompt
    calls: ToolFormat | None = None  # of calls that may end it
    midway: bool = False  # the prompt has some of its words
    expected: bool = False  # the prompt asks for one

    def parser(self) -> "ReasoningParser | HarmonyParser":
        if self.format is HARMONY:
            return HarmonyParser(calls=self.calls is FORMATS["openai"])
        return ReasoningParser(self.format, self.begun, self.calls, self.midway)

    def thinking(self, tokenizer: "Tokenizer") -> Thinking | None:
        """How the engine keeps a grammar waiting. None if no tokens would tell it how long."""

        def tokens(text: str) -> tuple[int, ...]:
            return tuple(tokenizer.encode(text, add_special_tokens=False))

        format = self.format
        start, end = map(tokenizer.added_token, (format.starts[-1], format.ends[0]))
        if not self.expected:
            if start is None or end is None:
                return None
            return Thinking(None if self.begun else start, ((end,),))
        before = () if self.begun else tokens(format.starts[0])
        if end is not None:
            return Thinking(None, ((end,),), before, tokens(format.bridge))
        # A phrase's last token is forced, or the model might join it with what follows.
        ends = [tokens(space + each) for each in format.ends for space in ("", " ")]
        after = ends[0][-1:] + tokens(format.bridge)
        return Thinking(None, tuple(each[:-1] for each in ends), before, after)

    def budget(self, tokenizer: "Tokenizer", tokens: int) -> ThinkingBudget | None:
        """None if no tokens would tell the engine where the thought is."""
        if not (thinking := self.thinking(tokenizer)):
            return None
        start, ends, before, after = thinking
        if self.calls is FORMATS["openai"]:  # the bridge would lead past the calls
            after = ()
        return ThinkingBudget(tokens, before if start is None else (start,), ends, ends[0] + after)


def find_thought(
    parser: str | None, prompt: "ChatPrompt", calls: ToolFormat | None
) -> Thought | None:
    """How the prompt leaves the thought. None if there is no parser, or the thought is over."""
    if not parser:
        return None
    format, turn = THOUGHTS[parser], prompt.turn.rstrip()
    if format is HARMONY:  # a message that is continued is on the final channel
        return None if prompt.continued else Thought(format, False, calls, expected=True)
    start, end = (max(map(turn.rfind, tags)) for tags in (format.starts, format.ends))
    begun = start > end
    if not begun and (end >= 0 if prompt.continued else turn.endswith(format.ends)):
        return None
    # Granite's template asks for a thought by quoting the phrase that begins one.
    expected = format.starts[0] in prompt.phrases
    return Thought(format, begun, calls, begun and not turn.endswith(format.starts), expected)


class ReasoningParser:
    """Thinking comes first or not at all. Whitespace beside a tag belongs to neither part.

    A call within a thought is a draft if an answer follows, and otherwise it is the answer. So the
    text from there on is held back until that is known.
    """

    def __init__(
        self,
        format: ThoughtFormat,
        begun: bool,
        calls: ToolFormat | None = None,
        midway: bool = False,
    ) -> None:
        """The arguments are those of `Thought`."""
        self._answering = False
        self._starts, self._ends = format.starts, format.ends
        self._calls = calls
        self._reader = Reader()
        self._thought: list[str] = []
        self._answer = ""
        self._steps = self._reply(begun, midway)

    def push(self, piece: str, final: bool = False) -> tuple[str, str]:
        """The thinking and the answer that are now certain."""
        self._reader.feed(piece, final)
        next(self._steps, None)
        thought, answer, self._answer = "".join(self._thought), self._answer, ""
        self._thought.clear()
        return thought, answer + self._reader.release() if self._answering else answer

    def _reply(self, begun: bool, midway: bool) -> Wait[None]:
        reader = self._reader
        if not midway:
            yield from reader.run()
            # A model may repeat the prompt's start tag, or write only the end tag.
            start = yield from reader.sees_one(self._starts)
            begun = (yield from reader.skip(start)) or begun
            begun = begun or bool((yield from reader.sees_one(self._ends)))
            if begun:
                yield from reader.run()
                reader.release()
        if begun:
            yield from self._think()
        else:
            self._answering = True
        yield from reader.run(_EVERYTHING)

    def _think(self) -> Wait[None]:
        reader, calls = self._reader, self._calls
        openers = calls.openers if calls else ()
        call: list[str] = []
        while (yield from reader.until(self._ends + openers, self._thought.append)) in openers:
            opener = reader.release()
            yield from reader.run()
            if calls and calls.may_begin_with((yield from reader.peek())):
                call.append(opener)
                yield from reader.until(self._ends, call.append)
                break
            self._thought.append(opener)
        yield from reader.run()
        reader.release()
        if (yield from reader.peek()):
            self._thought += call
            self._answering = True
        elif call:
            self._answer, self._answering = "".join(call).lstrip(), True
