import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pydantic
import pytest
from server.harness import HELLO, chat_both_ways
from support import greedy

from octavo import OctavoError, SamplingParams
from octavo.engine.grammar_state import GrammarState
from octavo.frontend.formats import THOUGHTS
from octavo.frontend.reasoning import Thought
from octavo.sampling_params import StructuredOutputsParams
from octavo.spec.request import Grammar, Thinking

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Köln", "Oslo"]}, "rank": {"$ref": "#/$defs/digit"}},
    "required": ["city", "rank"],
    "additionalProperties": False,
    "$defs": {"digit": {"type": "integer", "minimum": 0, "maximum": 9}},
}


def test_bad_grammars_are_refused_and_a_good_one_still_works(smol_server):
    bad = [{"json": ""}, {"json": {"type": "strng"}}, {"regex": "("}, {"grammar": "start: x"}]
    bad += [{"choice": []}, {}, {"regex": "a", "choice": ["a"]}, {"json": "{"}]
    with smol_server.unharmed():
        for wanted in bad:
            with pytest.raises(openai.BadRequestError) as refusal:
                smol_server.chat(structured_outputs=wanted, stream=True)
            assert refusal.value.param == "structured_outputs"
    text = chat_both_ways(smol_server, structured_outputs={"json": SCHEMA})[0]
    jsonschema.validate(json.loads(text), SCHEMA)


def test_the_clients_parse_helper_works(smol_server):
    class Verdict(pydantic.BaseModel):
        polite: bool

    parse = smol_server.client.chat.completions.parse
    answer = parse(model="Smol LM 2", messages=HELLO, response_format=Verdict, seed=1)
    assert isinstance(answer.choices[0].message.parsed, Verdict)


def test_json_mode_gives_an_object(smol_server):
    (brace,) = smol_server.ask("/tokenize", {"prompt": "}"})[1]["tokens"]
    fields = {"response_format": {"type": "json_object"}, "logit_bias": {brace: 10}}
    answer = smol_server.chat(max_tokens=80, **fields)
    assert isinstance(json.loads(answer.choices[0].message.content), dict)


def test_random_weights_obey_each_choices_grammar(tiny_server):
    fields = {"n": 6, "temperature": 1, "seed": 0, "ignore_eos": True, "min_tokens": 30}
    answer = tiny_server.complete(
        "x", 30, structured_outputs={"regex": "[a-c]{3}-[0-9]{4}"}, **fields
    )
    assert len({choice.text for choice in answer.choices}) > 1
    for choice in answer.choices:
        assert re.fullmatch("[a-c]{3}-[0-9]{4}", choice.text)
        assert choice.finish_reason == "stop"


def test_json_cannot_drown_in_whitespace(tiny_server):
    (space,) = tiny_server.ask("/tokenize", {"prompt": "    "})[1]["tokens"]
    wanted = {"json": {"type": "array", "maxItems": 0}}
    answer = tiny_server.complete("x", 60, structured_outputs=wanted, logit_bias={space: 100})
    assert json.loads(answer.choices[0].text) == []


def test_bans_that_leave_no_token_fail_that_request_alone(tiny_server):
    fields = {"structured_outputs": {"choice": ["yes"]}, "allowed_token_ids": [999]}
    with tiny_server.unharmed():
        with pytest.raises(openai.BadRequestError, match="no token"):
            tiny_server.complete("x", **fields)
        with pytest.raises(openai.APIError, match="no token"):
            list(tiny_server.complete("x", stream=True, **fields))
        with pytest.raises(openai.BadRequestError, match="no token"):
            tiny_server.complete("x", stream=True, allowed_token_ids=[2], min_tokens=1)


def chain(start, rule, count):
    """A grammar in which each rule leads to the next."""
    last = re.sub(r"\w+{}$", '"b"', rule).format(count)
    return "\n".join([start, *(rule.format(i, i + 1) for i in range(count)), last])


DEEP = {
    "brackets": {"grammar": "start: " + "(" * 50_000 + '"a"' + ")" * 50_000},
    "groups": {"regex": "(" * 50_000 + "a" + ")" * 50_000},
    "terminals": {"grammar": chain("start: T0", 'T{}: "a"? T{}', 5000)},
    "gbnf": {"grammar": chain("root ::= r0", 'r{} ::= "a" r{}', 5000)},
    "rules": {"grammar": chain("start: r0", "r{}: r{}", 16_000)},
    "references": {
        "json": {
            "$ref": "#/$defs/0",
            "$defs": {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(7000)} | {"7000": {}},
        }
    },
    "repeats": {"regex": "((a{1,1000}){1,1000}){1,1000}b"},
}


def test_deep_grammars_crash_nothing(tiny_server):
    def status(wanted):
        body = {"prompt": "x", "max_tokens": 2, "structured_outputs": wanted}
        return tiny_server.ask("/v1/completions", body)[0]

    with tiny_server.unharmed(), ThreadPoolExecutor(len(DEEP)) as threads:
        assert set(threads.map(status, DEEP.values())) <= {200, 400}


def test_others_are_answered_while_a_grammar_compiles(tiny_server):
    slow = {"prompt": "x", "max_tokens": 1, "structured_outputs": DEEP["terminals"]}
    with ThreadPoolExecutor() as threads:
        response, answered = threads.submit(tiny_server.ask, "/v1/completions", slow), 0
        while not response.done():
            tiny_server.complete("x", 1, structured_outputs={"choice": [str(answered)]})
            answered += 1
    assert answered > 5


@pytest.mark.parametrize(
    ("wanted", "pattern"),
    [
        ({"choice": ['a "b"', "c\\d\n"]}, r'a "b"|c\\d\n'),
        ({"choice": [f"{i * 7:05}" for i in range(5000)]}, "[0-3][0-9]{4}"),
        ({"choice": ["", "no"]}, "|no"),
        ({"regex": r"[0-9]{3}/[A-Z]"}, r"[0-9]{3}/[A-Z]"),
        ({"grammar": 'start: "x=" /[1-5]/'}, "x=[1-5]"),
        ({"grammar": 'root ::= "y=" [6-9]'}, "y=[6-9]"),
        ({"json": '{"type": "boolean"}'}, "true|false"),
    ],
)
def test_the_python_api_takes_every_kind(smol, wanted, pattern):
    params = greedy(20, structured_outputs=StructuredOutputsParams(**wanted))
    assert re.fullmatch(pattern, smol.generate("Answer:", params)[0].outputs[0].text)


def test_the_python_api_refuses_bad_ones(smol):
    with pytest.raises(OctavoError, match="exactly one"):
        StructuredOutputsParams()
    with pytest.raises(OctavoError, match="did you mean regex"):
        SamplingParams(structured_outputs={"regexp": "a"})
    with pytest.raises(OctavoError, match="strng"):
        smol.generate("x", greedy(structured_outputs={"json": {"type": "strng"}}))


@pytest.mark.parametrize("begun", [False, True])
def test_a_grammar_waits_until_the_thinking_ends(smol, begun):
    input_processor = smol._offline.frontend.input_processor
    grammar = input_processor.blank(greedy(structured_outputs={"choice": ["a"]})).grammar
    (letter,), start, end = input_processor.tokenize("a")[1], 5, 6
    grammar_state = GrammarState(
        Grammar(grammar.source, grammar.compiled, Thinking(None if begun else start, ((end,),)))
    )
    if not begun:
        assert int.from_bytes(grammar_state.mask(), "little") == 1 << letter | 1 << start
        grammar_state.advance(start)
    for token in (999, end):
        assert grammar_state.mask() is None
        grammar_state.advance(token)
    assert int.from_bytes(grammar_state.mask(), "little") == 1 << letter


@pytest.mark.parametrize("end", ["\nHere is my response", " Here's my response"])
def test_a_grammar_waits_for_the_phrase_that_ends_granites_thought(smol, end):
    input_processor = smol._offline.frontend.input_processor
    encode = input_processor.tokenizer("messages").encode
    thought = Thought(THOUGHTS["granite"], begun=False, expected=True)
    thinking = thought.thinking(input_processor.tokenizer("messages"))
    params = greedy(structured_outputs={"choice": ["a"]})
    grammar_state = GrammarState(input_processor.blank(params, thinking).grammar)
    parts = ["Here is my thought process:", " Hm, my response:" + end, ":", "a"]
    for part, forced in zip(parts, [True, False, True, True], strict=True):
        for token in encode(part):
            mask = grammar_state.mask()
            assert int.from_bytes(mask, "little") == 1 << token if forced else mask is None
            grammar_state.advance(token)
    assert grammar_state.constraint().complete
