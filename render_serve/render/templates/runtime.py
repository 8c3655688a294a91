"""Quicker stand-ins for Jinja's `namespace` and `loop`."""

from collections.abc import Iterator
from typing import Any

from jinja2.exceptions import SecurityError
from jinja2.runtime import LoopContext, Undefined

LOOP_ATTRIBUTES = frozenset(
    {"index", "index0", "revindex", "revindex0", "first", "last", "length", "previtem", "nextitem"}
)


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


class ListLoop(LoopContext):
    """`loop` over a list that does not change, where no item has to be read ahead."""

    last = False  # Not a property, because templates read it at every step.

    def __iter__(self) -> Iterator[tuple[Any, LoopContext]]:  # type: ignore[override]
        final = len(self._items) - 1
        for index, item in enumerate(self._items):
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
    return (ListLoop if type(iterable) is list else LoopContext)(iterable, *args)
