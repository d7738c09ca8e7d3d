"""What a conversation asks of tools, and the calls of one choice."""

import json
import secrets
import string
from collections.abc import Callable
from typing import Any, NamedTuple

from octavo import grammars
from octavo.frontend.formats import FORMATS, JSON_LIST, ToolFormat
from octavo.frontend.strict import reply_grammar
from octavo.frontend.tools import ToolParser
from octavo.server.common.schemas import Conversation, Function, Tool
from octavo.server.core.options import ApiOptions
from octavo.spec.errors import RequestError, shown
from octavo.spec.sampling import StructuredOutputsParams


class Call(NamedTuple):
    """A piece of a call. Only the first has its id and its name."""

    number: int
    id: str | None
    name: str | None
    arguments: str
    after: int  # so many characters of the text that comes with it


class Calling:
    """With `auto` the model writes calls in its own format. Otherwise a grammar forces them."""

    def __init__(self, conversation: Conversation, options: ApiOptions) -> None:
        functions = [tool.function for tool in conversation.tools or ()]
        self.schemas = {function.name: _schema(function) for function in functions}
        self.several = conversation.parallel_tool_calls
        self.format: ToolFormat | None = None
        self.forced: StructuredOutputsParams | None = None
        self.named: str | None = None
        self._strict = {function.name for function in functions if function.is_strict}
        choice = conversation.tool_choice or "auto"
        if choice == "none" or (choice == "auto" and not self.schemas):
            return
        if choice == "auto":
            if not options.enable_auto_tool_choice or not options.tool_call_parser:
                raise RequestError(
                    'tool_choice "auto" needs a server started with --enable-auto-tool-choice and '
                    "a --tool-call-parser for its model. Or require a call, or name a tool.",
                    "tool_choice",
                )
            self.format = FORMATS[options.tool_call_parser]
            return
        if not self.schemas:
            raise RequestError("tool_choice needs tools.", "tool_choice")
        if conversation.structured_outputs:
            raise RequestError("tool_choice and structured_outputs both set a form.", "tool_choice")
        self.format = JSON_LIST
        if isinstance(choice, Tool):
            self.named = choice.function.name
            if self.named not in self.schemas:
                raise RequestError(
                    f"tool_choice names {shown(self.named)}, which is not in tools.", "tool_choice"
                )
            self.forced = StructuredOutputsParams(json=self.schemas[self.named])
        else:
            grammar = grammars.calls_grammar(self.schemas, self.several)
            self.forced = StructuredOutputsParams(grammar=grammar)

    def optional(
        self, answer: dict[str, Any] | None, special: Callable[[str], int | None]
    ) -> StructuredOutputsParams | None:
        """With `auto`: holds strict calls to their schemas, and lets calls replace an `answer`."""
        if self.forced or not self.format or not (self._strict or answer is not None):
            return None
        schemas = {
            name: schema if name in self._strict else {"type": "object"}
            for name, schema in self.schemas.items()
        }
        grammar = reply_grammar(self.format, schemas, self.several, answer, special)
        return StructuredOutputsParams(grammar=grammar)


class Calls:
    """Reads the calls of one choice."""

    def __init__(self, calling: Calling, format: ToolFormat) -> None:
        self._calling = calling
        self._parser = ToolParser(format, calling.schemas)
        if calling.named:  # the model writes the arguments alone
            self._parser.push(f'{{"name": {json.dumps(calling.named, ensure_ascii=False)}, ')
            self._parser.push('"arguments": ')

    @property
    def any(self) -> bool:
        return bool(self._parser.calls)

    def push(self, text: str, final: bool) -> tuple[str, list[Call]]:
        content, parts = self._parser.push(text, final)
        calls = [
            Call(part.index, part.name and _new_id(), part.name, part.arguments, part.after)
            for part in parts
            if self._calling.several or not part.index
        ]
        # What a grammar forced is never content, even if it was cut off before the name.
        return "" if self._calling.forced else content, calls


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
