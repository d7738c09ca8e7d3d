"""Schemas as libraries write them. Pydantic and `jsonschema` judge what the grammar allows."""

import datetime
import enum
import ipaddress
import json
import pathlib
import uuid
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from grammars.walking import bytewise
from pydantic import BaseModel, Field, StringConstraints, TypeAdapter

from octavo import OctavoError, grammars

# From Zod 4.6's `toJSONSchema`, and from zod-to-json-schema 3.25.
ZOD = json.loads((Path(__file__).parent / "zod.json").read_text())
SEEDS = range(15)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blü"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(9, ge=0, le=9)


class Wolf(BaseModel):
    kind: Literal["dog"] = "dog"
    size: Literal["wolf"] = "wolf"


class Pug(BaseModel):
    kind: Literal["dog"] = "dog"
    size: Literal["pug", "puppy"]


class Number(BaseModel):
    op: Literal["number"] = "number"


class Negation(BaseModel):
    op: Literal["not"] = "not"
    of: "Annotated[Negation | Number, Field(discriminator='op')]"


class Folder(BaseModel):
    parent: "Folder" = Field(None, deprecated=True)


Dog = Annotated[Wolf | Pug, Field(discriminator="size")]
Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
Key = Annotated[str, StringConstraints(pattern="^[a-c]+$", max_length=3)]
Moment = datetime.datetime(2024, 2, 29, 23, 59, 59, tzinfo=datetime.UTC)

TYPES = {
    "enum keys": (dict[Colour, bool], {Colour.BLUE: True}),
    "literal keys": (dict[Literal["a", "b"], Cat], {"a": Cat(), "b": Cat()}),
    "uuid keys": (dict[uuid.UUID, None], {uuid.UUID(int=7): None}),
    "date keys": (dict[datetime.date, None], {Moment.date(): None}),
    "short keys": (dict[Annotated[str, Field(min_length=1, max_length=2)], None], {"é\n": None}),
    "patterned keys": (dict[Key, bool], {"abc": True}),
    "nested tags": (list[Pet], [Cat(), Wolf(), Pug(size="puppy")]),
    "optional tags": (Pet | None, None),
    "recursive tags": (Negation, Negation(of=Negation(of=Number()))),
    "set of enum": (Annotated[set[Colour], Field(min_length=1)], {Colour.BLUE}),
    "tuple": (tuple[bool, Colour], (True, Colour.RED)),
    "uuid1": (pydantic.UUID1, uuid.UUID(int=7, version=1)),
    "uuid4": (pydantic.UUID4, uuid.UUID(int=7, version=4)),
    "path": (pathlib.Path, pathlib.Path("/a b")),
    "bytes": (bytes, b"abc"),
    "secret": (pydantic.SecretStr, pydantic.SecretStr("x")),
    "base64": (pydantic.Base64Bytes, b"\xff\xfe"),
    "base64url": (pydantic.Base64UrlBytes, b"\xff"),
    "date": (datetime.date, datetime.date(2000, 2, 29)),
    "time": (datetime.time, Moment.timetz()),
    "datetime": (pydantic.AwareDatetime, Moment),
    "address": (pydantic.IPvAnyAddress, ipaddress.ip_address("fe80::1")),
    "interface": (pydantic.IPvAnyInterface, ipaddress.ip_interface("10.1.2.3/8")),
    "int64": (Annotated[int, Field(ge=-(2**63), lt=2**63)], -(2**62)),
}


@pytest.mark.parametrize("name", TYPES)
def test_pydantics_schemas_give_values_of_their_types(name):
    kind, example = TYPES[name]
    adapter = TypeAdapter(kind)
    schema = adapter.json_schema()
    assert bytewise().takes(adapter.dump_json(example).decode(), json=schema)
    for seed in SEEDS:
        text = bytewise().write(seed, json=schema)
        jsonschema.validate(json.loads(text), schema)
        adapter.validate_json(text)
    assert schema == adapter.json_schema()


def test_the_numbers_of_an_enum_serve_as_keys():
    schema = TypeAdapter(dict[Level, bool]).json_schema()
    assert bytewise().takes('{"2": true}', json=schema)
    assert not bytewise().takes('{"3": true}', json=schema)


def test_an_annotation_may_stand_beside_a_recursive_reference():
    assert bytewise().takes('{"parent": {"parent": {}}}', json=Folder.model_json_schema())


DECIMAL = r"^(?!^[-+.]*$)[+-]?0*"
OTHERS = {
    "no need to be unique": {"type": "array", "items": {"const": 1}, "uniqueItems": False},
    "one item is unique": {"type": "array", "maxItems": 1, "uniqueItems": True},
    "decimal": {"type": "string", "pattern": DECIMAL + r"\d*\.?\d*$"},
    "decimal with digits": {
        "anyOf": [
            {"type": "number"},
            {"type": "string", "pattern": DECIMAL + r"(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d\.\d0*$)"},
        ]
    },
    "password": {"type": "string", "pattern": r"^(?=.*[A-C])(?=.*(1|\)))[a-cA-C1)]{4}$"},
    "keywords as names": {
        "type": "object",
        "properties": {"title": {"const": {"default": 1}}, "uniqueItems": {"const": True}},
        "required": ["title", "uniqueItems"],
        "additionalProperties": False,
    },
    "a reference into a union": {
        "type": "array",
        "prefixItems": [{"oneOf": [{"type": "null"}, {"type": "boolean"}]}],
        "items": {"$ref": "#/prefixItems/0/oneOf/1"},
        "minItems": 2,
    },
    "OpenAPI's components": {
        "$ref": "#/components/id",
        "components": {"id": {"type": "string", "format": "uuid4"}},
    },
    "a declared key that is not allowed": {
        "type": "object",
        "properties": {"a": {"const": 1}, "b": {"const": 2}},
        "propertyNames": {"enum": ["a"]},
    },
    "many optional keys": {
        "type": "object",
        "properties": {f"k{index}": {"const": 0} for index in range(600)},
        "additionalProperties": False,
    },
}


@pytest.mark.parametrize("name", ZOD | OTHERS)
def test_other_schemas_give_valid_values(name):
    schema = (ZOD | OTHERS)[name]
    texts = {bytewise().write(seed, json=schema) for seed in SEEDS}
    if "emoji" not in name:  # Python's regexes have no \p
        validator = jsonschema.validators.validator_for(schema)(schema)
        for text in texts:
            validator.validate(json.loads(text))
    assert len(texts) > 1


def test_the_schemas_of_forced_calls_are_rewritten_too():
    schema = TypeAdapter(dict[Colour, pydantic.UUID4]).json_schema()
    grammar = grammars.calls_grammar(
        {"%json {}": schema, "pet": Negation.model_json_schema()}, False
    )
    calls = [json.loads(bytewise().write(seed, grammar=grammar))[0] for seed in SEEDS]
    for call in calls:
        kind = Negation if call["name"] == "pet" else dict[Colour, pydantic.UUID4]
        TypeAdapter(kind).validate_python(call["arguments"])
    assert {call["name"] for call in calls} == {"%json {}", "pet"}


def union(count):
    return {"anyOf": [{"required": [f"k{index}"]} for index in range(count)]}


def having(**properties):
    return {"type": "object", "properties": properties}


def test_the_alternatives_of_different_properties_do_not_multiply():
    nullable = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    members = [having(id={"type": "integer"}, **{f"k{index}": nullable}) for index in range(30)]
    assert bytewise().takes('{"id": 1, "k0": null, "k29": "a"}', json={"allOf": members})


def test_each_property_has_its_own_multiple():
    kilo, kibi = ({"type": "integer", "multipleOf": step} for step in (1000, 1024))
    schema = having(a=kilo, b=kibi, c=having(a=kibi))
    assert bytewise().takes('{"a": 2000, "b": 2048, "c": {"a": 1024}}', json=schema)
    assert not bytewise().takes('{"a": 2048}', json=schema)


PRIME, OTHER_PRIME = {"multipleOf": 9973}, {"multipleOf": 9967}
TAGGED = {"type": "object", "properties": {"kind": {"enum": ["a", "b"]}}}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (TypeAdapter(set[int]).json_schema(), "enforced.*uniqueItems"),
        (TypeAdapter(ipaddress.IPv4Network).json_schema(), "enforced.*ipv4network"),
        ({"propertyNames": {"pattern": "^a|b", "maxLength": 2}}, "enforced.*propertyNames"),
        ({"propertyNames": {"not": {"const": "a"}}}, "enforced.*propertyNames"),
        ({"not": {"type": "null"}}, 'enforced.*"not"'),
        ({"oneOf": [TAGGED, TAGGED], "discriminator": {"propertyName": "kind"}}, "oneOf"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "oneOf"),
        ({"type": "string", "pattern": "^(?!a)"}, "look-around"),
        ({"type": "string", "pattern": "^(?=a)b|c"}, "look-around"),
        ({"type": "integer", "multipleOf": 999_983}, "multipleOf"),
        ({"allOf": [PRIME, OTHER_PRIME]}, "multipleOf"),
        (having(a=PRIME, b=having(a=OTHER_PRIME)) | {"$ref": "#/properties/b"}, "multipleOf"),
        ({"allOf": [having(a=PRIME), {"additionalProperties": OTHER_PRIME}]}, "multipleOf"),
        (having(**{f"k{n}": {"multipleOf": 99_000 + n} for n in range(5)}), "multipleOf.*add up"),
        ({"allOf": [having(a=union(6))] * 9}, "expand"),
        ({"allOf": [having(a=union(6)), *[{"additionalProperties": union(6)}] * 8]}, "expand"),
        ({"type": "string", "minLength": 10**6}, "minLength"),
        ({"required": ["k" * 50_000], "allOf": [union(6)] * 5}, "expand"),
        ({"type": "object", "propertyNames": {"enum": 1}}, "not valid"),
        ("[]", "JSON object"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(schema, words):
    with pytest.raises(OctavoError, match=words):
        bytewise().compile(json=schema)
