"""Rewrites a JSON schema in the keywords that llguidance has.

A rewrite may allow fewer values, but never more. What has none is left for llguidance to refuse.
"""

import itertools
import json
from typing import Any

from octavo.grammars.document import Document, Node, check_numbers, is_number
from octavo.grammars.limits import invalid
from octavo.grammars.strings import DECIMAL, key_pattern, rewrite_string

# Room to indent, but a model that likes whitespace cannot write it for ever.
_STYLE = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,24}"}
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}
_ANNOTATIONS |= {"readOnly", "writeOnly", "discriminator"}
_STRING_KEYWORDS = {"type", "format", "pattern", "minLength", "maxLength"}
_LARGEST = 9 * 10**18  # llguidance's bounds are 64-bit integers
_MAX_SET = 8  # values of an array with uniqueItems, whose subsets are listed
_CHEAP_BYTES = 64 * 1024


def rewrite(texts: list[str]) -> list[str]:
    """The schemas of one grammar, which share its limits."""
    roots = [json.loads(text) for text in texts]
    if not all(isinstance(root, dict) for root in roots):
        raise invalid("a schema must be a JSON object")
    multiples: set[int] = set()
    rewritten, expanded = [], 0
    for root in roots:
        document = Document(root, expanded)
        check_numbers(document, multiples)
        rewritten.append(_rewrite(document))
        expanded = document.expanded
    return rewritten


def _rewrite(document: Document) -> str:
    root = document.root
    for step in (_tag_union, _name_keys, _list_sets):
        for node in document.nodes:
            step(document, node)
    for node in document.nodes:
        _simplify(node)
    document.spend_on_products()
    for node in document.nodes:
        rewrite_string(document, node)
    if document.expanded > _CHEAP_BYTES or "x-guidance" in root:  # which may hold a regex
        root.setdefault("allOf", [])  # changes nothing, but `compile_bytes` counts it as costly
    root["x-guidance"] = _STYLE | root.get("x-guidance", {})
    return json.dumps(root, ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def _simplify(node: Node) -> None:
    if "oneOf" not in node:  # else an unknown keyword makes llguidance look into each `$ref`
        # Beside a recursive `$ref`, it takes them for constraints and gives up.
        for key in _ANNOTATIONS & node.keys():
            del node[key]
    if node.get("not") is False:
        del node["not"]
    elif node.get("not") in ({}, True):  # Zod's `never` and `undefined`
        del node["not"]
        node["enum"] = []
    for key, sign in (("maximum", 1), ("minimum", -1)):
        for name in (key, "exclusive" + key.title()):
            if is_number(node.get(name)) and node[name] * sign > _LARGEST:
                node[name] = _LARGEST * sign
    match node.get("anyOf"):
        case [{"type": "number"} as number, {"pattern": str(pattern)}]:
            if pattern.startswith(DECIMAL) and "(?=" in pattern:  # a Decimal with counted digits
                node["anyOf"] = [number]


def _tag_union(document: Document, node: Node) -> None:
    """Makes `oneOf` an `anyOf` if no value can match two branches, once their tag is required."""
    if not isinstance(node.get("oneOf"), list) or "anyOf" in node:
        return
    branches = [_leaves(document, each) for each in node["oneOf"]]
    if not all(isinstance(leaf.get("type"), str) for leaves in branches for leaf in leaves):
        return
    types = [{leaf["type"].replace("integer", "number") for leaf in each} for each in branches]
    if not _disjoint([each - {"object"} for each in types]):
        return
    objects = [[leaf for leaf in leaves if leaf["type"] == "object"] for leaves in branches]
    objects = [leaves for leaves in objects if leaves]
    if len(objects) > 1:
        named = node.get("discriminator")
        names = (
            [named["propertyName"]] if isinstance(named, dict) and "propertyName" in named else []
        )
        names += objects[0][0].get("properties", ())
        tag = next((name for name in names if _tells_apart(document, objects, name)), None)
        if tag is None:
            return
        for leaf in itertools.chain(*objects):
            if tag not in leaf.setdefault("required", []):
                leaf["required"].append(tag)
    node["anyOf"] = node.pop("oneOf")


def _tells_apart(document: Document, branches: list[list[Node]], name: str) -> bool:
    tags = []
    for leaves in branches:
        values = [_values(document, leaf.get("properties", {}).get(name)) for leaf in leaves]
        if not all(values):
            return False
        tags.append({value for each in values for value in each or ()})
    return _disjoint(tags)


def _name_keys(document: Document, node: Node) -> None:
    """Says `propertyNames` with `properties` or `patternProperties`."""
    if "propertyNames" not in node:
        return
    leaves = _leaves(document, node["propertyNames"])
    names = leaves[0] if len(leaves) == 1 else {"anyOf": leaves}
    keywords = names.keys() - _ANNOTATIONS
    listed = _values(document, node["propertyNames"])
    declared, patterns = node.get("properties", {}), node.get("patternProperties", {})
    other = node.get("additionalProperties", True)
    textual = keywords <= _STRING_KEYWORDS and names.get("type", "string") == "string"
    if textual and keywords <= {"type"}:
        pass
    elif listed and not patterns:
        # Pydantic lists the numbers of an IntEnum, and reads them from keys.
        keys = [each if isinstance(each, str) else json.dumps(each) for each in listed]
        shared = document.define(other)
        document.spend(len(keys) * len(json.dumps(shared)))
        allowed = {key: declared.get(key, shared) for key in keys}
        node["properties"] = dict.fromkeys(declared, False) | allowed
        node["additionalProperties"] = False
    elif textual and not declared and len(patterns) + ("pattern" in names) <= 1:
        if patterns:  # Pydantic puts a key's pattern there, and its lengths in `propertyNames`
            ((given, other),) = patterns.items()
            names = names | {"pattern": given}
        if (pattern := key_pattern(names)) is None:
            return
        document.spend(len(pattern))
        node["patternProperties"] = {pattern: other}
        node["additionalProperties"] = False
    else:
        return
    del node["propertyNames"]


def _list_sets(document: Document, node: Node) -> None:
    """Says `uniqueItems` by listing the arrays, each in the order of its values."""
    if node.get("uniqueItems") is True and node.get("maxItems") not in (0, 1):
        values = _values(document, node.get("items"))
        if not values or len(values) > _MAX_SET or node.keys() & {"enum", "prefixItems"}:
            return
        document.spend(len(json.dumps(values)) << len(values) - 1)
        sizes = range(len(values) + 1)
        node["enum"] = [
            list(each) for size in sizes for each in itertools.combinations(values, size)
        ]
    node.pop("uniqueItems", None)


def _leaves(document: Document, schema: Any) -> list[Node]:
    """The alternatives that a schema comes to, through plain references and unions."""
    leaves: list[Node] = []
    seen, pending = set(), [schema]
    while pending:
        document.spend(8)
        node = pending.pop()
        if not isinstance(node, dict):
            leaves.append({} if node is True else {"not": {}})
        elif id(node) not in seen:
            seen.add(id(node))
            document.spend(len(node))
            keywords = node.keys() - _ANNOTATIONS
            if keywords == {"$ref"} and (target := document.target(node)) is not None:
                pending.append(target)
            elif keywords in ({"anyOf"}, {"oneOf"}):
                pending += reversed(node[keywords.pop()])
            else:
                leaves.append(node)
    return leaves


def _values(document: Document, schema: Any) -> list[Any] | None:
    """The scalars that a schema lists, if it says no more than that."""
    values: list[Any] = []
    for leaf in _leaves(document, schema):
        if leaf.keys() - _ANNOTATIONS - {"type"} not in ({"const"}, {"enum"}):
            return None
        listed = leaf["enum"] if "enum" in leaf else [leaf["const"]]
        document.spend(len(json.dumps(listed)))
        values += listed
    if any(isinstance(value, dict | list) for value in values):
        return None
    return list({(value, isinstance(value, bool)): value for value in values}.values())


def _disjoint(sets: list[set[Any]]) -> bool:
    return sum(map(len, sets)) == len(set().union(*sets))
