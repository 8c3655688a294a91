"""The Jinja environment that transformers gives a chat template, plus `from_json`."""

import json
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedEnvironment
from jinja2.utils import Namespace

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


class PublicNamespace(Namespace):
    """Python looks up its protocols under underscored names, so a template may not set them."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(name, str) and name.startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name!r}: it starts with an underscore")
        super().__setitem__(name, value)


class _DictMaker:
    """Stands in for `dict`, whose unbound methods would change any mapping they are given."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)

    def fromkeys(self, keys: Any, value: Any = None, /) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


def raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def tojson(
    x: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def from_json(text: str) -> Any:
    return json.loads(text)


def make_environment(
    kind: type[SandboxedEnvironment] = ImmutableSandboxedEnvironment,
) -> SandboxedEnvironment:
    environment = kind(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, loopcontrols]
    )
    environment.filters.update(tojson=tojson, from_json=from_json)
    environment.globals.update(
        raise_exception=raise_exception, namespace=PublicNamespace, dict=_DictMaker()
    )
    return environment


def mutates(tree: nodes.Template) -> bool:
    """Whether the template calls a method, such as `append`, that changes a list or a dict."""
    return any(
        isinstance(call.node, nodes.Getattr) and call.node.attr in MUTATORS
        for call in tree.find_all(nodes.Call)
    )


def copy_data(value: Any) -> Any:
    """A copy of JSON-like data that shares no container with it."""
    if isinstance(value, dict):
        return {key: copy_data(item) for key, item in value.items()}
    if isinstance(value, list):
        return [copy_data(item) for item in value]
    if isinstance(value, tuple):
        return tuple(copy_data(item) for item in value)
    return value
