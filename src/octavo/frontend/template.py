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

from octavo.frontend import pretrained
from octavo.frontend.controls import Controls
from octavo.frontend.formats import HARMONY, MARKERS, THOUGHTS
from octavo.frontend.history import changes_for
from octavo.frontend.messages import LONGEST, calls_start, plain_messages, written_size
from octavo.frontend.repairs import completed, render_repaired
from octavo.frontend.windows import Reserve
from octavo.spec.errors import RequestError, first_line
from octavo.spec.sampling import valid_text

_COPIES = 7  # of a rendered text that may be alive at once
_STRIDE = 2**18
_LONGEST_CORE = 256
_MOST_CONTROLS = 2**19
_ROLES = {"system", "developer", "user", "assistant", "tool"}
_WRITTEN = ("content", "reasoning", "reasoning_content", "thinking")  # may hold thoughts and calls
_SIGNS = "<>[]/|\uff5c"
_PHRASES = [each.starts[0] for each in THOUGHTS.values() if not each.markers]
_CHANNEL = HARMONY.signs[0]
_PROBE = "Is this shown?"


class ChatPrompt(str):
    """A rendered conversation."""

    turn = ""  # the end of it that begins the model's turn
    continued = False  # the turn is the last message's
    phrases: tuple[str, ...] = ()  # that begin a thought, and that the template itself wrote
    aliased: tuple[Controls, str] | None = None  # for tokenizing, if its text spells a control


class Template:
    def __init__(self, tokenizer: Any, source: str, content_format: str, trusting: bool) -> None:
        """With `trusting`, the text of messages may make control tokens."""
        self._tokenizer, self._source, self._trusting = tokenizer, source, trusting
        self._controls = Controls(tokenizer, source)
        self._changes = changes_for(source)
        tokens = self._controls.ids
        bracketed = [each for each in tokens if not (each[0].isalnum() or each[-1].isalnum())]
        signs = {"<", *(each[0] for each in bracketed), *(each[-1] for each in bracketed)}
        self._marked = sorted(signs) + sorted(tokens.keys() - bracketed) + _PHRASES
        # A template may put brackets around a field, as in '<|' + role + '|>'.
        self._cores = {each.strip(_SIGNS).lower() for each in bracketed} - {""}
        self._named = _ROLES.union(re.findall(r"""[.'"](\w+)""", source)) - tokens.keys()
        self._as_parts = content_format == "openai"
        if content_format == "auto" and not self._shows_content():
            self._as_parts = True
            self._as_parts = self._shows_content()

    def render(
        self,
        messages: Any,
        variables: Mapping[str, Any],
        trusted: Mapping[str, Any],
        reserve: Reserve,
    ) -> ChatPrompt:
        """`variables` are the request's, and win over the `trusted` ones."""
        plain = plain_messages(messages, self._source, reserve)
        if (size := written_size([plain, variables])) > LONGEST:
            raise RequestError(
                f"the conversation is nested too deeply, or exceeds {LONGEST} characters when "
                "written out. Shorten it.",
                "messages",
            )
        reserve(2 * _COPIES * (size + len(self._source)))
        for change in self._changes:
            plain = change(plain)
        settings = {**trusted, **variables}
        try:
            plain, text = render_repaired(plain, lambda each: self._unmarked(each, settings))
        except RequestError:
            if (tools := completed(variables.get("tools"))) == variables.get("tools"):
                raise
            variables, settings = {**variables, "tools": tools}, settings | {"tools": tools}
            plain, text = render_repaired(plain, lambda each: self._unmarked(each, settings))
        valid_text("messages", text)

        # A mark adds two characters, also to the fields that the template does not show.
        signs = sum(map(text.count, self._marked)) + max(size - len(text), 0)
        reserve((2 if text.isascii() else 4) * _COPIES * (max(size, len(text)) + 2 * signs))
        marks = in_message, in_variable = _new_marks(text)
        marked = [self._mark_message(each, in_message) for each in plain]
        changed = {name: self._mark(value, in_variable) for name, value in variables.items()}
        rendered = text
        if marked != plain or changed != variables:
            rendered = self._apply(marked, settings | changed)

        aliased = None
        if not self._trusting and self._spells_a_control(text, rendered, marks):
            text, aliased = _unmark(rendered, marks), (self._controls, self._alias(rendered, marks))
        prompt = ChatPrompt(text)
        prompt.aliased, prompt.continued = aliased, bool(settings.get("continue_final_message"))
        prompt.turn = self._turn(rendered, marks, prompt.continued)
        prompt.phrases = tuple(each for each in _PHRASES if _has_own(rendered, each, marks))
        return prompt

    def _shows_content(self) -> bool:
        """A template that loops over parts may drop a string without a word."""
        try:
            return _PROBE in self._apply([{"role": "user", "content": _PROBE}], {})
        except RequestError:
            return False

    def _turn(self, rendered: str, marks: tuple[str, str], continued: bool) -> str:
        """What follows the last token that can end a turn, and any tag in an earlier message."""
        ends = (at + len(each) for at, each in self._own(rendered, marks) if each not in MARKERS)
        turn = rendered[max(ends, default=0) :]
        return _unmark(turn if continued else turn.rpartition(marks[0])[2], marks)

    def _unmarked(self, messages: list[Any], settings: dict[str, Any]) -> str:
        """gpt-oss's template refuses an answer that spells a header, so it is not shown one."""
        texts = [each[key] for each in messages for key in _written(each)]
        if _CHANNEL not in self._source or not any(_CHANNEL in text for text in texts):
            return self._apply(messages, settings)
        marks = _new_marks("".join(texts))
        hidden = [
            m | {key: _replace(m[key], _CHANNEL, _CHANNEL + marks[0]) for key in _written(m)}
            for m in messages
        ]
        return _unmark(self._apply(hidden, settings), marks)

    def _apply(self, messages: list[Any], settings: dict[str, Any]) -> str:
        variables = self._tokenizer.special_tokens_map | settings
        if self._as_parts:
            messages = list(map(_with_parts, messages))
        try:
            return pretrained.render(self._source, messages, variables)
        except Exception as error:  # a template can raise anything
            raise RequestError(
                f"the chat template failed: {first_line(error)}.", "messages"
            ) from None

    def _mark_message(self, message: dict[str, Any], mark: str) -> dict[str, Any]:
        marked: dict[str, Any] = self._mark(message, mark)
        for key in _written(message):
            start = calls_start(message[key])
            text, calls = message[key][:start], message[key][start:]
            if markers := [each for each in MARKERS if each in text]:
                text = self._mark(text, mark)
                for marker in markers:
                    text = _replace(text, self._mark(marker, mark), marker)
                marked[key] = text + self._mark(calls, mark)
        return marked

    def _mark(self, value: Any, mark: str) -> Any:
        if isinstance(value, Mapping):
            return {self._mark(key, mark): self._mark(each, mark) for key, each in value.items()}
        if isinstance(value, list | tuple):
            items = [self._mark(each, mark) for each in value]
            return items if isinstance(value, list) else tuple(items)
        if not isinstance(value, str) or value in self._named:
            return value
        for sign in self._marked:
            value = _replace(value, sign, sign + mark)
        if (
            len(word := value.strip()) <= _LONGEST_CORE
            and word.strip(_SIGNS).lower() in self._cores
        ):
            return value.replace(word, word + mark)
        return value

    def _own(self, rendered: str, marks: tuple[str, str]) -> Iterable[tuple[int, str]]:
        """The control tokens that the template made."""
        forms = _forms(marks)
        found = self._controls.find(rendered)
        own = ((at, each) for at, each in found if not rendered.startswith(forms, at + len(each)))
        yield from itertools.islice(own, _MOST_CONTROLS)
        if next(own, None):
            raise RequestError(
                f"the conversation has over {_MOST_CONTROLS} control tokens. Shorten it.",
                "messages",
            )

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


def _with_parts(message: dict[str, Any]) -> dict[str, Any]:
    if message["role"] == "tool" or not isinstance(text := message.get("content"), str):
        return message
    return message | {"content": [{"type": "text", "text": text}] if text else []}


def _written(message: dict[str, Any]) -> list[str]:
    """The keys of the texts that the model wrote."""
    keys = _WRITTEN if message["role"] == "assistant" else ()
    return [key for key in keys if isinstance(message.get(key), str)]


def _has_own(rendered: str, phrase: str, marks: tuple[str, str]) -> bool:
    return rendered.count(phrase) > sum(rendered.count(phrase + form) for form in _forms(marks))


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
        text = _replace(text, form, "")
    return text


def _replace(text: str, old: str, new: str) -> str:
    """In parts, as `str.replace` holds the GIL."""
    if len(text) <= _STRIDE:
        return text.replace(old, new)
    parts, start = [], 0
    while start < len(text):
        stop = start + _STRIDE
        if (across := text.find(old, stop - len(old) + 1, stop + len(old) - 1)) >= 0:
            stop = across + len(old)
        parts.append(text[start:stop].replace(old, new))
        start = stop
    return "".join(parts)
