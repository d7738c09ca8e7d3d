"""Random walks through the grammar of strict tools, read back by each format's parser."""

import json
import random

import jsonschema
import pytest
import tokenizers
from server.test_formats import WRITERS, write

from octavo import grammars
from octavo.frontend.formats import FORMATS, HARMONY
from octavo.frontend.harmony import HarmonyParser, as_tags
from octavo.frontend.strict import reply_grammar
from octavo.frontend.tools import ToolParser
from octavo.spec.sampling import StructuredOutputsParams

CLOSED = {"type": "object", "additionalProperties": False}
FIELDS = {"s": {"type": "string"}, "n": {"type": "integer", "minimum": 1, "maximum": 9}}
FIELDS |= {"e": {"type": "string", "enum": ["7", "Köln"]}, "o": {"type": ["string", "null"]}}
FIELDS |= {"l": {"type": "array", "items": {"$ref": "#/$defs/b"}, "maxItems": 2}}
TOOLS = {
    "f": CLOSED
    | {"properties": FIELDS, "required": ["s", "n"], "$defs": {"b": {"type": "boolean"}}},
    "f2": CLOSED
    | {"properties": {"p": {"type": "string", "pattern": "^[ab]{2}$"}}, "required": ["p"]},
    "g.h": CLOSED,
    "free": {"type": "object"},
}
NATIVE = WRITERS.keys() - {"gemma4", "lfm2", "pythonic"}  # whose own way of writing is kept


class Model:
    """It has a token for each byte, and for each tag if they are `special`."""

    def __init__(self, name, special, answer=None):
        self.format = FORMATS[name]
        self.tags = HARMONY.markers if name == "openai" else self.format.markers
        steps = tokenizers.pre_tokenizers.ByteLevel
        vocabulary = {each: index for index, each in enumerate(sorted(steps.alphabet()))}
        self.backend = backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        backend.pre_tokenizer, backend.decoder = steps(False), tokenizers.decoders.ByteLevel()
        backend.add_special_tokens(["</s>", "<think>", *(self.tags if special else ())])
        self.size, self.eos = backend.get_vocab_size(), 256
        compiler = grammars.Compiler(grammars.Vocabulary(backend.to_str(), self.size, [self.eos]))
        special_id = {t.content: i for i, t in backend.get_added_tokens_decoder().items()}.get
        grammar = reply_grammar(self.format, TOOLS, True, answer, special_id)
        self.grammar = compiler.compile(
            grammars.source_of(StructuredOutputsParams(grammar=grammar))
        )

    def follow(self, text):
        """The matcher after a text, or None if the grammar forbids it."""
        matcher = self.grammar.matcher()
        for token in self.backend.encode(text).ids:
            if token not in self.allowed(matcher):
                return None
            matcher.advance(token)
        return matcher

    def allowed(self, matcher):
        mask = int.from_bytes(matcher.mask(), "little")
        return [token for token in range(self.size) if mask >> token & 1]

    def accepts(self, text):
        return bool(matcher := self.follow(text)) and self.eos in self.allowed(matcher)

    def walk(self, start, rng):
        """It mostly writes signs, and now and then a whole tag, so that strings end."""
        matcher, tokens, plan = self.follow(start), [], []
        signs = set(self.backend.encode('"{}[],:<1a \n').ids)
        while self.eos not in (allowed := self.allowed(matcher)) or rng.random() < 0.3:
            if not plan and rng.random() < 0.2:
                plan = self.backend.encode(rng.choice([*self.tags, "</parameter>"])).ids
            if not plan or plan[0] not in allowed:
                weights = [300 if each in signs else each != self.eos for each in allowed]
                plan = rng.choices(allowed, weights) if any(weights) else []
            if not plan:
                break
            matcher.advance(plan[0])
            tokens.append(plan.pop(0))
        return start + self.backend.decode(tokens, skip_special_tokens=False)

    def read(self, text):
        if self.format is FORMATS["openai"]:
            text = HarmonyParser(calls=True).push(as_tags(text), final=True)[1]
        content, parts = ToolParser(self.format, TOOLS).push(text, final=True)
        return content, [(part.name, json.loads(part.arguments)) for part in parts]


CASES = [
    (name, special) for name in WRITERS for special in (True, False) if special or name != "openai"
]


def check_walks(name, special, count):
    model, rng = Model(name, special), random.Random(name)
    start = "<|channel|>commentary to=" if name == "openai" else f"Hm.{model.format.opener}"
    for _ in range(count):
        content, calls = model.read(text := model.walk(start, rng))
        assert calls, text
        assert content == ("" if name == "openai" else "Hm."), text
        for tool, arguments in calls:
            jsonschema.validate(arguments, TOOLS[tool])


@pytest.mark.parametrize(("name", "special"), CASES)
def test_whatever_follows_an_opener_is_a_call_that_fits_its_schema(name, special):
    check_walks(name, special, 1)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "special"), CASES)
def test_many_walks(name, special):
    check_walks(name, special, 100)


@pytest.mark.parametrize("name", sorted(NATIVE))
def test_a_family_may_write_as_its_template_does_but_no_wrong_call(name):
    def written(*calls):
        return write(name, calls).removeprefix("<|start|>assistant")

    model = Model(name, special=True)
    good = ("f", {"s": "a <b>\n", "n": 3, "e": "7", "l": [True]})
    assert model.accepts(written(good))
    assert model.accepts(written(("free", {"any": "thing"})))
    assert name == "openai" or model.accepts("Look. " + written(good, ("g.h", {})))
    for bad in [("f", {"s": "a", "n": 10}), ("f", {"n": 1}), ("f3", {}), ("g.h", {"a": 1})]:
        assert not model.accepts(written(bad))


@pytest.mark.parametrize("name", ["hermes", "llama3_json", "openai"])
def test_an_answer_is_free_or_has_its_own_schema(name):
    head = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>"
    head *= name == "openai"
    free, formed = Model(name, special=True), Model(name, special=True, answer={"const": [1]})
    assert free.accepts(head + "It is <b>{dry}</b>.\n")
    assert name == "openai" or free.accepts("<think>Hm.")
    assert [formed.accepts(head + each) for each in ("[1]", "[2]", "Dry.")] == [True, False, False]
    assert formed.accepts(write(name, [("g.h", {})]).removeprefix("<|start|>assistant"))


def test_a_call_without_its_opener_is_held_too():
    model = Model("llama3_json", special=True)
    assert model.accepts('{"name": "f2", "parameters": {"p": "ab"}}')
    assert not model.accepts(' {"name": "f2", "parameters": {"p": "abc"}}')
    assert not model.accepts("<function=f2>{}</function>")


@pytest.mark.parametrize("name", ["llama3_json", "granite"])
def test_an_answer_may_begin_as_a_call_does(name):
    person = CLOSED | {"properties": {"name": {"type": "string"}}, "required": ["name"]}
    model = Model(name, special=True, answer=person)
    for text in ('{"name": "Ann"}', '{"name":"Ann"}', '{\n  "name": "Ann"\n}'):
        assert model.accepts(text), text
    assert model.accepts('{"name": "g.h", "parameters": {}}')
