"""Finds all that a `$ref` may mean. Compilers differ in how they read one."""

import re
from collections import defaultdict
from typing import Any
from urllib.parse import unquote

from render_serve.protocol.conversation import Json
from render_serve.render.output.bounds.meter import SCHEMA_LEVELS, Meter, levels
from render_serve.render.output.schemas import follow, resolve

_NAMING = frozenset({"$id", "id", "$anchor", "$dynamicAnchor"})
_BEFORE_NAME = re.compile(r"(?s).*[/?]")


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
