"""A JSON schema's subschemas and references, and what it costs to expand them."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple, TypeGuard
from urllib.parse import unquote

from octavo.grammars.limits import MAX_EXPANDED_BYTES, MAX_MIN_LENGTH, MAX_MULTIPLE, too_complex

Node = dict[str, Any]

_BY_NAME = ("properties", "patternProperties")
_INSIDE = ("additionalProperties", "additionalItems", "items", "prefixItems")
_IN_PLACE = ("allOf", "anyOf", "oneOf")
# Rewriting moves what stands under these.
_MOVING = re.compile(r"/(?:oneOf|additionalProperties|patternProperties)(?:/|$)")
_MAX_REMAINDERS = 4 * MAX_MULTIPLE  # of a whole grammar


class _Product(NamedTuple):
    """A schema that is multiplied out."""

    size: int = 0
    ways: int = 1  # the alternatives of the value itself
    most: int = 1  # those, times the most that any value within it has
    by_name: dict[str, int] | None = None  # `most` of each property; None if others have schemas


class Document:
    def __init__(self, root: Node, expanded: int) -> None:
        self.root = root
        self.expanded = expanded  # bytes, with those of the grammar's earlier schemas
        self._sizes: dict[int, _Product] = {}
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
                self.spend(self._size(node).size)

    def multiples(self) -> set[int]:
        """For each value, the common multiple of all the `multipleOf` that can apply to it."""
        found, seen, pending = set(), set(), [[self.root]]
        while pending:
            nodes = self._in_place(pending.pop())
            if any("$ref" in node and self.target(node) is None for node in nodes):
                return {_multiple(_objects([self.root]))}
            if (key := frozenset(map(id, nodes))) in seen:
                continue
            seen.add(key)
            found.add(_multiple(nodes))
            by_name = defaultdict(list)
            for node in nodes:
                for name, each in _named(node.get("properties")).items():
                    by_name[name].append(each)
            unnamed = [each for node in nodes for each in _unnamed(node)]
            self.spend(8 * (len(by_name) + 1) * (len(unnamed) + 1))
            pending += (each + unnamed for each in (*by_name.values(), []))
        return found

    def _in_place(self, pending: list[Any]) -> list[Node]:
        """Some schemas of a value, with all that they combine or refer to."""
        found: dict[int, Node] = {}
        while pending:
            self.spend(8)
            if isinstance(node := pending.pop(), dict) and id(node) not in found:
                found[id(node)] = node
                pending += (each for key in _IN_PLACE for each in _listed(node.get(key)))
                pending += filter(None, [self.target(node)])
        return list(found.values())

    def _size(self, node: Any) -> _Product:
        if not isinstance(node, dict):
            return _Product(by_name={})
        if id(node) not in self._sizes:
            self._sizes[id(node)] = _Product(by_name={})  # for a schema that contains itself
            inside = [self._size(each) for each in _inside(node)]
            own = [node.get(key) for key in ("const", "pattern", "required")]
            own += [name for key in _BY_NAME for name in _named(node.get(key))]
            named = {k: self._size(v).most for k, v in _named(node.get("properties")).items()}
            product = _Product(
                size=len(json.dumps(own)) + sum(each.size for each in inside),
                most=max((each.most for each in inside), default=1),
                by_name=None if any(_unnamed(node)) else named,
            )
            parts = [self._size(each) for each in (*_listed(node.get("allOf")), self.target(node))]
            if values := _listed(node.get("enum")):
                parts.append(_Product(len(json.dumps(values)), by_name={}))
            for key in ("anyOf", "oneOf"):
                if branches := [self._size(each) for each in _listed(node.get(key))]:
                    parts.append(self._either(branches))
            for part in parts:
                product = self._both(product, part)
            self._sizes[id(node)] = product
        return self._sizes[id(node)]

    def _either(self, branches: list[_Product]) -> _Product:
        by_name: dict[str, int] = {}
        for branch in branches:
            self.spend(len(branch.by_name or ()))
            for name, most in (branch.by_name or {}).items():
                by_name[name] = by_name.get(name, 0) + most
        size, ways, most = (sum(column) for column in zip(*(b[:3] for b in branches), strict=True))
        known = all(branch.by_name is not None for branch in branches)
        return _Product(size, ways, most, by_name if known else None)

    def _both(self, first: _Product, second: _Product) -> _Product:
        """Alternatives multiply only within a property that both have. `first` is used up."""
        ours, theirs, by_name = first.most, second.most, None
        if first.by_name is not None and second.by_name is not None:
            self.spend(len(second.by_name))
            by_name = first.by_name
            shared = [name for name in second.by_name if name in by_name]
            ours = min(ours, first.ways * max((by_name[k] for k in shared), default=1))
            theirs = min(theirs, second.ways * max((second.by_name[k] for k in shared), default=1))
            by_name |= {k: min(by_name.get(k, 1) * v, 2**40) for k, v in second.by_name.items()}
        return _Product(
            size=min(first.size * theirs + second.size * ours, 2**40),
            ways=min(first.ways * second.ways, 2**40),
            most=min(max(first.most * theirs, second.most * ours), 2**40),
            by_name=by_name,
        )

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
    return [*_named(node.get("properties")).values(), *_unnamed(node)]


def _unnamed(node: Node) -> list[Any]:
    patterned = _named(node.get("patternProperties")).values()
    return [*patterned, *(each for key in _INSIDE for each in _listed(node.get(key)))]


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


def _multiple(nodes: Iterable[Node]) -> int:
    multiple = 1
    for node in nodes:
        if is_number(step := node.get("multipleOf")) and 0 < step < math.inf:
            digits = f"{Decimal(str(step)).normalize():f}".replace(".", "")
            if (multiple := math.lcm(multiple, int(digits))) > MAX_MULTIPLE:
                raise too_complex(
                    "the digits of one value's multipleOf need a common multiple of at most "
                    f"{MAX_MULTIPLE}"
                )
    return multiple


def check_numbers(document: Document, multiples: set[int]) -> None:
    """Each remainder and each counted character is a state of the lexer, which no fuel limits.

    `multiples` gathers those of all the grammar's schemas.
    """
    nodes = list(_objects([document.root]))
    if any(is_number(least := each.get("minLength")) and least > MAX_MIN_LENGTH for each in nodes):
        raise too_complex(f"minLength may be {MAX_MIN_LENGTH} at most")
    if any("multipleOf" in each for each in nodes):
        multiples |= document.multiples()
        if sum(multiples) > _MAX_REMAINDERS:
            raise too_complex(f"the digits of all multipleOf may add up to {_MAX_REMAINDERS}")
