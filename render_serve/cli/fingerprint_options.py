"""The flags that `fingerprint` and `diff` share."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from render_serve.cli.flags import flag_name, flags
from render_serve.protocol.errors import SetupError
from render_serve.protocol.flags import option, seconds
from render_serve.render.options import RenderOptions

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True, kw_only=True)
class AccessOptions:
    api_key: str | None = option(None, "The key to send to a server.")
    model: str | None = option(None, "Which of a server's models to ask for.", metavar="NAME")
    timeout: float = option(30.0, "Seconds to wait for each of a server's replies.", parse=seconds)


def target_flags(command: F) -> F:
    """Every render flag is accepted, so that a server's own can be pasted in."""
    add: Callable[[F], F] = flags(AccessOptions, RenderOptions)
    return add(command)


def typed_values(ctx: click.Context) -> dict[str, Any]:
    """The flags that were on the command line, and not in the environment or left out."""
    return {
        name: value
        for name, value in ctx.params.items()
        if ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE
    }


def refuse_model_flag(ctx: click.Context, target: str) -> None:
    if "model" in typed_values(ctx):
        raise SetupError(f"--model applies to a server, and not to {target}")


def refuse_render_flags(ctx: click.Context, target: str) -> None:
    """Ignoring a flag would make a comparison look as if it had been made with it."""
    typed = typed_values(ctx)
    for field in dataclasses.fields(RenderOptions):
        if field.name in typed:
            raise SetupError(f"--{flag_name(field)} applies to a model, and not to {target}")
