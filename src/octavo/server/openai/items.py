"""The body of `/v1/responses`, and its translation into a conversation."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter

from octavo.server.common import bodies
from octavo.server.common.answer import Json
from octavo.server.common.schemas import (
    Conversation,
    Dialogue,
    Effort,
    Object,
    Open,
    ToolName,
    only,
)
from octavo.server.common.transcript import Transcript, answer_format, tool
from octavo.server.core import limits
from octavo.spec.errors import RequestError

_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")
_ITEMS = ("message", "function_call", "function_call_output", "reasoning", "item_reference")
_LOGPROBS = "message.output_text.logprobs"


class InputPart(Open):
    type: str = Field(examples=list(_PARTS))
    text: str = ""
    refusal: str = ""


Parts = Annotated[list[Annotated[InputPart, only("part", *_PARTS)]], Field(fail_fast=True)]


class InputMessage(Open):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: str | Parts


class FunctionCall(Open):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str = ""


class FunctionOutput(Open):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Parts = ""


class ReasoningItem(Open):
    type: Literal["reasoning"]
    content: Parts = Field(default_factory=list)
    summary: Parts = Field(default_factory=list)


class Reference(Open):
    type: Literal["item_reference"]
    id: str


def _typed(item: Any) -> Any:
    """A reference may leave its type out, as a message may."""
    bare = isinstance(item, dict) and not item.get("type") and item.keys() - {"type"} == {"id"}
    return item | {"type": "item_reference"} if bare else item


_Item = InputMessage | FunctionCall | FunctionOutput | ReasoningItem | Reference
Item = Annotated[_Item, Field(discriminator="type"), only("item", *_ITEMS), BeforeValidator(_typed)]
ITEM: TypeAdapter[_Item] = TypeAdapter(Item)


class FunctionTool(Open):
    type: Literal["function"] = "function"
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class NamedFunction(Object):
    type: Literal["function"] = "function"
    name: ToolName


class Reasoning(Object):
    LABELS = ("summary", "generate_summary")  # the whole thought is given

    effort: Effort | None = None


class TextFormat(Open):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: dict[str, Any] | None = Field(None, alias="schema")


class Text(Object):
    LABELS = ("verbosity",)

    format: TextFormat = TextFormat(schema=None)


class ResponsesBody(Dialogue):
    MISSING = Dialogue.MISSING | {
        "background": False,
        "top_logprobs": 0,
        "enable_response_messages": False,
        **dict.fromkeys(("conversation", "prompt", "previous_input_messages")),
    }
    LABELS = (*Dialogue.LABELS, "max_tool_calls", "stream_options")

    input: str | Annotated[list[Item], Field(max_length=limits.MESSAGES, fail_fast=True)]
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[Annotated[FunctionTool, only("tool", "function")]] = Field(
        default_factory=list, max_length=limits.TOOLS
    )
    tool_choice: (
        Literal["none", "auto", "required"] | Annotated[NamedFunction, only("choice", "function")]
    ) = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    include: list[str] = Field(default_factory=list, max_length=limits.FIELDS)
    truncation: Literal["auto", "disabled"] = "disabled"
    store: bool = True
    metadata: dict[str, str] = Field(default_factory=dict, max_length=limits.FIELDS)

    @property
    def items(self) -> list[_Item]:
        if isinstance(self.input, str):
            return [InputMessage(role="user", content=self.input)]
        return self.input

    def grammar_field(self) -> str | None:
        forced = self.tool_choice not in ("none", "auto")
        if forced or any(each.strict for each in self.tools):
            return "tools"
        return "text" if self.text.format.type != "text" else super().grammar_field()

    def own_names(self) -> dict[str, str | None]:
        names = {"messages": "input", "prompt": "input", "max_tokens": "max_output_tokens"}
        return super().own_names() | names | {"response_format": "text"}


def transcribe(item: _Item, transcript: Transcript) -> None:
    match item:
        case InputMessage():
            transcript.say(item.role, _text(item.content))
        case FunctionCall():
            transcript.call(item.call_id, item.name, item.arguments)
        case FunctionOutput():
            transcript.result(item.call_id, _text(item.output))
        case ReasoningItem():
            transcript.think(_text(item.content or item.summary))


def translate(body: ResponsesBody, history: list[Json]) -> Conversation:
    if _LOGPROBS in body.include:
        raise RequestError(f"Octavo has no {_LOGPROBS}. Use /v1/chat/completions.", "include")
    if not history:
        raise RequestError("input is empty. Send some text, or a list of items.", "input")
    choice, form = body.tool_choice, body.text.format
    wanted: Json = {"type": form.type}
    if form.type == "json_schema":
        if form.json_schema is None:
            raise RequestError("text.format needs the field schema.", "text")
        wanted = answer_format(form.json_schema)
    instructions = [{"role": "system", "content": body.instructions}] if body.instructions else []
    fields = {
        "messages": instructions + history,
        "tools": [tool(t.name, t.description, t.parameters, t.strict) for t in body.tools],
        "tool_choice": choice if isinstance(choice, str) else tool(choice.name),
        "parallel_tool_calls": body.parallel_tool_calls,
        "max_tokens": body.max_output_tokens,
        "reasoning_effort": body.reasoning.effort,
        "response_format": wanted,
    }
    return bodies.build(body.shared() | fields, Conversation)


def _text(content: str | list[InputPart]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.text or part.refusal for part in content)
