"""Renders a conversation, and tells the template's control tokens from those that text spells.

The conversation is rendered as it is, and again with a secret mark after each sign in it that could
begin or end a control token. Only the template's tokens are whole in the second text, however it
has joined, cut or escaped the fields.
"""

import io
import itertools
import json
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from octavo.spec.errors import RequestError, first_line
from octavo.spec.sampling import valid_text
from octavo.text.controls import MARKERS, Controls
from octavo.text.messages import plain_messages
from octavo.text.windows import Reserve

LONGEST = 2**26  # characters of a conversation, with its JSON indented
_BYTES_PER_CHARACTER = 48  # in both renderings, their marks and their copies
_ROLES = {"system", "developer", "user", "assistant", "tool"}
_SIGNS = "<>[]/|\uff5c"


class ChatPrompt(str):
    """A rendered conversation."""

    turn = ""  # the end of it that begins the model's turn
    continued = False  # the turn is the last message's
    aliased: tuple[Controls, str] | None = None  # for tokenizing, if its text spells a control


class Template:
    def __init__(self, hf: Any, source: str, trusting: bool) -> None:
        """With `trusting`, the text of messages may make control tokens."""
        self._hf, self._source, self._trusting = hf, source, trusting
        self._controls = Controls(hf, source)
        tokens = self._controls.ids
        bracketed = [each for each in tokens if not (each[0].isalnum() or each[-1].isalnum())]
        signs = {"<", *(each[0] for each in bracketed), *(each[-1] for each in bracketed)}
        self._marked = sorted(signs) + sorted(tokens.keys() - bracketed)
        # A template may put brackets around a field, as in '<|' + role + '|>'.
        self._cores = {each.strip(_SIGNS).lower() for each in bracketed}
        self._named = _ROLES.union(re.findall(r"""[.'"](\w+)""", source))

    def render(
        self,
        messages: Any,
        variables: Mapping[str, Any],
        trusted: Mapping[str, Any],
        reserve: Reserve,
    ) -> ChatPrompt:
        """`variables` are the request's, and win over the `trusted` ones."""
        plain = plain_messages(messages, self._source, reserve)
        if (size := _size([plain, variables])) > LONGEST:
            raise RequestError(
                f"the conversation, written out, exceeds {LONGEST} characters. Shorten it.",
                "messages",
            )
        reserve(_BYTES_PER_CHARACTER * (size + len(self._source)))
        settings = {**trusted, **variables}
        text = valid_text("messages", self._apply(plain, settings))

        marks = in_message, in_variable = _new_marks(text)
        marked = [self._mark_message(each, in_message) for each in plain]
        changed = {name: self._mark(value, in_variable) for name, value in variables.items()}
        rendered = text
        if marked != plain or changed != variables:
            rendered = self._apply(marked, settings | changed)

        aliased, turn = None, 0
        for start, control in self._own(rendered, marks):
            turn = turn if control in MARKERS else start + len(control)
        if not self._trusting and self._spells_a_control(text, rendered, marks):
            text, aliased = _unmark(rendered, marks), (self._controls, self._alias(rendered, marks))
        prompt = ChatPrompt(text)
        prompt.aliased, prompt.continued = aliased, bool(settings.get("continue_final_message"))
        end = rendered[turn:]
        prompt.turn = _unmark(end if prompt.continued else end.rpartition(in_message)[2], marks)
        return prompt

    def _apply(self, messages: list[Any], settings: dict[str, Any]) -> str:
        settings = settings | {"chat_template": self._source, "tokenize": False}
        try:
            return str(self._hf.apply_chat_template(messages, **settings))
        except Exception as error:  # a template can raise anything
            raise RequestError(
                f"the chat template failed: {first_line(error)}.", "messages"
            ) from None

    def _mark_message(self, message: dict[str, Any], mark: str) -> dict[str, Any]:
        marked: dict[str, Any] = self._mark(message, mark)
        if message["role"] == "assistant":  # whose thoughts and calls may come back as content
            for marker in MARKERS:
                marked["content"] = marked["content"].replace(self._mark(marker, mark), marker)
        return marked

    def _mark(self, value: Any, mark: str) -> Any:
        if isinstance(value, Mapping):
            return {self._mark(key, mark): self._mark(each, mark) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self._mark(each, mark) for each in value]
        if not isinstance(value, str) or value in self._named:
            return value
        if value.strip().strip(_SIGNS).lower() in self._cores:
            value = value.replace(value.strip(), value.strip() + mark)
        for sign in self._marked:
            value = value.replace(sign, sign + mark)
        return value

    def _own(self, rendered: str, marks: tuple[str, str]) -> Iterable[tuple[int, str]]:
        """The control tokens that the template made."""
        forms = _forms(marks)
        found = self._controls.find(rendered)
        return ((at, each) for at, each in found if not rendered.startswith(forms, at + len(each)))

    def _spells_a_control(self, text: str, rendered: str, marks: tuple[str, str]) -> bool:
        if self._controls.folded or rendered is text:
            return self._controls.folded
        found = self._controls.find(text), self._own(rendered, marks)
        return any(a != b for (_, a), (_, b) in itertools.zip_longest(*found, fillvalue=(0, "")))

    def _alias(self, rendered: str, marks: tuple[str, str]) -> str:
        aliased, done = io.StringIO(), 0
        for start, control in self._own(rendered, marks):
            aliased.write(rendered[done:start] + self._controls.alias(control))
            done = start + len(control)
        return _unmark(aliased.getvalue() + rendered[done:], marks)


def _new_marks(text: str) -> tuple[str, str]:
    """Of ideographs, which have no case, and which `trim` and `repr` leave alone."""
    while True:
        a, b, c, d = (chr(0x4E00 + each) for each in secrets.SystemRandom().sample(range(20000), 4))
        if not any(form in text for form in _forms((a + b, c + d))):
            return a + b, c + d


def _forms(marks: tuple[str, str]) -> tuple[str, ...]:
    return (*marks, *(json.dumps(mark)[1:-1] for mark in marks))


def _unmark(text: str, marks: tuple[str, str]) -> str:
    for form in _forms(marks):
        text = text.replace(form, "")
    return text


def _size(value: Any, depth: int = 0) -> int:
    """About the most characters that a template makes of a value."""
    if depth > 128:
        raise RequestError("the conversation is nested too deeply. Flatten it.", "messages")
    own = 8 * (depth + 1)
    if isinstance(value, Mapping):
        return own + sum(len(str(key)) + _size(each, depth + 1) for key, each in value.items())
    if isinstance(value, list | tuple):
        return own + sum(_size(each, depth + 1) for each in value)
    return own + (len(value) if isinstance(value, str) else 0)
