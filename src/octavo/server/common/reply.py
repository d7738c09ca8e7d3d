"""The core of the dialects: a conversation goes in, and deltas come out."""

import bisect
from typing import NamedTuple

from octavo.frontend.formats import CALL_START, FORMATS
from octavo.frontend.messages import SYSTEM_ROLES
from octavo.frontend.reasoning import Thought, find_thought
from octavo.frontend.template import ChatPrompt
from octavo.server.common import costs
from octavo.server.common.answer import Context
from octavo.server.common.calling import Call, Calling, Calls
from octavo.server.common.schemas import Conversation, Message
from octavo.server.core.job import Growth
from octavo.spec.errors import RequestError
from octavo.spec.request import ThinkingBudget


class Delta(NamedTuple):
    """What a choice has gained."""

    thought: str
    text: str
    calls: list[Call]
    finish_reason: str | None  # stop, length or tool_calls


class Reply:
    def __init__(
        self, context: Context, conversation: Conversation, logprobs: int | None = None
    ) -> None:
        model = context.model
        self._model, self._tokenizer = model, model.input_processor.tokenizer("messages")
        self.calling = calling = Calling(conversation, model.options)
        self._calls: dict[int, Calls] = {}
        self._with_thought = conversation.include_reasoning
        optional = None
        if not conversation.structured_outputs:  # which rules the whole reply
            optional = calling.optional(conversation.answer_schema(), self._special)
        held = {"structured_outputs": form} if (form := calling.forced or optional) else {}
        params = model.params(conversation, logprobs=logprobs, **held)
        context.log_prompt(prompt := render(context, conversation))

        thought = find_thought(model.options.reasoning_parser, prompt, calling.format)
        budget = self._budget(conversation.thinking_token_budget, thought)
        thinking = None
        # Harmony's calls and thoughts are messages alike, so its grammar has both.
        if thought and params.structured_outputs and not (optional and self._in_harmony):
            thinking = thought.thinking(self._tokenizer)
            free = optional and conversation.answer_schema() is None
            if not (thinking or free):  # the grammar holds at once, so its text is the answer
                thought = thought._replace(begun=False, midway=False)
        tags = list(calling.format.markers) if calling.format else []
        tags += thought.format.markers if thought else ()
        markers = [token for token in map(self._tokenizer.added_token, tags) if token is not None]
        self.job, _ = model.accept(
            [prompt], conversation, params, context.claim, markers, thought, thinking, budget
        )

    def read(self, growth: Growth) -> Delta:
        text = growth.text.decode(errors="surrogatepass")  # for the frames of Harmony's calls
        reason, calls = growth.finish_reason, list[Call]()
        if format := self.calling.format:
            reader = self._calls.pop(growth.index, None) or Calls(self.calling, format)
            text, calls = reader.push(text, final=bool(reason))
            text = text.replace(CALL_START, " ")  # of what turned out to be no call
            if not reason:
                self._calls[growth.index] = reader
            elif reason == "stop" and reader.any:
                reason = "tool_calls"
        return Delta(growth.thought.decode() if self._with_thought else "", text, calls, reason)

    @property
    def _in_harmony(self) -> bool:
        return self.calling.format is FORMATS["openai"]

    def _special(self, tag: str) -> int | None:
        token, compiler = self._tokenizer.added_token(tag), self._model.input_processor.compiler
        known = token is not None and token < self._model.vocab_size and compiler.is_special(token)
        return token if known else None

    def _budget(self, tokens: int | None, thought: Thought | None) -> ThinkingBudget | None:
        if tokens is None or tokens < 0:
            return None
        if not self._model.options.reasoning_parser:
            problem = "needs a server started with a --reasoning-parser for its model"
        elif not thought:
            return None
        elif budget := thought.budget(self._tokenizer, tokens):
            return budget
        else:
            problem = f"needs a model with a token for {thought.format.ends[0]}. Leave it out"
        raise RequestError(f"a budget for thinking {problem}.", "thinking_token_budget")


def render(
    context: Context, conversation: Conversation, messages: list[Message] | None = None
) -> ChatPrompt:
    hides = context.model.options.exclude_tools_when_tool_choice_none
    if hides and conversation.tool_choice == "none":
        conversation = conversation.model_copy(update={"tools": None})
    return context.model.render(messages or conversation.messages, conversation, context.claim)


def drop_oldest(context: Context, conversation: Conversation) -> None:
    """Leaves out whole turns, but no instructions, until there is room for an answer."""
    model, messages = context.model, conversation.messages
    room = min(conversation.max_tokens or model.max_length // 8, model.max_length // 2)
    most, tokenizer = model.max_length - room, model.input_processor.tokenizer("messages")

    def kept(start: int) -> list[Message]:
        return [each for each in messages[:start] if each.role in SYSTEM_ROLES] + messages[start:]

    def fits(start: int) -> bool:
        prompt = render(context, conversation, kept(start))
        tokens = tokenizer.encode_within(prompt, most, False, reserve)
        return tokens is not None and len(tokens) <= most

    reserve = context.claim.reserver(costs.TOKENIZER)
    # Each message takes a token or more, so few of a long conversation's need to be tried.
    starts = [at for at, each in enumerate(messages) if each.role == "user"][-most:]
    if starts and not fits(0):
        conversation.messages = kept(starts[bisect.bisect_left(starts[:-1], True, key=fits)])
