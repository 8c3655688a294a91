"""Measures a JSON Schema by multiplying it out as a compiler does, without building anything.

A reference that stands alone is compiled once and shared. Where several schemas bind one value,
as in `allOf` or beside a `$ref`, each is copied into every alternative of the others.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote

from render_serve.protocol.conversation import Json
from render_serve.reply.bounds.meter import ROW_PER_LEVEL, SCHEMA_LEVELS, Meter, deepest, levels
from render_serve.reply.schemas import follow, resolve

_NAMING = frozenset({"$id", "id", "$anchor", "$dynamicAnchor"})
_BEFORE_NAME = re.compile(r"(?s).*[/?]")
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
# Keywords with schemas that are compiled on their own: one, or several by name.
_APART = {"not", "if", "then", "else", "contains", "propertyNames", "contentSchema"}


def _name(address: str) -> str:
    """The end of an address, which stays the same against any base."""
    address = unquote(address).lower()
    before = _BEFORE_NAME.match(address)
    return address[before.end() if before else 0 :].strip(".")


class References:
    def __init__(self, root: Any, meter: Meter) -> None:
        self._root = root
        self._meter = meter
        self._found: dict[str, list[Json]] = {}
        self._anchors: dict[str, list[Json]] = defaultdict(list)
        self._bases: dict[str | None, list[Json]] = defaultdict(list)  # None: under any name.
        self._bases[None].append(root)
        self._bases[""].append(root)
        for nesting, level in enumerate(levels(root)):
            meter.reach(nesting * SCHEMA_LEVELS)
            for node in level:
                if isinstance(node, dict) and not _NAMING.isdisjoint(node):
                    self._index(node)

    def _index(self, node: Json) -> None:
        for key in _NAMING:
            if isinstance(value := node.get(key), str):
                self._meter.step(1 + len(value) // 64)
                address, _, anchor = (value if key.endswith("id") else f"#{value}").partition("#")
                self._anchors[unquote(anchor)].append(node)
                if address:
                    self._bases[None].append(node)
                    self._bases[_name(address)].append(node)

    def targets(self, reference: str) -> list[Json]:
        self._meter.step(len(reference) // 128)
        if reference not in self._found:
            found = {id(node): node for node in self._search(reference) if isinstance(node, dict)}
            self._found[reference] = list(found.values())
        return self._found[reference]

    def _search(self, reference: str) -> list[Any]:
        address, _, fragment = reference.partition("#")
        # xgrammar knows no base but the root, decodes nothing and skips empty steps.
        found = [] if address else [follow(filter(None, fragment.split("/")), self._root)]
        if fragment and not unquote(fragment).startswith("/"):
            anchors = self._anchors[unquote(fragment)]
            self._meter.step(len(anchors))
            return found + anchors
        bases = self._bases[_name(address) if address else None]
        self._meter.step(len(bases) * (len(fragment) + 16) // 64)
        return found + [resolve(f"#{fragment}", base) for base in bases]


_APART |= {"additionalItems", "unevaluatedItems", "unevaluatedProperties"}
_APART_BY_NAME = {"dependencies", "dependentSchemas"}
_OBJECT = {"properties", "required", "additionalProperties", "patternProperties"}
_ARRAY = {"items", "prefixItems", "minItems", "maxItems"}
_COSTLY = _APART | _APART_BY_NAME | _OBJECT | _ARRAY | {"enum", "const", "pattern", "multipleOf"}
_BINDING = _COSTLY | {"type", "format", "minLength", "maxLength", "minProperties", "maxProperties"}
_BINDING |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}

_Trail: TypeAlias = frozenset[str]  # The references that were copied on the way to a schema.
_Schemas: TypeAlias = list[tuple[Any, _Trail]]
_Definition: TypeAlias = tuple[str, int]  # Compilers share a target only under one spelling.


class _Value(NamedTuple):
    """All that binds one value."""

    unread: _Schemas
    level: int
    plain: tuple[tuple[Json, _Trail], ...] = ()
    combining: tuple[tuple[str, Any, _Trail], ...] = ()  # Keywords that are yet to be applied.


def measure_schema(schema: Any, meter: Meter) -> None:
    """Takes any JSON value. What is no schema is left for the compiler to refuse."""
    if isinstance(schema, dict):
        meter.step(5)  # Each has a cost of its own, where one constraint holds many.
        for option in _dict(schema, "x-guidance").values():
            if isinstance(option, str):  # Whitespace and separators.
                meter.regex(option)
        meter.reach(_Expansion(schema, meter).depth())


def _dict(schema: Json, key: str) -> Json:
    return value if isinstance(value := schema.get(key), dict) else {}


def _list(schema: Json, key: str) -> list[Any]:
    return value if isinstance(value := schema.get(key), list) else []


class _Expansion:
    def __init__(self, root: Json, meter: Meter) -> None:
        self._meter = meter
        self._references = References(root, meter)
        self._recursive: set[str] = set()  # No compiler can copy these into themselves.
        self._divisors: set[float] = set()
        self._queue: list[tuple[_Definition, Json]] = [(("", 0), root)]
        self._edges: dict[_Definition, list[_Definition]] = {("", 0): []}
        self._shared: list[_Definition] = []  # What the definition at hand refers to.
        self._deepest = 0

    def depth(self) -> int:
        weights = {}
        for definition, schema in self._queue:
            self._meter.place = definition[0]
            self._meter.step(1)
            self._shared, self._deepest = self._edges[definition], 0
            pending = [_Value([(schema, frozenset())], 1)]
            while pending:
                for value in self._expand(pending.pop()):
                    self._meter.step(len(value.unread) + len(value.plain) + len(value.combining))
                    pending.append(value)
            weights[definition] = self._deepest
        self._meter.place = ""
        return deepest(weights, self._edges)

    def _reach(self, level: int) -> None:
        if level > self._deepest:
            self._deepest = level
            self._meter.reach(level)

    def _expand(self, value: _Value) -> Iterator[_Value]:
        level, plain, combining = value.level, [*value.plain], [*value.combining]
        self._reach(level)
        for node, trail in value.unread:
            if isinstance(node, dict):
                if node.keys() & _BINDING:
                    plain.append((node, trail))
                combining += [(key, node[key], trail) for key in _COMBINING if key in node]
                if types := _list(node, "type"):  # A type that is named twice is compiled twice.
                    self._meter.step(len(str(types)) // 8)
                    if repeats := len(types) - len({t for t in types if isinstance(t, str)}):
                        combining.append(("anyOf", [True] * (repeats + 1), trail))
        if combining:
            key, operand, trail = combining.pop()
            rest = _Value([], level, tuple(plain), tuple(combining))
            if key == "$ref" and isinstance(operand, str):
                yield from self._refer(operand, trail, rest)
            elif key == "$ref" or not operand or not isinstance(operand, list):
                yield rest
            else:
                self._meter.alternatives(len(operand) * 5)  # Each is more than a word.
                schemas = [(schema, trail) for schema in operand]
                for unread in [schemas] if key == "allOf" else ([each] for each in schemas):
                    yield _Value(unread, level + SCHEMA_LEVELS, rest.plain, rest.combining)
        elif costly := [(node, trail) for node, trail in plain if node.keys() & _COSTLY]:
            for unread in self._inside(costly, level):
                yield _Value(unread, level + SCHEMA_LEVELS)

    def _refer(self, reference: str, trail: _Trail, rest: _Value) -> Iterator[_Value]:
        targets = self._references.targets(reference)
        if reference in trail:
            self._recursive.add(reference)
        if targets and (rest.plain or rest.combining) and reference not in self._recursive:
            self._meter.step(len(trail) // 16)
            trail |= {reference}
            for target in targets:
                yield _Value([(target, trail)], rest.level + 1, rest.plain, rest.combining)
            return
        self._meter.step(len(targets[1:]))
        for target in targets:
            definition = (reference, id(target))
            self._shared.append(definition)
            if definition not in self._edges:
                self._edges[definition] = []
                self._queue.append((definition, target))
        if rest.plain or rest.combining:
            yield rest

    def _inside(self, plain: _Schemas, level: int) -> Iterator[_Schemas]:
        """Spends what these schemas say of their value, and gives those for each value in it."""
        patterns = []
        for node, trail in plain:
            patterns += [node["pattern"]] if isinstance(node.get("pattern"), str) else []
            patterns += _dict(node, "patternProperties")
            self._meter.alternatives(len(_list(node, "enum")))
            self._divisor(node.get("multipleOf"))
            for key in ("enum", "const"):
                if key in node:
                    self._literal(node[key], level)
            yield from ([(node[key], trail)] for key in sorted(node.keys() & _APART))
            for key in sorted(node.keys() & _APART_BY_NAME):
                yield from ([(schema, trail)] for schema in _dict(node, key).values())
        self._meter.spend(10 * len(patterns) * (len(patterns) - 1))  # Each meets each other.
        for pattern in patterns:
            self._meter.regex(pattern)
        if objects := [(node, trail) for node, trail in plain if node.keys() & _OBJECT]:
            yield from self._properties(objects, level)
        if arrays := [(node, trail) for node, trail in plain if node.keys() & _ARRAY]:
            yield from self._items(arrays)

    def _divisor(self, divisor: Any) -> None:
        """llguidance may visit each remainder. It refuses more than ten digits at once."""
        if type(divisor) in (int, float) and 0 < divisor < 2**32 and divisor not in self._divisors:
            self._divisors.add(divisor)
            digits = f"{divisor:.9e}".partition("e")[0].replace(".", "").rstrip("0")
            self._meter.spend(int(digits) // 16, "multipleOf")

    def _literal(self, value: Any, level: int) -> None:
        for nesting, nodes in enumerate(levels(value)):
            objects = [node for node in nodes if isinstance(node, dict)]
            names = [name for node in objects for name in node]
            self._meter.spend(len(nodes) + len(names))
            self._meter.literal(sum(len(text) for text in nodes + names if isinstance(text, str)))
            self._reach(level + nesting + max(map(len, objects), default=0) // ROW_PER_LEVEL)

    def _properties(self, objects: _Schemas, level: int) -> Iterator[_Schemas]:
        names: dict[str, None] = {}
        by_pattern: _Schemas = []
        for node, trail in objects:
            own = [*_dict(node, "properties"), *_list(node, "required")]
            self._meter.step(len(own) // 2)
            names |= dict.fromkeys(name for name in own if isinstance(name, str))
            by_pattern += [(each, trail) for each in _dict(node, "patternProperties").values()]
        self._meter.spend(len(names))
        self._meter.literal(sum(map(len, names)))
        self._reach(level + len(names) // ROW_PER_LEVEL)
        self._meter.step(len(names) * (len(objects) + len(by_pattern) - 1))
        parts = [(_dict(n, "properties"), n.get("additionalProperties"), t) for n, t in objects]
        for name in names:
            bound = [(named.get(name, other), trail) for named, other, trail in parts]
            yield [pair for pair in bound if pair[0] is not None] + by_pattern
        if others := [(other, trail) for _, other, trail in parts if isinstance(other, dict)]:
            yield others
        yield from ([pair] for pair in by_pattern)

    def _items(self, arrays: _Schemas) -> Iterator[_Schemas]:
        parts = []
        for node, trail in arrays:
            prefix, other = _list(node, "prefixItems"), node.get("items")
            if isinstance(other, list):  # The older spelling.
                prefix, other = prefix + other, None
            parts.append((prefix, other, trail))
            for key in ("minItems", "maxItems") if self._meter.counts_items else ():
                # llguidance 1.7, which vLLM has, writes a rule for each item.
                if isinstance(count := node.get(key), int | float) and count > 0:
                    self._meter.spend(int(min(count, 2**31)) // 4, key)
        length = max(len(prefix) for prefix, _, _ in parts) + 1
        self._meter.step(length * len(parts))
        for i in range(length):
            bound = [(prefix[i] if i < len(prefix) else other, t) for prefix, other, t in parts]
            yield [pair for pair in bound if pair[0] is not None]
