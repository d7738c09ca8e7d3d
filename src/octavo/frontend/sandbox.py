"""Runs a chat template in Jinja's sandbox, to the text that Transformers would give."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, ext, nodes
from jinja2.exceptions import SecurityError
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_THOUGHT = ("reasoning_content", "thinking", "reasoning")  # its names, the first of which wins
_STOP = "THE_MODEL_GOES_ON_HERE"


def render(source: str, messages: list[Any], variables: Mapping[str, Any]) -> str:
    """Raises whatever the template does."""
    given = {"tools": None, "documents": None, "add_generation_prompt": False, **variables}
    continued = given.pop("continue_final_message", False)
    if given["tools"] is not None:
        given["tools"] = list(map(_schema, given["tools"]))
    if not all(isinstance(each, dict) for each in given["documents"] or ()):
        raise TypeError("each of the documents must be an object")
    template, given = compiled(source), _data(given)
    messages = [_data(_message(each)) for each in messages]
    if not continued:
        return template.render(messages=messages, **given)
    if given["add_generation_prompt"]:
        raise ValueError("give continue_final_message or add_generation_prompt, not both")
    begun = _add_stop(messages[-1], continued if isinstance(continued, str) else "content")
    text = template.render(messages=messages, **given)
    before, stop, after = text.rpartition(_STOP)
    if not stop or begun.strip() not in text:
        raise ValueError("it does not show the message that continue_final_message continues")
    return before if after.startswith(" ") else before.rstrip()  # as the template would trim it


@functools.lru_cache(maxsize=8)
def compiled(source: str) -> Template:
    jinja = ImmutableSandboxedEnvironment(
        extensions=[ext.loopcontrols, _Generation], lstrip_blocks=True, trim_blocks=True
    )
    jinja.filters["tojson"] = _to_json
    jinja.globals.update(
        dict=_Dicts(),
        namespace=_namespace,
        raise_exception=_refuse,
        strftime_now=lambda format: datetime.now().strftime(format),
    )
    return jinja.from_string(source)


def _message(message: Mapping[str, Any]) -> dict[str, Any]:
    """Templates ask whether a field is there, and know a thought by several names."""
    fields = {key: value for key, value in message.items() if value is not None}
    if (name := next((key for key in _THOUGHT if key in fields), None)) is None:
        return fields
    return {"thinking": fields[name]} | fields | {"reasoning_content": fields[name]}


def _add_stop(message: dict[str, Any], key: str) -> str:
    """Marks where a field's text ends, with a space that shows any trimming. Returns the text."""
    holder, keys = message, [key]
    if isinstance(parts := message.get(key), list | tuple):
        holder, keys = next((each for each in parts[::-1] if "text" in each), {}), ["text"]
    elif key in _THOUGHT:
        keys = [key, *(each for each in _THOUGHT if message.get(each) == message.get(key))]
    if not isinstance(text := holder.get(keys[0]), str):
        raise ValueError(f"the last message has no {key} for continue_final_message to continue")
    holder.update(dict.fromkeys(keys, f"{text}{_STOP} "))
    return text


def _schema(tool: Any) -> dict[str, Any]:
    if isinstance(tool, dict):
        return tool
    if not (inspect.isfunction(tool) or inspect.ismethod(tool)):
        raise TypeError("each of the tools must be a JSON schema or a function")
    from transformers.utils.chat_template_utils import get_json_schema

    return get_json_schema(tool)


def _data(value: Any) -> Any:
    """A copy in built-in types, so that a template can call no method of the caller's objects."""
    match value:
        case None | bool():
            return value
        case str():
            return str.__str__(value)  # an enum's own would give its name
        case int() | float():
            return int(value) if isinstance(value, int) else float(value)
        case Mapping():
            return dict(zip(map(_data, value), map(_data, value.values()), strict=True))
        case list() | tuple():
            return (list if isinstance(value, list) else tuple)(map(_data, value))
    if type(value).__module__ == "numpy" and not hasattr(value, "__len__"):  # a scalar
        return _data(value.item())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _data({each.name: getattr(value, each.name) for each in dataclasses.fields(value)})
    if callable(dump := getattr(value, "model_dump", None)):  # Pydantic's
        return _data(dump())
    return f"<{type(value).__name__}>"


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML, and sorts."""
    layout = {"indent": indent, "separators": separators}
    return json.dumps(value, sort_keys=sort_keys, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


class _Generation(ext.Extension):
    """`{% generation %}` shows trainers what the model wrote, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        parser.stream.skip()
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Dicts:
    """Stands for `dict`, whose unbound methods the sandbox would let change a value."""

    __call__: Any = staticmethod(dict)
    fromkeys = staticmethod(dict.fromkeys)


class _Namespace(Namespace):
    """Jinja calls hooks such as `__html__` outside the sandbox, so a template may not set any."""

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace may not hold {name}")
        super().__setitem__(name, value)


def _namespace(*pairs: Any, **values: Any) -> Namespace:
    made = _Namespace()
    for name, value in dict(*pairs, **values).items():
        made[name] = value
    return made
