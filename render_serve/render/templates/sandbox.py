"""Jinja's immutable sandbox, with a budget on everything that can grow."""

import functools
from collections.abc import Callable, Iterator, Sized
from typing import Any

from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import generate_lorem_ipsum

from render_serve.render.templates import limits
from render_serve.render.templates.environment import Namespace, configure
from render_serve.render.templates.fast_json import known_json, tojson
from render_serve.render.templates.limits import current

KNOWN_JSON = "known json"  # A filter that only the compiler can name.
# These pick from their input, and build nothing larger than it.
_PICKING_FILTERS = frozenset(
    {"length", "count", "default", "d", "first", "last", "items", "attr", "reverse", "dictsort"}
    | {"select", "reject", "selectattr", "rejectattr", "tojson"}
)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self) -> None:
        super().__init__()
        configure(self)
        self.filters["tojson"] = tojson
        for name in self.filters.keys() - _PICKING_FILTERS:
            self.filters[name] = _budgeted_filter(name, self.filters[name])
        self.filters[KNOWN_JSON] = known_json
        self.globals["namespace"] = Namespace

    @property
    def in_time(self) -> bool:
        return current.get().check_time()

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%" and type(left) is int:
            return left % right
        current.get().allow(limits.operator(operator, left, right))
        return self.binop_table[operator](left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = current.get()
        if type(function) is Macro:
            budget.check_time()
            return function(context.eval_ctx, *args, **kwargs)
        if function is Namespace:
            budget.has_repeats |= any(type(value) is Namespace for value in kwargs.values())
            return Namespace(*args, **kwargs)
        if function is generate_lorem_ipsum:
            budget.allow(limits.lorem_ipsum(*args, **kwargs))
        owner = getattr(function, "__self__", None)
        if owner is not None and (estimate := limits.METHODS.get(function.__name__)):
            args = tuple(map(_listed, args))
            budget.allow(estimate(owner, *args, **kwargs))
        elif not isinstance(owner, str):
            budget.keep((args, kwargs))
        return budget.sized(super().call(context, function, *args, **kwargs))

    def method(self, context: Context, owner: Any, name: str) -> Callable[..., Any]:
        """`owner.name`, to be called at once."""
        return functools.partial(self.call, context, self.getattr(owner, name))

    def mutator(self, context: Context, owner: Any, name: str) -> Callable[..., Any]:
        """Like `method`, for `append` and its kind. The template has only copies of the input."""
        if type(owner) not in (list, dict) or not hasattr(owner, name):
            return self.method(context, owner, name)

        def mutate(*args: Any, **kwargs: Any) -> Any:
            current.get().has_repeats = True
            return self.call(context, getattr(owner, name), *map(_listed, args), **kwargs)

        return mutate

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        formatter = super().wrap_str_format(value)
        if formatter is None:
            return None

        def budgeted(*args: Any, **kwargs: Any) -> str:
            current.get().allow(limits.braces(value.__self__, (args, kwargs)))
            return formatter(*args, **kwargs)

        return budgeted


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator) and not isinstance(value, Sized) else value


def _budgeted_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    estimate = limits.FILTERS.get(name)
    at = int(hasattr(function, "jinja_pass_arg"))  # Jinja's own argument comes before the value.

    @functools.wraps(function)
    def budgeted(*args: Any, **kwargs: Any) -> Any:
        budget = current.get()
        if name in ("join", "list", "sum"):
            args = (*args[:at], _listed(args[at]), *args[at + 1 :])
        elif name == "indent" and isinstance(args[at], list):
            raise TypeError("indent takes a string, not a list")  # Jinja would append to it first.
        if name not in ("list", "map"):
            budget.printable((args[at:], kwargs))
        if estimate is not None:
            budget.allow(estimate(*args[at:], **kwargs))
        result = function(*args, **kwargs)
        return _kept(result) if name == "map" else budget.sized(result)

    return budgeted


def _kept(values: Iterator[Any]) -> Iterator[Any]:
    budget = current.get()
    for value in values:
        budget.check_time()
        yield budget.keep(value)
