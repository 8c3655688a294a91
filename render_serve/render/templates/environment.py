"""The Jinja environment that transformers gives a chat template, plus `from_json`."""

import json
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NoReturn

from jinja2 import Environment, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext, Macro, Undefined

MUTATORS = frozenset(
    {"append", "extend", "insert", "pop", "remove", "reverse", "sort", "clear"}
    | {"update", "setdefault", "popitem"}
)
LOOP_ATTRIBUTES = frozenset(
    {"index", "index0", "revindex", "revindex0", "first", "last", "length", "previtem", "nextitem"}
)

# What to write before and after the body of each `{% generation %}`, while a mask is worked out.
generation_marks: ContextVar[tuple[str, str] | None] = ContextVar("generation_marks", default=None)


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Its body is its own scope."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_body"), [], [], body).set_lineno(line)

    def _body(self, caller: Macro) -> str:
        marks = generation_marks.get()
        return caller().join(marks) if marks else caller()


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


class Namespace:
    """Python looks up its protocols under underscored names, so a template may not set them."""

    __slots__ = ("_values",)

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self._values: dict[Any, Any] = dict(*args, **kwargs)
        for name in self._values:
            check_name(name)

    def __getattr__(self, name: str) -> Any:
        try:
            return self._values[name]
        except KeyError:
            raise AttributeError(name) from None

    def __repr__(self) -> str:
        return f"<Namespace {self._values!r}>"


def check_name(name: object) -> None:
    if isinstance(name, str) and name.startswith("_"):
        raise SecurityError(f"a namespace cannot hold {name!r}: it starts with an underscore")


class ResumedItems(list[Any]):
    """A list whose iteration may leave out the items before `start`."""

    start = 0


class ListLoop(LoopContext):
    """`loop` over a list that does not change, where no item has to be read ahead."""

    last = False  # Not a property, because templates read it at every step.

    def __iter__(self) -> Iterator[tuple[Any, LoopContext]]:  # type: ignore[override]
        items = self._items
        final = len(items) - 1
        for index, item in enumerate(items, items.start if isinstance(items, ResumedItems) else 0):
            self.index0, self.last = index, index == final
            yield item, self

    @property
    def _items(self) -> list[Any]:
        return self._iterable  # type: ignore[return-value]

    @property
    def previtem(self) -> Any:
        return (
            self._items[self.index0 - 1] if self.index0 else Undefined("there is no previous item")
        )

    @property
    def nextitem(self) -> Any:
        return Undefined("there is no next item") if self.last else self._items[self.index0 + 1]


def start_loop(iterable: Any, *args: Any) -> LoopContext:
    is_list = type(iterable) is list or isinstance(iterable, ResumedItems)
    return (ListLoop if is_list else LoopContext)(iterable, *args)
