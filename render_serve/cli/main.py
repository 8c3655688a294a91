"""The `render-serve` command."""

import difflib
import os
import sys
from importlib import import_module
from typing import Any

import click

from render_serve.protocol.errors import ServeError, SetupError


class LazyGroup(click.Group):
    """Imports `render_serve.cli.<module>.command` only when it is asked for."""

    def __init__(self, name: str, modules: dict[str, str], **settings: Any) -> None:
        super().__init__(name, **settings)
        self._modules = modules

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*self._modules, *self.commands]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self._modules:
            return super().get_command(ctx, cmd_name)
        command: click.Command = import_module(f"{__package__}.{self._modules[cmd_name]}").command
        return command


class _Root(LazyGroup):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        commands = self.list_commands(ctx)
        if args and args[0] not in (*commands, "-h", "--help", "--version"):
            # A model is followed by flags only, so a second word means that the first is a command.
            if len(args) > 1 and not (args[0].startswith("-") or args[1].startswith("-")):
                close = difflib.get_close_matches(args[0], commands, 1)
                ctx.fail(
                    f"No such command {args[0]!r}."
                    + "".join(f" Did you mean {name!r}?" for name in close)
                )
            args = ["serve", *args]
        return super().parse_args(ctx, args)


root = _Root(
    "render-serve",
    {name: name for name in ("serve", "router", "worker", "up", "render", "fingerprint", "diff")},
    help="Render chat requests to token IDs, route them and generate.\n\n"
    "`render-serve MODEL` is short for `render-serve serve MODEL`. MODEL is a hub name or a "
    "folder. Each flag can be set as RENDER_SERVE_<FLAG>.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
root.add_command(
    LazyGroup(
        "bench",
        {name: f"bench_{name}" for name in ("render", "throughput", "kernels")},
        help="Measure speed on this hardware.",
    )
)
click.version_option(package_name="render-serve")(root)


def main() -> None:
    # Meant for another program, it would mix our processes' metrics and zero a worker's gauges.
    os.environ.pop("PROMETHEUS_MULTIPROC_DIR", None)
    try:
        root(prog_name="render-serve")
    except (SetupError, ServeError) as error:
        click.echo(f"render-serve: {' '.join(str(error).split())}", err=True)
        sys.exit(2)
