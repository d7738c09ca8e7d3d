"""Each family's calls and thoughts. The writers here follow the families' chat templates."""

import json
import random

import pytest
from server.test_parsers import characters_handled, cut

from octavo.frontend.formats import FORMATS, THOUGHTS
from octavo.frontend.harmony import as_tags
from octavo.frontend.reasoning import Thought
from octavo.frontend.tools import ToolParser

TYPES = {"s": "string", "n": "integer", "b": "boolean", "l": "array", "o": "object"}
TOOLS = {"f": {"properties": {key: {"type": kind} for key, kind in TYPES.items()}}, "g.h": {}}
Q = '<|"|>'


def plain(value):
    return value if isinstance(value, str) else json.dumps(value)


def tagged(head, pair, tail):
    def write(name, arguments):
        pairs = (pair.format(key, plain(value)) for key, value in arguments.items())
        return head.format(name) + "".join(pairs) + tail

    return write


def in_json(form):
    return lambda name, arguments: form.format(name, json.dumps(arguments))


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma, value)) + "]"
    return Q + value + Q if isinstance(value, str) else json.dumps(value)


def python(name, arguments):
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


def wide(text):
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("_", "▁")


OBJECT = in_json('{{"name": "{}", "arguments": {}}}')
QWEN = tagged(
    "<tool_call>\n<function={}>\n",
    "<parameter={}>\n{}\n</parameter>\n",
    "</function>\n</tool_call>",
)
GLM_PAIR = "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n"
DEEPSEEK = wide("<|tool_calls_begin|>{}<|tool_calls_end|>")
# What is around the calls, what is between them, and one call.
WRITERS = {
    "granite": ("<|tool_call|>[{}]", ", ", OBJECT),
    "hermes": ("<tool_call>\n{}\n</tool_call>", "\n</tool_call>\n<tool_call>\n", OBJECT),
    "llama3_json": ("<|python_tag|>{}", "; ", OBJECT),
    "mistral": ("{}", "", in_json("[TOOL_CALLS]{}[ARGS]{}")),
    "qwen3_coder": ("{}", "\n", QWEN),
    "qwen3_xml": ("{}", "\n", QWEN),
    "glm45": ("{}", "\n", tagged("<tool_call>{}\n", GLM_PAIR, "</tool_call>")),
    "glm47": ("{}", "", tagged("<tool_call>{}", GLM_PAIR.replace("\n", ""), "</tool_call>")),
    "minimax_m2": (
        "<minimax:tool_call>\n{}</minimax:tool_call>",
        "",
        tagged('<invoke name="{}">\n', '<parameter name="{}">{}</parameter>\n', "</invoke>\n"),
    ),
    "gemma4": ("{}", "", lambda name, each: f"<|tool_call>call:{name}{gemma(each)}<tool_call|>"),
    "openai": (
        "{}",
        "<|call|>",
        in_json("<|start|>assistant to=functions.{}<|channel|>commentary json<|message|>{}"),
    ),
    "kimi_k2": (
        "<|tool_calls_section_begin|>{}<|tool_calls_section_end|>",
        "",
        in_json("<|tool_call_begin|>functions.{}:0<|tool_call_argument_begin|>{}<|tool_call_end|>"),
    ),
    "deepseek_v3": (
        DEEPSEEK,
        "\n",
        in_json(
            wide("<|tool_call_begin|>function<|tool_sep|>{}\n```json\n{}\n```<|tool_call_end|>")
        ),
    ),
    "deepseek_v31": (
        DEEPSEEK,
        "",
        in_json(wide("<|tool_call_begin|>{}<|tool_sep|>{}<|tool_call_end|>")),
    ),
    "lfm2": ("<|tool_call_start|>[{}]<|tool_call_end|>", ", ", python),
    "pythonic": ("[{}]", ", ", python),
}
# The reasoning parser that goes with a format, and a thought and some content as it reads them.
PREFACES = dict.fromkeys(WRITERS, ("qwen3", "<think>\nHm.\n</think>\n\n{}")) | {
    "granite": ("granite", "Here is my thought process:\nHm.\nHere's my response:\n{}"),
    "mistral": ("mistral", "[THINK]Hm.[/THINK]{}"),
    "gemma4": ("gemma4", "<|channel>thought\nHm.\n<channel|>{}"),
    "openai": (
        "openai_gptoss",
        "<|channel|>analysis<|message|>Hm.<|end|>"
        "<|start|>assistant<|channel|>commentary<|message|>{}<|end|>",
    ),
}
TEXTS = ["", "7", "true", " a\n", "\n\n", 'x, "y": }] \\', "<b> & it's", "</tool_call>", "Kö 😀"]


def write(format, calls):
    around, between, call = WRITERS[format]
    return around.format(between.join(call(*each) for each in calls))


def read(format, pieces, tools=TOOLS):
    """The thought, the content and the calls, through both parsers as in a server."""
    thoughts = Thought(THOUGHTS[PREFACES[format][0]], False, FORMATS[format]).parser()
    parser, thought, content, calls = ToolParser(FORMATS[format], tools), "", "", []
    for piece, final in [*((piece, False) for piece in pieces), ("", True)]:
        more, answer = thoughts.push(piece, final)
        text, parts = parser.push(answer, final)
        thought, content = thought + more, content + text
        for part in parts:
            calls += [[part.name, ""]] if part.name is not None else []
            calls[part.index][1] += part.arguments
    return thought, content, calls


def read_cut(format, text, draw=None, tools=TOOLS):
    """Also checks that it is the same by characters, and in random pieces."""
    draw = draw or random.Random(0)
    text = as_tags(text) if format == "openai" else text
    whole = read(format, [text], tools)
    assert read(format, text, tools) == whole
    assert read(format, cut(text, draw.choices(range(999), k=9)), tools) == whole
    return whole


def loaded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


def random_call(draw):
    values = {
        "s": draw.choice(TEXTS),
        "n": draw.randint(-9, 99),
        "b": draw.random() < 0.5,
        "l": draw.sample([1.5, None, [], {"k": False}, *TEXTS], 3),
        "o": {"a b": draw.choice(TEXTS), "c": {}},
    }
    keys = draw.sample(list(values), draw.randint(0, 3))
    return ("f", {key: values[key] for key in keys}) if keys else ("g.h", {})


ROUNDS = [4, pytest.param(300, marks=pytest.mark.exhaustive)]


@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize("format", FORMATS)
def test_written_calls_are_read_back_after_a_thought(format, rounds):
    draw = random.Random(format)
    for _ in range(rounds):
        calls = [random_call(draw) for _ in range(draw.randint(1, 3))]
        aside = "" if format == "pythonic" else draw.choice(["", "Look."])
        text = PREFACES[format][1].format(aside) + write(format, calls)
        thought, content, found = read_cut(format, text, draw)
        assert (thought, content, loaded(found)) == ("Hm.", aside, calls)


@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize("format", FORMATS)
def test_damaged_text_is_read_alike_however_it_is_cut(format, rounds):
    draw = random.Random(format)
    for _ in range(3 * rounds):
        preface = PREFACES[format][1].format("") * (format == "openai" or draw.random() < 0.3)
        text = preface + write(format, [random_call(draw), random_call(draw)])
        for _ in range(draw.randint(1, 3)):
            at, other = (draw.randint(0, len(text)) for _ in range(2))
            stray = text[other:][: draw.choice([0, 12, 999])]
            text = text[:at] + stray + text[at + draw.randint(0, 9) :]
        _, content, calls = read_cut(format, text, draw)
        assert calls or preface or content == text


@pytest.mark.parametrize("format", sorted(FORMATS.keys() - {"openai"}))
def test_a_call_that_is_cut_off_is_text_or_the_start_of_its_arguments(format):
    text = write(format, [("f", {"s": "a b", "n": 7})])
    for length in range(len(text)):
        _, content, calls = read(format, [text[:length]])
        assert [name for name, _ in calls] == ["f"] if calls else content == text[:length]
        assert all(arguments.startswith("{") for _, arguments in calls)


@pytest.mark.parametrize("format", ["qwen3_coder", "glm45", "minimax_m2", "gemma4", "openai"])
def test_a_string_is_passed_on_before_it_ends(format):
    thoughts = Thought(THOUGHTS[PREFACES[format][0]], False, FORMATS[format]).parser()
    answer = thoughts.push(as_tags(write(format, [("f", {"s": "one two"})])).partition("wo")[0])[1]
    (part,) = ToolParser(FORMATS[format], TOOLS).push(answer)[1]
    assert part.arguments == '{"s": "one t'


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"oneOf": [{"type": "string"}, {"type": "number"}]}, "7", 7),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"const": "true"}, "true", "true"),
        ({"$ref": "#/$defs/code"}, "0150", "0150"),
        ({"allOf": [{"$ref": "#/$defs/code"}]}, "12", "12"),
        ({"$ref": "#/properties/x"}, "12", 12),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "1e999", "1e999"),
        pytest.param({"type": "number"}, "1" * 400 + "+1j", "1" * 400 + "+1j", id="overflow"),
        ({"type": 3, "anyOf": None}, "1.5", 1.5),
        (None, "a b", "a b"),
    ],
)
def test_a_value_takes_its_type_from_the_schema(schema, text, expected):
    tools = {"f": {"properties": {"x": schema}, "$defs": {"code": {"type": "string"}}}}
    written = {name: write(name, [("f", {"x": text})]) for name in ("qwen3_xml", "glm47")}
    for format, call in (written | {"gemma4": f"<|tool_call>call:f{{x:{text}}}"}).items():
        assert read(format, [call], tools)[2] == [["f", json.dumps({"x": expected})]]


@pytest.mark.parametrize(
    ("format", "text", "content", "calls"),
    [
        ("granite", '<tool_call>[{"name": "x"}] Done.', "Done.", [("x", {})]),
        ("granite", '[{"name": "f", "arguments": {"n": 1}}]', "", [("f", {"n": 1})]),
        ("granite", '[{"name": "Ann"}]', '[{"name": "Ann"}]', []),
        ("glm45", "Use <tool_call> and then </tool_call>.", None, []),
        ("glm45", '<tool_call>f\n{"n": 1}</tool_call>', "", [("f", {"n": 1})]),
        ("qwen3_coder", "<tool_call><function=f>oops</function>", None, []),
        (
            "qwen3_coder",
            "<tool_call><function=f>\n<parameter=s>\na\n<parameter=n>\n1\n</function></tool_call>",
            "",
            [("f", {"s": "a", "n": 1})],
        ),
        ("gemma4", f"<|tool_call>call:f{{n: {Q}1{Q} }}<tool_call|>", "", [("f", {"n": 1})]),
        ("gemma4", '<|tool_call>call:f{"s": "a,b", o:None}', "", [("f", {"s": "a,b", "o": None})]),
        ("gemma4", f"<|tool_call>call:f{{l:[1, ],s:{Q}a{Q},}}", "", [("f", {"l": [1], "s": "a"})]),
        ("gemma4", "<|tool_call>call:<tool_call|>", None, []),
    ],
)
def test_what_models_miswrite(format, text, content, calls):
    _, found, written = read_cut(format, text)
    assert (found, loaded(written)) == (text if content is None else content, calls)


THINK = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
CALL = [["f", '{"n": 1}']]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (THINK + "<|channel|>final<|message|> A\n<|return|>", ("Hm.", " A\n", [])),
        (THINK + THINK + "<|channel|>final<|message|>A", ("Hm.\nHm.", "A", [])),
        ("<|channel|>final <|constrain|>json<|message|>{}", ("", "{}", [])),
        (
            '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n": 1}',
            ("", "", CALL),
        ),
        (' to=functions.f<|channel|>commentary json<|message|>{"n": 1}<|call|>', ("", "", CALL)),
        (THINK + '<|channel|>analysis to=functions.f code<|message|>{"n": 1}', ("Hm.", "", CALL)),
        ('<|channel|>commentary to=f<|channel|>commentary<|message|>{"n": 1}', ("", "", CALL)),
        ("<|channel|>analysis to=python code<|message|>1 + 1", ("1 + 1", "", [])),
        ("<|channel|>analysis<|message|>Hm.<|channel|>final<|message|>A", ("Hm.", "A", [])),
        (THINK + "<|channel|>comment", ("Hm.", "", [])),
        (THINK + "<|channel|>final It rains.", ("Hm.", "It rains.", [])),
        (" It rains.", ("", " It rains.", [])),
        ("to=5 it is.", ("", "to=5 it is.", [])),
        (
            '<|channel|>commentary to=functions.f<|constrain|>json<|message|>{"n": 1}',
            ("", "", CALL),
        ),
        (THINK + "<|channel|>commentary to=functions.get_w", ("Hm.", "", [])),
        (THINK + " to=functions.f<|channel|>commentary json", ("Hm.", "", [])),
        (" to=functions.f<|message|>", ("", "", [["f", "{}"]])),
        (" to=functions.f<|message|> <|call|>", ("", "", [["f", "{}"]])),
        ("<|channel|>commentary to=python code<|message|>print(1)", ("", "print(1)", [])),
        (' to=f<|message|>{"s": "a<|end|><|message|>B', ("", "B", [["f", '{"s": "a']])),
        ("<|channel|>final<|message|>A<|constrain|><|message|>B", ("", "AB", [])),
    ],
)
def test_harmonys_channels(text, expected):
    assert read_cut("openai", text) == expected


def test_without_tools_a_harmony_call_leaves_its_body_as_content():
    parser = Thought(THOUGHTS["openai_gptoss"], False).parser()
    assert parser.push(as_tags(THINK + " to=functions.f<|message|>{}"), final=True) == ("Hm.", "{}")


@pytest.mark.parametrize("format", ["glm45", "minimax_m2", "gemma4", "mistral"])
def test_a_call_ends_a_thought_that_was_never_closed(format):
    text = PREFACES[format][1].partition("Hm.")[0] + "Hm." + write(format, [("f", {"n": 1})])
    assert read_cut(format, text) == ("Hm.", "", CALL)


@pytest.mark.parametrize(
    ("format", "start", "unit"),
    [
        ("glm45", "<tool_call>f<arg_key>l</arg_key><arg_value>", "a"),
        ("glm45", "", "<tool_call>a "),
        ("qwen3_coder", "<tool_call><function=f><parameter=s>", "\n"),
        ("gemma4", "<|tool_call>call:f{l:", "["),
        (None, "<|channel|>", "a"),
        (None, "", "<|message|>a<|end|>"),
    ],
)
def test_the_work_of_parsing_is_linear(format, start, unit):
    def work(count):
        harmony = Thought(THOUGHTS["openai_gptoss"], False).parser()
        parser = ToolParser(FORMATS[format], TOOLS) if format else harmony
        return characters_handled(parser, as_tags(start + unit * count))

    work(2)  # compiles the patterns
    count = 100 // len(unit)
    assert work(4 * count) < 4.2 * work(count)
