"""The families' formats through a server, with tags that are special tokens."""

import json
import re
from pathlib import Path

import openai
import pytest
from huggingface_hub import hf_hub_download
from server.harness import HELLO, TINY, Server, chat_both_ways, run
from server.test_formats import PREFACES, write
from server.test_tools import CITY, CLOCK, WEATHER, token
from support import SMOL

from octavo.frontend.formats import FORMATS

pytestmark = pytest.mark.exhaustive

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
AUTO = ["--enable-auto-tool-choice", "--tool-call-parser", "auto", "--reasoning-parser", "auto"]
TAGS = {
    "openai": "<|start|> <|end|> <|channel|> <|message|> <|constrain|> <|call|> <|return|>",
    "gemma4": '<|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool_response>',
    "mistral": "[THINK] [/THINK] [TOOL_CALLS] [ARGS]",
    "glm45": "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> "
    "</arg_value> <|observation|>",
    "minimax_m2": "<think> </think> <minimax:tool_call> </minimax:tool_call>",
}
TEMPLATE = "{{ reasoning_effort }},{{ enable_thinking }},{{ thinking }}<|im_start|>{{ ending }}"


class Family:
    """Random weights, which a bias and a grammar lead through a thought and an answer."""

    def __init__(self, format, server):
        self.format, self.server = format, server
        self.ids = {tag: token(server, tag) for tag in TAGS[format].split()}
        start, end = PREFACES[format][1].split("Hm.")
        end = next(tag for tag in self.ids if end.lstrip().startswith(tag))
        self.thinking = {
            "logit_bias": {token(server, "H"): 100, self.ids[end]: 95},
            "frequency_penalty": 2,
            "max_tokens": 200,
            "chat_template_kwargs": {"ending": "" if format == "openai" else start},
        }

    def saying(self, text):
        parts = filter(None, re.split(f"({'|'.join(map(re.escape, self.ids))})", text))
        spelt = (f"<[{self.ids[p]}]>" if p in self.ids else json.dumps(p) for p in parts)
        return {"structured_outputs": {"grammar": "start: " + " ".join(spelt)}}

    def chat(self, **fields):
        content, thought, calls, reason = chat_both_ways(self.server, **self.thinking | fields)
        assert set(thought) == {"H"}
        return content, [(name, json.loads(arguments)) for name, arguments in calls], reason


@pytest.fixture(scope="module", params=TAGS)
def family(request, tmp_path_factory):
    folder, tags = tmp_path_factory.mktemp("tagged"), TAGS[request.param]
    added = json.loads(Path(hf_hub_download(SMOL, "tokenizer.json")).read_text())["added_tokens"]
    for name in ("tokenizer.json", "tokenizer_config.json"):
        text = Path(hf_hub_download(SMOL, name)).read_text()
        for spare, tag in zip(added[3:], tags.split(), strict=False):
            text = text.replace(json.dumps(spare["content"]), json.dumps(tag))
        (folder / name).write_text(text)
    flags = ["--tokenizer", folder, "--chat-template", f"{{# {tags} #}}{TEMPLATE}", *AUTO]
    with Server(*TINY, *flags) as server:
        assert f"--tool-call-parser auto chose {request.param}" in server.log
        yield Family(request.param, server)


def test_calls_follow_a_thought(family):
    calls = [("weather", {"city": "Köln"})]
    text = write(family.format, calls)
    fields = family.saying("<|end|>" * (family.format == "openai") + text)
    assert family.chat(tools=[WEATHER], **fields) == ("", calls, "tool_calls")


def test_harmonys_tags_are_text_unless_they_are_tokens(family):
    text = "x<|end|>y <|channel|>commentary to=functions.weather<|message|>{}"
    fields = {"tools": [WEATHER], "structured_outputs": {"choice": [text]}}
    assert family.chat(**fields) == (text, [], "stop")


def test_a_structured_answer_follows_a_thought(family):
    assert family.chat(structured_outputs={"choice": ["yes"]}) == ("yes", [], "stop")


@pytest.mark.parametrize(("choice", "reason"), [("required", "tool_calls"), (WEATHER, "stop")])
def test_a_forced_call_follows_a_thought(family, choice, reason):
    fields = {"tools": [WEATHER], "tool_choice": choice, "parallel_tool_calls": False}
    content, [(name, arguments)], found = family.chat(**fields)
    assert (content, name, found) == ("", "weather", reason)
    assert arguments["city"] in CITY["$defs"]["city"]["enum"]


def test_a_budget_ends_a_thought(family):
    fields = family.thinking | {
        "frequency_penalty": 0,
        "max_tokens": 30,
        "thinking_token_budget": 5,
    }
    if family.format == "openai":  # a grammar leads the random weights into their channel
        fields["structured_outputs"] = {"regex": "H+"}
    content, thought, _, _ = chat_both_ways(family.server, **fields)
    assert (thought, set(content)) == ("HHHHH", {"H"})


def test_a_strict_call_follows_a_thought(family):
    tool = {"function": WEATHER["function"] | {"strict": True}}
    fields = {"tools": [tool], "parallel_tool_calls": False, "frequency_penalty": 2}
    eager = {
        token(
            family.server, " to" if family.format == "openai" else FORMATS[family.format].opener
        ): 100
    }
    fields |= {"logit_bias": eager, "thinking_token_budget": 3}
    _, _, [(name, arguments)], reason = chat_both_ways(family.server, **family.thinking | fields)
    assert (name, reason) == ("weather", "tool_calls")
    assert json.loads(arguments)["city"] in CITY["$defs"]["city"]["enum"]


def test_the_formats_last_tokens_end_the_answer(family):
    ends = {"<|call|>", "<|return|>", "<|tool_response>", "<|observation|>"} & family.ids.keys()
    for end in [*ends, "<|im_end|>"]:
        fields = {"tools": [CLOCK], "logit_bias": {token(family.server, end): 100}, "max_tokens": 5}
        assert chat_both_ways(family.server, **fields) == ("", "", [], "stop")


def test_reasoning_effort_reaches_the_template(family):
    def rendered(**fields):
        tokens = family.server.ask("/tokenize", {"messages": HELLO} | fields)[1]["tokens"]
        return family.server.ask("/detokenize", {"tokens": tokens})[1]["prompt"].partition("<")[0]

    assert rendered() == ",,"
    assert rendered(reasoning_effort="high") == "high,True,True"
    assert rendered(reasoning_effort="none") == "none,False,False"
    own = {"enable_thinking": False}
    assert rendered(reasoning_effort="low", chat_template_kwargs=own) == "low,False,"
    assert family.server.chat(reasoning_effort="low", max_tokens=1).choices
    with pytest.raises(openai.BadRequestError, match="reasoning_effort"):
        family.server.chat(reasoning_effort="utmost")


def test_auto_says_what_to_pass_if_it_finds_nothing():
    with Server(*TINY, *AUTO) as server:
        assert re.search("--tool-call-parser auto found no format.*hermes", server.log)
        assert re.search("--reasoning-parser auto found no format.*qwen3", server.log)
        with pytest.raises(openai.BadRequestError, match="--tool-call-parser for its model"):
            server.chat(tools=[CLOCK])
        assert server.chat(max_tokens=1).choices


def test_harmony_does_not_mix_with_another_format():
    result = run("serve", *TINY, "--tool-call-parser", "openai", "--reasoning-parser", "qwen3")
    assert result.returncode
    assert "pass openai and openai_gptoss" in result.stderr


def test_granite_completes_a_tool_loop_with_its_real_weights():
    city = {"type": "string", "description": "The name of the city"}
    function = {"name": "get_current_weather", "description": "Get the current weather in a city"}
    function["parameters"] = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    fields = {"tools": [{"type": "function", "function": function}], "max_tokens": 80}
    messages = [{"role": "user", "content": "What is the weather in Boston right now?"}]
    with Server(GRANITE, "--max-model-len", 2048, *AUTO) as server:
        assert "--tool-call-parser auto chose granite" in server.log
        for choice in ("required", "auto"):
            _, _, [(name, arguments)], reason = chat_both_ways(
                server, messages, tool_choice=choice, **fields
            )
            assert (name, json.loads(arguments)) == ("get_current_weather", {"city": "Boston"})
            assert reason == "tool_calls"
        message = server.chat(messages, **fields).choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id}
        messages += [message, result | {"content": '{"temperature": "17 C", "sky": "foggy"}'}]
        content, _, calls, reason = chat_both_ways(server, messages, **fields)
    assert (calls, reason) == ([], "stop")
    assert "17" in content
    assert "fog" in content.lower()
