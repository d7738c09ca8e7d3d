"""Builds a conversation's messages and tools from a dialect's blocks or items."""

from typing import Any

from octavo.server.common.answer import Json


class Transcript:
    """A thought, a text and calls that follow each other are one message of the assistant's.

    What comes after a call joins that message too, since the call's result must follow it.
    """

    def __init__(self, messages: list[Json] | None = None) -> None:
        self._messages = messages or []
        self._thoughts: list[str] = []
        self._texts: list[str] = []
        self._calls: list[Json] = []

    def say(self, role: str, text: str) -> None:
        if role != "assistant":
            return self.messages().append({"role": role, "content": text})
        if self._texts and not self._calls:
            self.messages()
        self._texts.append(text)

    def think(self, text: str) -> None:
        if self._texts and not self._calls:
            self.messages()
        self._thoughts += [text] if text else []

    def call(self, call_id: str, name: str, arguments: Any) -> None:
        function = {"name": name, "arguments": arguments}
        self._calls.append({"id": call_id, "type": "function", "function": function})

    def result(self, call_id: str, text: str) -> None:
        self.messages().append({"role": "tool", "content": text, "tool_call_id": call_id})

    def messages(self) -> list[Json]:
        """Ends the assistant's turn."""
        if self._thoughts or self._texts or self._calls:
            turn: Json = {"role": "assistant", "content": "".join(self._texts)}
            turn |= {"reasoning": "\n".join(self._thoughts)} if self._thoughts else {}
            self._messages.append(turn | ({"tool_calls": self._calls} if self._calls else {}))
            self._thoughts, self._texts, self._calls = [], [], []
        return self._messages


def tool(
    name: str,
    description: str | None = None,
    schema: Json | None = None,
    strict: bool | None = None,
) -> Json:
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function | {"strict": strict}}


def answer_format(schema: Json) -> Json:
    return {"type": "json_schema", "json_schema": {"schema": schema}}
