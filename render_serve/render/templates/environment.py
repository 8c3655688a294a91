"""The Jinja environment that transformers gives a chat template, plus `from_json`."""

import json
from typing import Any, NoReturn

from jinja2 import Environment, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Macro

MUTATORS = frozenset(
    {"append", "extend", "insert", "pop", "remove", "reverse", "sort", "clear"}
    | {"update", "setdefault", "popitem"}
)


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Its body is its own scope."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_body"), [], [], body).set_lineno(line)

    def _body(self, caller: Macro) -> str:
        return caller()


class _DictMaker:
    """Stands in for `dict`, whose unbound methods would change any mapping they are given."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)

    def fromkeys(self, keys: Any, value: Any = None, /) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


def raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def from_json(text: str) -> Any:
    return json.loads(text)


def configure(environment: Environment) -> None:
    """Sets all but `tojson`, `namespace` and `strftime_now`."""
    environment.trim_blocks = environment.lstrip_blocks = True
    environment.add_extension(GenerationTag)
    environment.add_extension(loopcontrols)
    environment.filters["from_json"] = from_json
    environment.globals.update(raise_exception=raise_exception, dict=_DictMaker())


def mutates(tree: nodes.Template) -> bool:
    """Whether the template calls a method, such as `append`, that changes a list or a dict."""
    return any(
        isinstance(call.node, nodes.Getattr) and call.node.attr in MUTATORS
        for call in tree.find_all(nodes.Call)
    )


def copy_data(value: Any) -> Any:
    """A copy of JSON-like data that shares no container with it."""
    if isinstance(value, dict):
        return {k: item if type(item) is str else copy_data(item) for k, item in value.items()}
    if isinstance(value, list):
        return [copy_data(item) for item in value]
    if isinstance(value, tuple):
        return tuple(copy_data(item) for item in value)
    return value
