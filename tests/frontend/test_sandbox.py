"""Chat templates give the text that they give in Transformers, or fail where they fail there."""

import dataclasses
import enum

import numpy as np
import pydantic
import pytest
from jinja2 import TemplateError

from octavo.frontend import sandbox

LOOP = "{% for m in messages %}<{{ m.role }}>{{ m.content FILTER }}</>{% endfor %}"
PARTS = "{% for m in messages %}{% for p in m.content %}[{{ p.text }}]{% endfor %}{% endfor %}"
THOUGHTS = "{% for m in messages %}{{ m.reasoning_content }}|{{ m.content }}{% endfor %}"
HELLO = [{"role": "user", "content": "Köln <b> "}]


class Colour(str, enum.Enum):  # noqa: UP042
    RED = "red"


@dataclasses.dataclass
class Point:
    x: int


class Model(pydantic.BaseModel):
    y: float


def weather(city: str):
    """Tells the weather.

    Args:
        city: Where.
    """


@pytest.fixture
def oracle(both):
    return lambda source, messages, variables: both[1].apply_chat_template(
        messages, chat_template=source, tokenize=False, **variables
    )


@pytest.mark.parametrize(
    "source",
    [
        "  {% if messages %}\n a\n  {% endif %}\nb\n",
        "{{ tools }} {{ documents }} {{ add_generation_prompt }} {{ missing is defined }}",
        "{{ messages | tojson }} {{ messages | tojson(indent=2, sort_keys=true) }}",
        "{{ messages | tojson(true, separators=(',', ':')) }}",
        "{% for i in range(5) %}{% if i == 1 %}{% continue %}{% elif i == 3 %}{% break %}"
        "{% endif %}{{ i }}{% endfor %}",
        "{% set a = 1 %}{% for m in messages %}{%- generation -%} {% set a = 2 %}{{ m.content }}"
        "{{ loop.index }}{% endgeneration %}\n{{ a }}{% endfor %}",
        "{% set n = namespace({'a': 1}, b=2) %}{% set n.a = n.a + n.b %}{{ n.a }}",
        "{{ dict(messages[0], a=1) }} {{ dict.fromkeys('ab', 0) }}",
        "{{ strftime_now('%Y') }}",
    ],
)
def test_templates_have_the_same_language(oracle, source):
    assert sandbox.render(source, HELLO, {}) == oracle(source, HELLO, {})


@pytest.mark.parametrize(
    ("fields", "variables"),
    [
        ({"name": None, "deep": {"kept": None}}, {}),
        ({"reasoning": "a"}, {}),
        ({"thinking": "a", "reasoning_content": None}, {}),
        ({"reasoning": "a", "thinking": "b", "reasoning_content": ""}, {}),
        ({"objects": [Point(1), Model(y=2), object()]}, {"x": (Colour.RED, np.float32(0.5), True)}),
        ({}, {"tools": [weather, {"type": "function"}], "documents": [{"text": "a"}]}),
    ],
)
def test_templates_see_the_same_values(oracle, fields, variables):
    given = "{{ messages }} {{ x }} {{ tools }} {{ documents }}", [HELLO[0] | fields], variables
    assert sandbox.render(*given) == oracle(*given)


@pytest.mark.parametrize(
    ("source", "last", "field"),
    [
        (LOOP.replace("FILTER", ""), {"content": "It is \n"}, True),
        (LOOP.replace("FILTER", "| trim"), {"content": " It is \n"}, True),
        (LOOP.replace("FILTER", "| trim"), {"content": ""}, True),
        (PARTS, {"content": [{"text": "a"}, {"text": "b "}, {"type": "other"}]}, True),
        (THOUGHTS, {"content": "", "reasoning": "So "}, "reasoning"),
    ],
)
def test_a_final_message_is_continued_at_the_same_place(oracle, source, last, field):
    given = source, [*HELLO, {"role": "assistant"} | last], {"continue_final_message": field}
    assert sandbox.render(*given) == oracle(*given)


@pytest.mark.parametrize(
    ("source", "variables"),
    [
        ("{{ raise_exception('no') }}", {}),
        ("{{ messages.append(1) }}", {}),
        ("{{ messages.__class__.__name__ }}", {}),
        ("{{ dict.clear(messages[0]) }}", {}),
        ("{{ namespace(__html__=1) }}", {}),
        ("{% set n = namespace() %}{% set n._a = 1 %}", {}),
        ("a", {"messages": []}),
        ("a", {"tools": ["a"]}),
        ("a", {"documents": ["a"]}),
        ("no content", {"continue_final_message": True}),
        (LOOP.replace("FILTER", "| upper"), {"continue_final_message": True}),
        (THOUGHTS, {"continue_final_message": "reasoning_content"}),
        (THOUGHTS, {"continue_final_message": True, "add_generation_prompt": True}),
    ],
)
def test_the_same_is_refused(oracle, source, variables):
    for render in (oracle, sandbox.render):
        with pytest.raises((TemplateError, TypeError, ValueError)):
            render(source, HELLO, variables)
