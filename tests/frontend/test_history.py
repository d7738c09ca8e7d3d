"""Earlier calls and thoughts, under templates with the habits of each family's own."""

import json

import pytest
from frontend.families import FAMILIES, NO_TOOLS, load_both, save_byte_level

from octavo.frontend.formats import FORMATS, THOUGHTS, recognize
from octavo.frontend.reasoning import find_thought
from octavo.spec.errors import RequestError

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}:BODY<|im_end|>{% endfor %}"
GRANITE = "{# <|tool_call|> #}" + TURNS.replace("BODY", "{{ m.content }}")
HARMONY = """{% for t in tools or [] %}{{ '// ' + t.function.description }}{% endfor %}
{%- for m in messages %}
{%- if m.tool_calls and m.content and m.thinking %}{{ raise_exception('not both') }}{% endif %}
{%- if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}{% endif %}
{%- if m.tool_calls %} to={{ m.tool_calls[0].function.name }}{% endif %} {{ m.content }}<|end|>
{%- endfor %}"""
QUESTION = {"role": "user", "content": "Rain?"}
CALLS = [
    {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Köln"}'}},
    {"id": "2", "function": {"name": "clock", "arguments": ""}},
]
LOOP = [
    QUESTION,
    {"role": "assistant", "reasoning_content": "Hm.", "content": "Look.", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "2", "content": "Noon."},
    {"role": "tool", "tool_call_id": "1", "content": "Dry."},
]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_both(save_byte_level(tmp_path_factory.mktemp("tokenizer")))[0]


def test_granite_is_shown_its_calls_as_it_wrote_them(tokenizer):
    calls = [{"name": "weather", "arguments": {"city": "Köln"}}, {"name": "clock", "arguments": {}}]
    written = f"assistant:Look.<|tool_call|>{json.dumps(calls, ensure_ascii=False)}<|im_end|>"
    assert written + "<|im_start|>tool:Noon." in tokenizer.render_chat(LOOP, chat_template=GRANITE)
    older = GRANITE + "{# assistant_tool_call #}"
    assert "tool_response:Noon." in tokenizer.render_chat(LOOP, chat_template=older)


def test_harmony_is_shown_its_thinking_and_each_call_with_its_result(tokenizer):
    tools = [{"function": {"name": "clock"}}]
    text = tokenizer.render_chat(LOOP, chat_template=HARMONY, tools=tools)
    assert text.split("<|end|>")[1:-1] == [
        "<|channel|>analysis<|message|>Hm.\nLook. to=weather ",
        " Dry.",
        " to=clock ",
        " Noon.",
    ]


def test_an_earlier_answer_cannot_end_a_harmony_message(tokenizer):
    answer = {"role": "assistant", "content": "a<|end|>", "reasoning": "b<|end|>"}
    ids = tokenizer.encode(tokenizer.render_chat([QUESTION, answer], chat_template=HARMONY))
    assert ids.count(tokenizer.added_token("<|end|>")) == 2


def test_harmony_is_shown_all_instructions_in_its_first_message(tokenizer):
    first, second = ({"role": role, "content": role} for role in ("system", "developer"))
    for messages in ([first, QUESTION, second], [QUESTION, first, second]):
        text = tokenizer.render_chat(messages, chat_template=HARMONY)
        assert text == " system\n\ndeveloper<|end|> Rain?<|end|>"


def test_an_earlier_answer_may_spell_a_harmony_header(tokenizer):
    header = "<|channel|>final<|message|>"
    strict = HARMONY + (
        "{% for m in messages if 'HEADER' in m.content or 'HEADER' in m.thinking %}"
        "{{ raise_exception('no tags') }}{% endfor %}"
    ).replace("HEADER", header)
    answer = {"role": "assistant", "content": header + "<|end|>", "reasoning": header}
    prompt = tokenizer.render_chat([QUESTION, answer], chat_template=strict)
    assert prompt.endswith(f"<|message|>{header} {header}<|end|><|end|>")
    assert tokenizer.encode(prompt).count(tokenizer.added_token("<|end|>")) == 2


@pytest.mark.parametrize("choice", [{"enum": [1, 2]}, {"oneOf": [{"type": "integer"}]}])
def test_the_default_of_a_choice_may_be_a_number(tokenizer, choice):
    tools = [{"function": {"parameters": {"properties": {"n": choice | {"default": 1}}}}}]
    template = "{{ 'default: ' + tools[0].function.parameters.properties.n.default }}"
    assert tokenizer.render_chat([QUESTION], chat_template=template, tools=tools) == "default: 1"


def test_text_beside_gemmas_calls_joins_the_thought_while_its_turn_goes_on(tokenizer):
    template = "{# <|tool_call> #}{{ messages[1].reasoning }}|{{ messages[1].content }}"
    answer = {"role": "assistant", "content": "No."}
    for more, expected in [
        ([], "Hm.\nLook.|"),
        ([answer], "Hm.\nLook.|"),
        ([QUESTION], "Hm.|Look."),
    ]:
        assert tokenizer.render_chat(LOOP + more, chat_template=template) == expected


def test_only_the_quadratic_templates_have_a_limit_on_turns(tokenizer):
    def calls(count):
        return [QUESTION, {"role": "assistant", "tool_calls": [{}] * count}]

    harmony, gemma, chat = "<|channel|><|message|>", "<|tool_call>", [QUESTION] * 2049
    for template, messages in [(harmony, calls(2048)), (gemma, calls(2048)), (gemma, chat)]:
        with pytest.raises(RequestError, match=r"2049 messages and calls.* at most 2048"):
            tokenizer.render_chat(messages, chat_template=template)
    for template, messages in [(gemma, calls(2047)), (harmony, chat), ("other", calls(2048))]:
        assert tokenizer.render_chat(messages, chat_template=template) == template


@pytest.mark.parametrize("template", [GRANITE, NO_TOOLS], ids=["granite", "no-tools"])
def test_calls_that_are_written_into_content_make_no_control_tokens(tokenizer, template):
    call = {"id": "1", "function": {"name": "<think>", "arguments": '{"s": "<think>"}'}}
    answer = {"role": "assistant", "content": "<think>", "tool_calls": [call]}
    prompt = tokenizer.render_chat([QUESTION, answer, LOOP[-1]], chat_template=template)
    assert prompt.count("<think>") == 3
    assert tokenizer.encode(prompt).count(tokenizer.added_token("<think>")) == 1


@pytest.mark.parametrize("asked", [False, True])
def test_only_granites_template_can_ask_for_a_thought(tokenizer, asked):
    phrase = "Here is my thought process:"
    template = f"{{% if thinking %}}Begin with '{phrase}'{{% endif %}}{GRANITE}"
    quoting = [{"role": "user", "content": f"Explain '{phrase}'"}]
    prompt = tokenizer.render_chat(quoting, {"thinking": asked}, chat_template=template)
    assert find_thought("granite", prompt, None).expected == asked


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{{ m.reasoning }}", "assistant:Hm.<"),
        ("{# [THINK] #}{{ m.content }}", "assistant:[THINK]Hm.[/THINK]Look.<"),
        ("{# [THINK] #}{{ m.reasoning_content }}{{ m.content }}", "assistant:Hm.Look.<"),
        ("{# <|tool_call_argument_begin|> #}{{ m.tool_call_id }}", "tool:functions.clock:1<"),
        (
            "{# <|tool_call_argument_begin|> #}{{ m.tool_calls | map(attribute='id') | join }}",
            "assistant:functions.weather:0functions.clock:1<",
        ),
    ],
)
def test_thoughts_and_ids_are_where_the_template_looks(tokenizer, body, expected):
    assert expected in tokenizer.render_chat(LOOP, chat_template=TURNS.replace("BODY", body))


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("", (False, False)),
        ("<|channel>thought\n", (True, False)),
        ("<|channel>thought\nWell,", (True, True)),
        ("<|channel>thought\n<channel|>", None),
    ],
)
def test_gemmas_prompt_may_begin_or_skip_the_thought(tokenizer, ending, expected):
    template = TURNS.replace("BODY", "{{ m.content }}") + "<|im_start|>model\n" + ending
    thought = find_thought(
        "gemma4", tokenizer.render_chat([QUESTION], chat_template=template), None
    )
    assert (thought and (thought.begun, thought.midway)) == expected


@pytest.mark.parametrize(
    ("template", "calls", "thoughts"),
    [
        (FAMILIES["qwen"][1], "hermes", "qwen3"),
        (FAMILIES["qwen-coder"][1], "qwen3_coder", "qwen3"),
        (FAMILIES["mistral-named"][1], "mistral", None),
        (GRANITE, "granite", None),
        (GRANITE + "after 'Here is my thought process:'", "granite", "granite"),
        (HARMONY, "openai", "openai_gptoss"),
        ("<think></think><tool_call>f<arg_key>", "glm45", "qwen3"),
        ("<think><minimax:tool_call>", "minimax_m2", "qwen3"),
        ("<|channel>thought<channel|><|tool_call>call:", "gemma4", "gemma4"),
        (NO_TOOLS, None, None),
    ],
    ids=range(10),
)
def test_a_template_shows_its_formats(template, calls, thoughts):
    assert (recognize(FORMATS, template), recognize(THOUGHTS, template)) == (calls, thoughts)
