"""Turns option dataclasses into flags, and parsed flags back into the dataclasses."""

import dataclasses
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

import click

from render_serve.protocol.flags import Implied

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

PREFIX = "RENDER_SERVE_"


class _Parsed(click.ParamType):  # type: ignore[type-arg]
    name = "value"

    def __init__(self, parse: Callable[[str], Any]) -> None:
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


def flag_name(field: dataclasses.Field[Any]) -> str:
    return field.name.replace("_", "-")


def variable_name(field: dataclasses.Field[Any]) -> str:
    return PREFIX + flag_name(field).upper().replace("-", "_")


def _show(field: dataclasses.Field[Any]) -> str | None:
    default = field.default
    if default is None or default == () or default is False:
        return None
    if field.metadata["metavar"] == "SIZE" and isinstance(default, int) and default >= 1 << 20:
        return f"{default / (1 << 20):g}MiB"
    return "on" if default is True else str(default)


def _flag(field: dataclasses.Field[Any], hint: Any) -> Callable[[F], F]:
    name, metavar = flag_name(field), field.metadata["metavar"]
    multiple = typing.get_origin(hint) is tuple
    if multiple or typing.get_origin(hint) in (types.UnionType, typing.Union):
        hint = typing.get_args(hint)[0]
    kind: Any = hint
    if field.metadata["parse"]:
        kind = _Parsed(field.metadata["parse"])
        metavar = metavar or ("N" if hint is int else None)
    elif typing.get_origin(hint) is Literal:
        kind = click.Choice(typing.get_args(hint))
    shown = _show(field)
    return click.option(
        f"--{name}/--no-{name}" if hint is bool else f"--{name}",
        field.name,
        type=kind,
        default=None if isinstance(field.default, Implied) else field.default,
        multiple=multiple,
        metavar=metavar,
        envvar=variable_name(field),
        help=field.metadata["help"] + (f"  [default: {shown}]" if shown else ""),
    )


def flags(*classes: type[Any], omit: tuple[str, ...] = ()) -> Callable[[F], F]:
    """Gives a command one flag for each field. It receives them as keywords, for `gather`."""

    def decorate(command: F) -> F:
        for cls in reversed(classes):
            hints = typing.get_type_hints(cls)
            for field in reversed(dataclasses.fields(cls)):
                if field.name not in omit:
                    add: Callable[[F], F] = _flag(field, hints[field.name])
                    command = add(command)
        return command

    return decorate


def gather(cls: type[T], values: Mapping[str, Any]) -> T:
    names = (field.name for field in dataclasses.fields(cls))  # type: ignore[arg-type]
    return cls(**{name: values[name] for name in names if values.get(name) is not None})
