"""Cuts a field's path to the part that our own schemas name, which is safe to log."""

import re
from typing import Any, TypeAlias, get_args, get_origin

from pydantic import BaseModel

from render_serve.protocol.wire import requests, tokens

_Tree: TypeAlias = dict[str, "_Tree"]

_STEP = re.compile(r"\.(\w+)|\[[0-9]{1,7}\]")
_ITEM = "[]"


def _grow(tree: _Tree, kind: Any) -> None:
    """Adds the fields of a type. An object whose keys the caller chooses has none."""
    if get_origin(kind) is list:
        _grow(tree.setdefault(_ITEM, {}), get_args(kind)[0])
    elif get_origin(kind) is not None:
        for member in get_args(kind):
            _grow(tree, member)
    elif isinstance(kind, type) and issubclass(kind, BaseModel):
        for name, field in kind.model_fields.items():
            _grow(tree.setdefault(field.alias or name, {}), field.annotation)


_FIELDS: _Tree = {"input_tokens": {}}  # vLLM's name for the prompt, in errors about its length.
for _body in (*vars(requests).values(), *vars(tokens).values()):
    _grow(_FIELDS, _body)


def known_part(param: str) -> str:
    """`tools[0].function.parameters.properties.x` gives `tools[0].function.parameters`."""
    path, tree, end = f".{param}", _FIELDS, 0
    while (step := _STEP.match(path, end)) and (name := step[1] or _ITEM) in tree:
        tree, end = tree[name], step.end()
    return path[1:end]
