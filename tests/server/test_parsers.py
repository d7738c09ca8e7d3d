import gc
import itertools
import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo.frontend.formats import FORMATS, THOUGHTS
from octavo.frontend.reasoning import ReasoningParser
from octavo.frontend.tools import ToolParser

TOOLS = {"f": {"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}}, "g": {}}


def parse_calls(format, pieces):
    parser, content, calls = ToolParser(FORMATS[format], TOOLS), "", []
    for piece, final in [*((piece, False) for piece in pieces), ("", True)]:
        text, parts = parser.push(piece, final)
        content += text
        for part in parts:
            calls += [[part.name, ""]] if part.name is not None else []
            calls[part.index][1] += part.arguments
    return content, calls


def parse_thinking(pieces, begun=False, midway=False):
    parser = ReasoningParser(THOUGHTS["qwen3"], begun, FORMATS["hermes"], midway)
    results = [*map(parser.push, pieces), parser.push("", final=True)]
    thought, answer = ("".join(part) for part in zip(*results, strict=True))
    assert answer in "".join(pieces)
    return thought, answer


def cut(text, points):
    points = sorted({0, len(text), *(point % (len(text) + 1) for point in points)})
    return [text[start:stop] for start, stop in itertools.pairwise(points)]


@pytest.mark.parametrize(
    ("format", "text", "content", "calls"),
    [
        ("hermes", " a < b <tool \n", " a < b <tool \n", []),
        ("hermes", "<tool_call>oops</tool_call>", "<tool_call>oops</tool_call>", []),
        ("hermes", 'A\n<tool_call>{"name": "f"', 'A\n<tool_call>{"name": "f"', []),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": 1', "", [["f", '{"a": 1']]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {}</tool_call>B', "B", [["f", "{}"]]),
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "h"}', "", [["h", '{"a": 1}']]),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{}"}</tool_call>', "", [["f", "{}"]]),
        ("llama3_json", '{"name": "Ann", "age": 3}', '{"name": "Ann", "age": 3}', []),
        ("llama3_json", "[1, 2] {", "[1, 2] {", []),
        ("llama3_json", '<|python_tag|>{"name": "f", "parameters": {}}', "", [["f", "{}"]]),
        ("llama3_json", '{"type": "function", "name": "g", "parameters": {}}', "", [["g", "{}"]]),
        ("mistral", "A[TOOL_CALLS]f{}[TOOL_CALLS]g[ARGS]{}", "A", [["f", "{}"], ["g", "{}"]]),
        ("mistral", '[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "}"}]', "", [["f", "{}"]]),
    ],
)
def test_calls_as_models_write_and_miswrite_them(format, text, content, calls):
    assert parse_calls(format, [text]) == parse_calls(format, text) == (content, calls)


def every_cut(text):
    return [text, *([text[:at], text[at:]] for at in range(len(text)))]


ARGUMENTS = {"s": "7", "n": 7}
JSON = json.dumps(ARGUMENTS)
PARAMETERS = "<parameter=s>\n7\n</parameter>\n<parameter=n>\n7\n</parameter>"
LAYOUTS = {
    "hermes": [
        f'<tool_call>\n{{"name": "f", "arguments": {JSON}}}\n</tool_call>',
        f'<tool_call>\n{{"arguments": {JSON}, "name": "f"}}\n</tool_call>',
        f'<tool_call>\n{{"name": "f", "arguments": {json.dumps(JSON)}}}\n</tool_call>',
        f'<tool_call>\n{{{{"name": "f", "arguments": {JSON}}}}}\n</tool_call>',
        f'<tool_call>[{{"name": "f", "arguments": {JSON}}}]</tool_call>',
        f'<tool_call>\n{{"name": "f", "arguments": {ARGUMENTS}}}\n</tool_call>',
        f"<tool_call>\n{{'arguments': {ARGUMENTS}, 'name': 'f'}}\n</tool_call>",
        f"<tool_call>\n<function=f>\n{PARAMETERS}\n</function>\n</tool_call>",
    ],
    "llama3_json": [
        f'{{"name": "f", "parameters": {JSON}}}',
        f'<|python_tag|>{{"type": "function", "name": "f", "parameters": {JSON}}}',
        f'{{"type": "function", "function": {{"name": "f", "parameters": {JSON}}}}}',
        '<|python_tag|>f.call(s="7", n=7)',
        '<|python_tag|>[f(s="7", n=7)]',
        f"<function=f>{JSON}</function>",
    ],
    "mistral": [
        f'[TOOL_CALLS] [{{"name": "f", "arguments": {JSON}}}]',
        f'[TOOL_CALLS][{{"name": "f", "arguments": {JSON}, "id": "a1b2c3d4e"}}]',
        f'[TOOL_CALLS][{{"id": "a1b2c3d4e", "name": "f", "arguments": {JSON}}}]',
        f"[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{JSON}",
        f"[TOOL_CALLS] f[ARGS] {JSON}",
        f"[TOOL_CALLS]f[ARGS]{json.dumps(JSON)}",
        f"[TOOL_CALLS]f{JSON}",
    ],
}


@pytest.mark.parametrize(("format", "text"), [(k, text) for k in LAYOUTS for text in LAYOUTS[k]])
def test_each_layout_of_a_call_is_read_wherever_it_is_cut(format, text):
    for pieces in every_cut(f"{text}\n{text}"):
        content, calls = parse_calls(format, pieces)
        assert (content, [(n, json.loads(a)) for n, a in calls]) == ("", [("f", ARGUMENTS)] * 2)


def test_pythons_values_among_json_arguments_become_json():
    written = """{"a": True, "b": [None, False], 'c': 'it\\'s "}"', "True": "None"}"""
    expected = {"a": True, "b": [None, False], "c": 'it\'s "}"', "True": "None"}
    for pieces in every_cut(f'<tool_call>{{"name": "f", "arguments": {written}}}</tool_call>'):
        assert parse_calls("hermes", pieces) == ("", [["f", json.dumps(expected)]])


def test_python_calls_are_read_and_other_code_is_content():
    calls = [["f", '{"s": ")", "n": [true, null]}'], ["g", "{}"]]
    assert parse_calls("llama3_json", "[f(s=')', n=[True, null]), g()]") == ("", calls)
    for code in (
        "<|python_tag|>print(end='')",
        "[f(1)]",
        "[f(s=open('x'))]",
        "[f(**{})]",
        "[f(#(\n)+1#)]",
    ):
        assert parse_calls("llama3_json", code) == (code, [])


def test_arguments_are_passed_on_before_they_end():
    parser = ToolParser(FORMATS["mistral"], TOOLS)
    (first,) = parser.push('[TOOL_CALLS]a b/c[CALL_ID]123456789[ARGS]{"s": "x')[1]
    assert (first.name, first.arguments) == ("a b/c", '{"s": "x')
    assert parser.push("y")[1][0].arguments == "y"


def characters_handled(parser, text):
    """The length of the longest text in sight, summed over each line of Python that runs."""
    total = 0

    def trace(frame, event, argument):
        nonlocal total
        fields = getattr(frame.f_locals.get("self"), "__dict__", {})
        values = [*frame.f_locals.values(), *fields.values()]
        total += 1 + max((len(each) for each in values if isinstance(each, str)), default=0) / 100
        return trace

    before = sys.gettrace()
    gc.disable()  # it would run other code
    sys.settrace(trace)
    try:
        for character in text:
            parser.push(character)
    finally:
        sys.settrace(before)
        gc.enable()
    return total


@pytest.mark.parametrize(
    ("format", "start", "unit"),
    [
        ("hermes", "", " "),
        ("hermes", '<tool_call>{"arguments": {"s": "', "a"),
        ("mistral", "[TOOL_CALLS]", "a"),
        ("mistral", "", "[TOOL_CALLS]{"),
        ("llama3_json", "[", "\n"),
        (None, "<think>a", " "),
        (None, "<think><tool_call>{", "a"),
    ],
)
def test_the_work_of_parsing_is_linear(format, start, unit):
    def work(length):
        thoughts = ReasoningParser(THOUGHTS["qwen3"], False, FORMATS["hermes"])
        parser = ToolParser(FORMATS[format], TOOLS) if format else thoughts
        return characters_handled(parser, start + unit * (length // len(unit)))

    work(20)  # compiles the patterns
    assert work(480) < 4.2 * work(120)


WRITERS = {
    "hermes": lambda calls: "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls),
    "llama3_json": "; ".join,
    "mistral": lambda calls: f"[TOOL_CALLS][{', '.join(calls)}]",
}
awkward = st.text() | st.sampled_from(["</tool_call>", '"}', "\\", "[TOOL_CALLS]"])
values = st.recursive(
    st.integers() | awkward,
    lambda inner: st.lists(inner) | st.dictionaries(awkward, inner),
    max_leaves=4,
)
points = st.lists(st.integers(0, 1000))


@pytest.mark.parametrize("format", WRITERS)
@given(
    st.lists(
        st.tuples(st.sampled_from("fg"), st.dictionaries(awkward, values, max_size=2)),
        min_size=1,
        max_size=3,
    ),
    points,
)
def test_written_calls_are_read_back(format, calls, points):
    text = WRITERS[format]([json.dumps({"name": n, "arguments": a}) for n, a in calls])
    content, found = parse_calls(format, cut(text, points))
    assert (content, [(name, json.loads(arguments)) for name, arguments in found]) == ("", calls)


def jumble(*fragments):
    return st.lists(st.sampled_from(fragments), max_size=14).map("".join)


@pytest.mark.parametrize("format", WRITERS)
@settings(max_examples=300)
@given(
    jumble(
        *(marker for name in WRITERS for marker in FORMATS[name].markers),
        *('{"name": "f", "arguments": ', '{"name": "g"}', '{"name": "x"', "{}", "[f(", "n=1)"),
        *("<function=f>", "<parameter=n>", "</parameter>", "</function>", "'", "True"),
        *'{}[]"\\<,; \nf',
    ),
    points,
)
def test_cuts_never_change_the_calls(format, text, points):
    whole = parse_calls(format, [text])
    assert parse_calls(format, cut(text, points)) == parse_calls(format, text) == whole
    assert whole[1] or whole[0] == text


@pytest.mark.parametrize(
    ("text", "begun", "expected"),
    [
        ("<think>\na\n\nb\n</think>\n\nc\n", False, ("a\n\nb", "c\n")),
        ("a</think>b</think>", True, ("a", "b</think>")),
        (" a <think>b</think>", False, ("", " a <think>b</think>")),
        ("<think>a </thi", False, ("a </thi", "")),
        ("<thi", False, ("", "<thi")),
        ("\n<think>a</think>b", True, ("a", "b")),
        ("</think>\nb", False, ("", "b")),
        ("<think>a\n<tool_call>{}</tool_call>", False, ("a", "<tool_call>{}</tool_call>")),
        ("a<tool_call>{}</tool_call></think>\n", True, ("a", "<tool_call>{}</tool_call>")),
        ("a <tool_call> {} b</think>c", True, ("a <tool_call> {} b", "c")),
        ("a <tool_call> tags, so", True, ("a <tool_call> tags, so", "")),
    ],
)
def test_thinking_is_split_from_the_answer(text, begun, expected):
    for pieces in every_cut(text):
        assert parse_thinking(pieces, begun) == expected


def test_a_thought_that_the_prompt_left_midway_keeps_its_first_space():
    assert parse_thinking([" a</think>b"], begun=True, midway=True) == (" a", "b")


def test_the_answer_is_given_from_its_first_character_on():
    parser = ReasoningParser(THOUGHTS["qwen3"], False)
    pieces = ["<think>a", "</think>\n", "\nb", "c"]
    assert [parser.push(each)[1] for each in pieces] == ["", "", "b", "c"]


@settings(max_examples=300)
@given(jumble("<think>", "</think>", "<tool_call>", "</", *"{<a \n"), st.booleans(), points)
def test_cuts_never_change_the_thinking(text, begun, points):
    whole = parse_thinking([text], begun)
    assert parse_thinking(cut(text, points), begun) == parse_thinking(text, begun) == whole
