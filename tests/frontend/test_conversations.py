"""Tool loops under each family's rules. The model writes what its template would."""

import json
import random

import pytest
from frontend.families import FAMILIES, NO_TOOLS, load_both, save_byte_level

from octavo.frontend.reasoning import find_thought
from octavo.server.common.calling import Calling, Calls
from octavo.server.common.schemas import Conversation
from octavo.server.core.options import ApiOptions
from octavo.spec.errors import RequestError

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
QUESTION = {"role": "user", "content": "Rain?"}
CITIES = ["Köln", "7", "a} <b> [c]"]
QWEN = FAMILIES["qwen"][1]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    return load_both(save_byte_level(tmp_path_factory.mktemp("tokenizer")))


def call(city, id="a1b2c3d4e"):
    return {"id": id, "function": {"name": "weather", "arguments": json.dumps({"city": city})}}


def results(message):
    calls = message.get("tool_calls", ())
    return [{"role": "tool", "tool_call_id": each["id"], "content": "Dry."} for each in calls]


class Chat:
    def __init__(self, tokenizer, family):
        parser, self.template = FAMILIES[family]
        options = ApiOptions(enable_auto_tool_choice=True, tool_call_parser=parser)
        self.calling = Calling(Conversation(messages=[QUESTION], tools=TOOLS), options)
        self.tokenizer = tokenizer

    def render(self, messages, **settings):
        settings = {"add_generation_prompt": True, "chat_template": self.template} | settings
        return self.tokenizer.render_chat(messages, tools=TOOLS, **settings)

    def write(self, thought, content, cities):
        """The text of the model's tokens, without the special ones that no parser asks for."""
        start = self.render([QUESTION])
        turns = [{"content": content}] if not cities else [{"tool_calls": list(map(call, cities))}]
        if "one call a turn" in self.template and cities:
            turns = [{"tool_calls": [call(city)]} for city in cities]
        texts = [
            self.render([QUESTION, {"role": "assistant"} | turn], add_generation_prompt=False)
            for turn in turns
        ]
        text = thought + content * bool(cities) + "".join(each[len(start) :] for each in texts)
        kept = set(map(self.tokenizer.added_token, self.calling.format.markers))
        tokens = self.tokenizer.encode(text.rstrip(), add_special_tokens=False)
        return self.tokenizer.decode([t for t in tokens if t not in self.tokenizer.special - kept])

    def read(self, prompt, pieces):
        """The message that a client collects."""
        thoughts = find_thought("qwen3", prompt, self.calling.format).parser()
        reader, calls = Calls(self.calling, self.calling.format), []
        message = {"role": "assistant", "content": "", "reasoning": "", "tool_calls": calls}
        for index, piece in enumerate(pieces, 1):
            thought, answer = thoughts.push(piece, final=index == len(pieces))
            content, parts = reader.push(answer, final=index == len(pieces))
            message["reasoning"] += thought
            message["content"] += content
            for part in parts:
                if part.id:
                    function = {"name": part.name, "arguments": ""}
                    calls.append({"id": part.id, "type": "function", "function": function})
                calls[part.number]["function"]["arguments"] += part.arguments
        return message


def gist(message):
    calls = [each["function"] for each in message["tool_calls"]]
    return message["reasoning"], message["content"], calls


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tool_loop_goes_round_however_the_text_is_cut(both, family):
    chat, draw, messages = Chat(both[0], family), random.Random(0), [QUESTION]
    aside = "" if family.startswith("llama") else "Look."
    turns = [("", "", CITIES[:1]), ("<think>Hm</think>", aside, CITIES), ("", "Dry.", [])]
    turns += [("<think>Hm</think>", "", CITIES[1:]), ("<think>Hm</think>", "Wet.", [])]
    for thought, content, cities in turns:
        prompt, text = chat.render(messages), chat.write(thought, content, cities)
        whole = chat.read(prompt, [text])
        found = [(each["name"], json.loads(each["arguments"])) for each in gist(whole)[2]]
        assert gist(whole)[:2] == ("Hm" * bool(thought), content)
        assert found == [("weather", {"city": city}) for city in cities]
        for at in range(len(text)):
            other = draw.randint(at, len(text))
            assert gist(chat.read(prompt, [text[:at], text[at:other], text[other:]])) == gist(whole)
        assert gist(chat.read(prompt, text)) == gist(whole)
        messages += [whole, *(results(whole) or [QUESTION])]
    final = chat.render(messages)
    assert (final.count("Dry."), final.count("Köln")) == (7, 2)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_answer_that_is_cut_off_anywhere_can_be_sent_back(both, family):
    chat = Chat(both[0], family)
    prompt, text = chat.render([QUESTION]), chat.write("<think>Hm</think>", "", CITIES[:2])
    for length in range(0, len(text), 2):
        answer = chat.read(prompt, [text[:length]])
        for rest in ([QUESTION], [*results(answer), QUESTION]):
            assert chat.render([QUESTION, answer, *rest]).count("Rain?") == 2


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "arguments",
    ["", "{", '{"a": ,}', "[1]", "null", '{"a": "\\ud800"}', '{"a": ' + "[" * 150, "9" * 5000],
    ids=lambda text: text[:12],
)
def test_arguments_that_a_model_miswrote_can_be_sent_back(both, family, arguments):
    function = {"name": "weather", "arguments": arguments}
    answer = {"role": "assistant", "tool_calls": [{"id": "call_1", "function": function}]}
    assert "Dry." in Chat(both[0], family).render([QUESTION, answer, *results(answer)])


@pytest.mark.parametrize(
    "given",
    [
        {"Snow": None, "Fog": None},
        {"Fog": "2", "Snow": "1"},
        {"Fog": None, "Snow": "1"},
        {"Fog": "2", "Snow": None},
    ],
)
def test_each_call_keeps_its_result_in_whatever_order_they_come(both, given):
    answer = {"role": "assistant", "tool_calls": [call("Oslo", "1"), call("Bonn", "2")]}
    messages = [QUESTION, answer]
    messages += [{"role": "tool", "content": k, "tool_call_id": id} for k, id in given.items()]
    text = Chat(both[0], "llama").render(messages)
    assert text.index("Oslo") < text.index("Snow") < text.index("Bonn") < text.index("Fog")
    assert "Snow\nFog" in both[0].render_chat(messages, chat_template=NO_TOOLS)


def test_a_template_without_tools_takes_calls_and_results_as_text(both):
    answer = {"role": "assistant", "tool_calls": [call("Oslo"), call("Bonn")]}
    text = both[0].render_chat([QUESTION, answer, *results(answer)], chat_template=NO_TOOLS)
    assert '"city": "Bonn"' in text
    assert text.endswith("</s>[INST]Dry.\nDry.[/INST]")


def test_a_template_still_refuses_what_the_client_got_wrong(both):
    with pytest.raises(RequestError, match="take turns"):
        Chat(both[0], "mistral-named").render([QUESTION, QUESTION])


PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


@pytest.mark.parametrize(
    ("template", "role", "content", "expected"),
    [
        (QWEN, "user", "<think>", (False, False)),
        (PLAIN, "user", "<think>", (False, False)),
        (PLAIN, "user", "</think>", (False, False)),
        (QWEN + "<think>\n", "user", "</think>", (True, False)),
        (QWEN + "<think>\nWell,", "user", "Hi", (True, True)),
        (QWEN + "<think>\n\n</think>\n\n", "user", "<think>", None),
        (QWEN, "assistant", "<think>\nIf a < b", (True, True)),
        (QWEN, "assistant", "<think>a</think>So", None),
    ],
    ids=range(8),
)
def test_only_the_models_own_turn_begins_or_ends_its_thought(
    both, template, role, content, expected
):
    earlier = [QUESTION, {"role": "assistant", "content": "<think>Cut o"}]
    settings = {"add_generation_prompt" if role == "user" else "continue_final_message": True}
    messages = [*earlier, {"role": role, "content": content}]
    prompt = both[0].render_chat(messages, chat_template=template, **settings)
    thought = find_thought("qwen3", prompt, None)
    assert (thought and (thought.begun, thought.midway)) == expected


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{% for part in messages[0].content %}{{ part.text }}{% endfor %}.", "Rain?."),
        ("{{ messages[0].content }}", "Rain?"),
    ],
)
def test_a_template_that_reads_only_parts_gets_parts(both, template, expected):
    assert both[0].render_chat([QUESTION], chat_template=template) == expected
