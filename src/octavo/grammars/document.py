"""A JSON schema's subschemas and references, and what it costs to expand them."""

import json
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, TypeGuard
from urllib.parse import unquote

from octavo.grammars.limits import MAX_EXPANDED_BYTES, MAX_MIN_LENGTH, MAX_MULTIPLE, too_complex

Node = dict[str, Any]

_BY_NAME = ("properties", "patternProperties")
_INSIDE = ("additionalProperties", "additionalItems", "items", "prefixItems")
_IN_PLACE = ("allOf", "anyOf", "oneOf")
# Rewriting moves what stands under these.
_MOVING = re.compile(r"/(?:oneOf|additionalProperties|patternProperties)(?:/|$)")


class Document:
    def __init__(self, root: Node, expanded: int) -> None:
        self.root = root
        self.expanded = expanded  # bytes, with those of the grammar's earlier schemas
        self._sizes: dict[int, tuple[int, int]] = {}
        # An inner `$id` changes what references mean. Those are left to llguidance.
        self.local = not any(
            isinstance(node.get("$id"), str) for node in _objects([*root.values()])
        )
        self.nodes = self._subschemas()
        for node, target in [(node, self.target(node)) for node in self.nodes]:
            if target is not None and _MOVING.search(node["$ref"]):
                self.spend(len(json.dumps(target)))
                node |= self.define(target)

    def target(self, node: Node) -> Any:
        """What a `$ref` points to, or None if that is not known."""
        pointer = node.get("$ref")
        if not self.local or not isinstance(pointer, str) or pointer[:2] not in ("#", "#/"):
            return None
        found: Any = self.root
        try:
            for step in unquote(pointer).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                found = found[int(key) if isinstance(found, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
        return found

    def define(self, schema: Any) -> Any:
        """A reference to a schema, so that using it many times costs little."""
        if not self.local or not isinstance(schema, dict):
            return schema
        definitions = self.root.setdefault("$defs", {})
        name = f"shared-{len(definitions)}"
        while name in definitions:
            name += "-"
        definitions[name] = schema
        return {"$ref": f"#/$defs/{name}"}

    def spend(self, size: int) -> None:
        self.expanded += size
        if self.expanded > MAX_EXPANDED_BYTES:
            raise too_complex(
                f"its references and combinations expand to over {MAX_EXPANDED_BYTES} bytes. "
                "Use fewer allOf, and fewer keywords beside anyOf"
            )

    def spend_on_products(self) -> None:
        """llguidance multiplies out whatever applies to the same value, and copies as it goes."""
        for node in self.nodes:
            keywords = sum(key in node for key in (*_IN_PLACE, "$ref"))
            members = len(_listed(node.get("allOf")))
            if members > 1 or keywords + bool(_inside(node) or "enum" in node) > 1:
                self.spend(self._size(node)[1])

    def _size(self, node: Any) -> tuple[int, int]:
        """The alternatives and the bytes of a schema that is multiplied out."""
        if not isinstance(node, dict):
            return 1, 0
        if id(node) not in self._sizes:
            self._sizes[id(node)] = 1, 0  # for a schema that contains itself
            inside = [self._size(each) for each in _inside(node)]
            own = [node.get(key) for key in ("const", "pattern", "required")]
            own += [name for key in _BY_NAME for name in _named(node.get(key))]
            ways = max((each[0] for each in inside), default=1)
            size = len(json.dumps(own)) + sum(each[1] for each in inside)
            parts = [self._size(each) for each in (*_listed(node.get("allOf")), self.target(node))]
            if values := _listed(node.get("enum")):
                parts.append((1, len(json.dumps(values))))
            for key in ("anyOf", "oneOf"):
                if branches := [self._size(each) for each in _listed(node.get(key))]:
                    parts.append((sum(b[0] for b in branches), sum(b[1] for b in branches)))
            for more_ways, more_size in parts:
                ways, size = ways * more_ways, size * more_ways + more_size * ways
                ways, size = min(ways, 2**40), min(size, 2**40)
            self._sizes[id(node)] = ways, size
        return self._sizes[id(node)]

    def _subschemas(self) -> list[Node]:
        found: dict[int, Node] = {}
        pending = [self.root]
        while pending:
            if isinstance(node := pending.pop(), dict) and id(node) not in found:
                found[id(node)] = node
                pending += [*_inside(node), self.target(node)]
                pending += (each for key in _IN_PLACE for each in _listed(node.get(key)))
                for key in ("$defs", "definitions"):
                    pending += _named(node.get(key)).values()
        return list(found.values())


def is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float)


def _inside(node: Node) -> list[Any]:
    """The schemas of an object's values and an array's items."""
    named = [each for key in _BY_NAME for each in _named(node.get(key)).values()]
    return named + [each for key in _INSIDE for each in _listed(node.get(key))]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if isinstance(value, dict) else []


def _named(value: Any) -> Node:
    return value if isinstance(value, dict) else {}


def _objects(values: list[Any]) -> Iterator[Node]:
    pending = list(values)
    while pending:
        if isinstance(value := pending.pop(), dict):
            yield value
            pending += value.values()
        elif isinstance(value, list):
            pending += value


def check_numbers(roots: list[Node]) -> None:
    """Each remainder and each counted character is a state of the lexer, which no fuel limits."""
    multiple = 1
    for node in _objects(roots):
        if is_number(least := node.get("minLength")) and least > MAX_MIN_LENGTH:
            raise too_complex(f"minLength may be {MAX_MIN_LENGTH} at most")
        if is_number(step := node.get("multipleOf")) and 0 < step < math.inf:
            digits = f"{Decimal(str(step)).normalize():f}".replace(".", "")
            if (multiple := math.lcm(multiple, int(digits))) > MAX_MULTIPLE:
                raise too_complex(
                    f"the digits of all multipleOf need a common multiple of at most {MAX_MULTIPLE}"
                )
