import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo.text.reasoning import TAGS, ReasoningParser
from octavo.text.tools import FORMATS, ToolParser


def parse_calls(format, pieces):
    parser, content, calls = ToolParser(FORMATS[format], {"f", "g"}), "", []
    for piece, final in [*((piece, False) for piece in pieces), ("", True)]:
        text, parts = parser.push(piece, final)
        content += text
        for part in parts:
            calls += [[part.name, ""]] if part.name is not None else []
            calls[part.index][1] += part.arguments
    return content, calls


def parse_thinking(pieces, begun=False):
    parser = ReasoningParser(TAGS["qwen3"], begun)
    results = [*map(parser.push, pieces), parser.push("", final=True)]
    return tuple("".join(part) for part in zip(*results, strict=True))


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


@pytest.mark.parametrize("format", FORMATS)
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


@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=300)
@given(
    jumble(
        *(marker for each in FORMATS.values() for marker in each.markers),
        *('{"name": "f", "arguments": ', '{"name": "g"}', '{"name": "x"', "{}", "[ARGS]"),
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
    ],
)
def test_thinking_is_split_from_the_answer(text, begun, expected):
    assert parse_thinking([text], begun) == expected


@settings(max_examples=300)
@given(jumble("<think>", "</think>", "</", "<", "a", " ", "\n"), st.booleans(), points)
def test_cuts_never_change_the_thinking(text, begun, points):
    whole = parse_thinking([text], begun)
    assert parse_thinking(cut(text, points), begun) == parse_thinking(text, begun) == whole
