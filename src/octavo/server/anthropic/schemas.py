"""The bodies of `/v1/messages`, and their translation into a conversation."""

import itertools
from typing import Annotated, Any, Literal

from pydantic import Field

from octavo.server.common import bodies
from octavo.server.common.answer import Json
from octavo.server.common.schemas import (
    Conversation,
    Dialogue,
    Effort,
    Object,
    Open,
    Stops,
    ToolName,
    only,
)
from octavo.server.common.transcript import Transcript, answer_format, tool
from octavo.server.core import limits
from octavo.spec.errors import RequestError

_BLOCKS = ("text", "tool_use", "tool_result", "thinking", "redacted_thinking")


class TextBlock(Open):
    type: Literal["text"] = "text"
    text: str


Texts = Annotated[list[Annotated[TextBlock, only("block", "text")]], Field(fail_fast=True)]


class ToolUse(Open):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = Field(default_factory=dict)


class ToolResult(Open):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Texts = ""


class ThinkingBlock(Open):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


_Block = TextBlock | ToolUse | ToolResult | ThinkingBlock
Block = Annotated[_Block, Field(discriminator="type"), only("block", *_BLOCKS)]


class Turn(Open):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[Block], Field(fail_fast=True)]


class ClientTool(Open):
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None


class ToolChoice(Object):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Object):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    display: str | None = None


class OutputFormat(Object):
    type: Literal["json_schema"] = "json_schema"
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Object):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountBody(Dialogue):
    MISSING = Dialogue.MISSING | {
        "mcp_servers": [],
        **dict.fromkeys(("container", "thread", "compaction")),
    }

    messages: list[Turn] = Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)
    system: str | Texts = ""
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: Stops | None = None
    tools: list[Annotated[ClientTool, only("tool", "custom")]] = Field(
        default_factory=list, max_length=limits.TOOLS
    )
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place of output_config.format

    def grammar_field(self) -> str | None:
        if self.tool_choice.type in ("any", "tool") or any(each.strict for each in self.tools):
            return "tools"
        formed = self.output_config.format or self.output_format
        return "output_config" if formed else super().grammar_field()

    def own_names(self) -> dict[str, str | None]:
        names = {"prompt": "messages", "response_format": "output_config"}
        names |= {"stop": "stop_sequences"} if self.stop_sequences else {}
        return super().own_names() | names


class MessagesBody(CountBody):
    max_tokens: int = Field(ge=1)


def translate(body: CountBody, parses_thoughts: bool) -> Conversation:
    transcript = Transcript()
    if system := _text(body.system):
        transcript.say("system", system)
    for turn in body.messages:
        _transcribe(turn, transcript)
    messages = transcript.messages()
    last, form = messages[-1], body.output_config.format or body.output_format
    begun = last["role"] == "assistant" and "tool_calls" not in last
    if begun and not last["content"] and len(messages) > 1:  # nothing to go on from
        messages.pop()
    fields = {
        "messages": messages,
        "continue_final_message": begun and bool(last["content"]),
        "tools": [tool(t.name, t.description, t.input_schema, t.strict) for t in body.tools],
        "tool_choice": _choice(body.tool_choice),
        "parallel_tool_calls": not body.tool_choice.disable_parallel_tool_use,
        "max_tokens": body.max_tokens,
        "stop": body.stop_sequences or body.stop,
        "reasoning_effort": body.output_config.effort,
        "response_format": form and answer_format(form.json_schema),
    }
    if thinking := body.thinking:
        switches = dict.fromkeys(("enable_thinking", "thinking"), thinking.type != "disabled")
        fields["chat_template_kwargs"] = switches | (body.chat_template_kwargs or {})
        fields["include_reasoning"] = body.include_reasoning and thinking.display != "omitted"
        # Clients give a budget to any model, and one that never thinks keeps within it.
        if parses_thoughts and thinking.budget_tokens is not None:
            fields["thinking_token_budget"] = thinking.budget_tokens
    return bodies.build(body.shared() | fields, Conversation)


def _transcribe(turn: Turn, transcript: Transcript) -> None:
    before = len(transcript.messages())
    blocks = [TextBlock(text=turn.content)] if isinstance(turn.content, str) else turn.content
    for _, run in itertools.groupby(blocks, type):
        texts = []
        for block in run:
            match block:
                case TextBlock():
                    texts.append(block.text)
                case ThinkingBlock():
                    transcript.think(block.thinking)
                case ToolUse():
                    transcript.call(block.id, block.name, block.input)
                case ToolResult():
                    transcript.result(block.tool_use_id, _text(block.content))
        if texts:
            transcript.say(turn.role, "\n".join(texts))
    if len(transcript.messages()) == before:
        transcript.say(turn.role, "")


def _choice(choice: ToolChoice) -> str | Json:
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    if not choice.name:
        raise RequestError("tool_choice needs the field name.", "tool_choice")
    return tool(choice.name)


def _text(content: str | list[TextBlock]) -> str:
    return content if isinstance(content, str) else "\n".join(block.text for block in content)
