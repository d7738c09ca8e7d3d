"""What a chat request asks of tools, and the calls of one choice in OpenAI's form."""

import json
import secrets
import string
from typing import Any

from octavo import grammars
from octavo.frontend.formats import FORMATS, JSON_LIST, ToolFormat
from octavo.frontend.tools import CallPart, ToolParser
from octavo.server.core.options import ApiOptions
from octavo.server.openai.schemas import ChatBody, Function, Tool
from octavo.spec.errors import RequestError, shown
from octavo.spec.sampling import StructuredOutputsParams


class Calling:
    """With `auto` the model writes calls in its own format. Otherwise a grammar forces them."""

    def __init__(self, body: ChatBody, options: ApiOptions) -> None:
        self.schemas = {tool.function.name: _schema(tool.function) for tool in body.tools or ()}
        self.several = body.parallel_tool_calls
        self.format: ToolFormat | None = None
        self.structure: StructuredOutputsParams | None = None
        self.named: str | None = None
        choice = body.tool_choice or "auto"
        if choice == "none" or (choice == "auto" and not self.schemas):
            return
        if choice == "auto":
            if not options.enable_auto_tool_choice or not options.tool_call_parser:
                raise RequestError(
                    'tool_choice "auto" needs a server started with --enable-auto-tool-choice and '
                    'a --tool-call-parser for its model. Or pass "required" or a tool\'s name.',
                    "tool_choice",
                )
            self.format = FORMATS[options.tool_call_parser]
            return
        if not self.schemas:
            raise RequestError("tool_choice needs tools.", "tool_choice")
        if body.structured_outputs:
            raise RequestError("tool_choice and structured_outputs both set a form.", "tool_choice")
        self.format = JSON_LIST
        if isinstance(choice, Tool):
            self.named = choice.function.name
            if self.named not in self.schemas:
                raise RequestError(
                    f"tool_choice names {shown(self.named)}, which is not in tools.", "tool_choice"
                )
            self.structure = StructuredOutputsParams(json=self.schemas[self.named])
        else:
            grammar = grammars.calls_grammar(self.schemas, self.several)
            self.structure = StructuredOutputsParams(grammar=grammar)


class Calls:
    """Reads the calls of one choice."""

    def __init__(self, calling: Calling, format: ToolFormat) -> None:
        self._calling = calling
        self._parser = ToolParser(format, calling.schemas)
        if calling.named:  # the model writes the arguments alone
            self._parser.push(f'{{"name": {json.dumps(calling.named, ensure_ascii=False)}, ')
            self._parser.push('"arguments": ')

    def push(self, text: str, final: bool) -> tuple[str, list[dict[str, Any]]]:
        content, parts = self._parser.push(text, final)
        calls = [self._json(part) for part in parts if self._calling.several or not part.index]
        # What a grammar forced is never content, even if it was cut off before the name.
        return "" if self._calling.structure else content, calls

    def finish_reason(self, reason: str) -> str:
        called = self._parser.calls and not self._calling.named
        return "tool_calls" if called and reason == "stop" else reason

    def _json(self, part: CallPart) -> dict[str, Any]:
        if part.name is None:
            return {"index": part.index, "function": {"arguments": part.arguments}}
        return {
            "index": part.index,
            "id": _new_id(),
            "type": "function",
            "function": {"name": part.name, "arguments": part.arguments},
        }


def _new_id() -> str:
    """Mistral's templates take back only nine letters and digits, and the others take any."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def _schema(function: Function) -> dict[str, Any]:
    """Arguments are an object. Unless its schema says otherwise, it has only the listed keys."""
    schema = function.parameters or {}
    if schema.get("type", "object") != "object":
        raise RequestError(f"the parameters of {shown(function.name)} must be an object.", "tools")
    composed = schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
    return {"type": "object"} | ({} if composed else {"additionalProperties": False}) | schema
