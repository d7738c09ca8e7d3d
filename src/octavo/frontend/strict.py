"""Writes the grammar of a reply that is free until a call begins, and then follows its schema.

`tools.py` reads every call that it allows, and finds no other in its free text.
"""

import itertools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from octavo.frontend.formats import ARGS, FORMATS, FUNCTION, THOUGHTS, Layout, ToolFormat

Schema = Mapping[str, Any]

_TAG = re.compile(r"(<[^<> ]+>|\[[/A-Z_]+\])")
_TERMINALS = [r"TEXT: /(.|\n)*/", r"SPACE: /[ \n]{1,8}/"]
_BARE_CALL = r"/\s*([{\[]|<function=)(.|\n)*/"
_ANY_KEY = '/[A-Za-z0-9_.-]+|"[A-Za-z0-9_.-]+"/'
_ANNOTATIONS = {"title", "description", "default", "examples", "$defs", "definitions", "$schema"}
_OBJECT = {"type", "properties", "required", "additionalProperties"}


def reply_grammar(
    format: ToolFormat,
    tools: Mapping[str, Schema],
    several: bool,
    answer: Schema | None,
    special: Callable[[str], int | None],
) -> str:
    """A Lark grammar for text and then calls or, with the schema of an `answer`, one of the two.

    `special` gives the id of a tag that is a special token.
    """
    writer = _Writer(format, special)
    write = writer.harmony if format is FORMATS["openai"] else writer.tagged
    write(tools, several, f"%json {json.dumps(answer)}" if answer is not None else None)
    return "\n".join([*writer.rules, *_TERMINALS])


class _Writer:
    def __init__(self, format: ToolFormat, special: Callable[[str], int | None]) -> None:
        self.rules: list[str] = []
        self._format, self._special = format, special
        self._layout = FUNCTION if "<function=" in format.signs else format.layout

    def tagged(self, tools: Mapping[str, Schema], several: bool, answer: str | None) -> None:
        format = self._format
        calls = [self._calls(name, schema) for name, schema in tools.items()]
        first = self._either([form for forms in calls for form in forms.values()])
        # Without an opener of its own, a call that begins with its name would be text.
        listed = self._either([forms[False] for forms in calls if False in forms])
        more = f"(/[,;]/? SPACE? {listed})*" if several and listed else ""
        group = f"{first} {more}"
        if not self._layout.call:
            group = f'({group} | "[" SPACE? {listed} {more} SPACE? "]")'
        group = self._rule(f"SPACE? {group} SPACE? {self._spell(format.closer)}")
        opener = self._either(list(map(self._spell, format.openers)))
        rest = f"(SPACE? {opener} {group})*" if several else ""
        if answer:
            start = f"SPACE? {self._rule(answer)} | SPACE? {opener} {group} {rest}"
        else:
            text = "HEAD" if format.bare else "TEXT"
            self.rules += [f"HEAD: TEXT & ~{_BARE_CALL}"] * format.bare
            leads = self._either([self._until(text, each) for each in format.openers])
            # Without a reasoning parser, a thought is part of the text.
            tags = sorted({tag for each in THOUGHTS.values() for tag in each.markers})
            thought = self._either([self._spell(t) for t in tags if self._special(t) is not None])
            start = f"({text} {thought})* " * bool(thought) + f"({text} | {leads} {group} {rest})"
        if format.bare and listed:
            start += f' | SPACE? ({listed} {more} | "[" SPACE? {listed} {more} SPACE? "]")'
        self.rules.append(f"start: {start}")

    def harmony(self, tools: Mapping[str, Schema], several: bool, answer: str | None) -> None:
        """A call ends the turn, so there is never more than one."""
        channel, body = self._spell("<|channel|>"), self._spell("<|message|>")
        kind = self._rule(f'" "? {self._spell("<|constrain|>")} "json" | " json"')
        calls = []
        for name, schema in tools.items():
            to = _quote(f" to=functions.{name}")
            header = f'({to} {channel} "commentary" | {channel} "commentary" {to}) {kind}?'
            calls.append(f"{header} {body} {self._json(schema)}")
        aside = f'{channel} ("analysis" | "commentary") {body} TEXT'
        final = f'{channel} "final" {body} {self._rule(answer) if answer else "TEXT"}'
        onward = self._spell("<|end|><|start|>assistant")
        self.rules.append(f"start: ({aside} {onward})* ({final} | {self._either(calls)})")

    def _calls(self, name: str, schema: Schema) -> dict[bool, str]:
        """The ways to call a tool, by whether they begin with its name."""
        format, quoted = self._format, _quote(name)
        if (layout := self._layout).call:
            call = self._picture(
                layout.call,
                NAME=f'{quoted} | {_quote(quoted)} | "functions." {quoted} /:[0-9]{{1,4}}/',
                ARGUMENTS=(layout.pair and self._pairs(layout, schema)) or self._json(schema),
            )
            return {layout.call.startswith("NAME"): call}
        arguments = self._json(schema)
        # In JSON's own lexemes, or the longer ones would keep out an answer that begins alike.
        key = '("\\"arguments\\"" | "\\"parameters\\"") ":"'
        head = f'"{{" SPACE? "\\"name\\"" ":" SPACE? {_quote(quoted)} "," SPACE? {key} SPACE?'
        forms = {False: self._rule(f'{head} {arguments} SPACE? "}}"')}
        if format.name_first:
            forms[True] = f"{quoted} {self._spell(ARGS)}? {arguments}"
        return forms

    def _pairs(self, layout: Layout, schema: Schema) -> str | None:
        """Arguments between tags, if text without quotes can be held to their schema."""
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if (
            not schema.keys() <= _OBJECT | _ANNOTATIONS
            or not (isinstance(properties, dict) and isinstance(required, list))
            or not all(isinstance(key, str) and key in properties for key in required)
            or not all(re.fullmatch(r"[\w.-]+", key) for key in properties)
        ):
            return None
        head, closer = layout.pair.split(" VALUE ")
        padding, pairs = _quote(layout.padding) if layout.padding else "", []
        if not properties and schema.get("additionalProperties") is not False:
            anything = self._value({"type": "string"}, {}, layout, closer)
            return f"({self._picture(head, KEY=_ANY_KEY)} {anything} SPACE?)*"
        shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        for key, wanted in properties.items():
            if not (value := self._value(wanted, shared, layout, closer)):
                return None
            named = self._picture(head, KEY=f"{_quote(key)} | {_quote(_quote(key))}")
            pairs.append(f"({named} {padding} {value} SPACE?)" + "?" * (key not in required))
        return " ".join(pairs) or "SPACE?"

    def _value(self, wanted: Any, shared: Schema, layout: Layout, closer: str) -> str | None:
        """A value and the tag that ends it."""
        if not isinstance(wanted, dict) or '"$ref": "#"' in json.dumps(wanted):
            return None
        bare = {key: wanted[key] for key in wanted.keys() - _ANNOTATIONS}
        end = self._spell(layout.padding + closer)
        match bare:
            case {"type": "integer" | "number" | "boolean" | "array" | "object"}:
                return f"{self._json({**wanted, **shared})} {end}"
            case {"type": "string", "enum": [_, *_] as words} if len(bare) == 2 and all(
                isinstance(word, str) and re.fullmatch(r"[^<\n]+", word) for word in words
            ):
                return f"({' | '.join(map(_quote, words))}) {end}"
        nullable = {"anyOf": [{"type": "string"}, {"type": "null"}]}, {"type": ["string", "null"]}
        if bare not in ({"type": "string"}, *nullable):
            return None
        if layout.padding:  # the parser also ends such a value at the next line's tag
            return self._until(r"(TEXT & ~/(.|\n)*\n(<parameter=|<\/function>)(.|\n)*/)", closer)
        return self._until("TEXT", closer)

    def _until(self, text: str, tag: str) -> str:
        """Free text and a tag, which counts however it is spelt."""
        spelt = self._rule(f"{text} {_quote(tag)}", "[lazy]")
        token = self._special(tag)
        return spelt if token is None else f"({spelt} | {text} <[{token}]>)"

    def _picture(self, picture: str, **holes: str) -> str:
        """A name or a key follows its tag at once, and runs to a tag or the line's end."""
        parts = []
        for before, word in itertools.pairwise(["", *picture.split()]):
            if before == "NAME" and word not in holes and word[0] not in "<>":
                parts.append(_quote("\n"))
            elif before and word not in ("NAME", "KEY"):
                parts.append("SPACE?")
            parts.append(f"({holes[word]})" if word in holes else self._spell(word))
        return self._rule(" ".join(parts))

    def _spell(self, text: str) -> str:
        parts = filter(None, _TAG.split(text))
        spelt = (
            _quote(p) if (token := self._special(p)) is None else f"<[{token}]>" for p in parts
        )
        return " ".join(spelt)

    def _json(self, schema: Schema) -> str:
        return self._rule(f"%json {json.dumps(schema)}")

    def _either(self, options: list[str]) -> str:
        return self._rule(" | ".join(options)) if options else ""

    def _rule(self, body: str, traits: str = "") -> str:
        name = f"rule_{len(self.rules)}"
        self.rules.append(f"{name}{traits}: {body}")
        return name


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
