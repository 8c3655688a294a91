"""The `render-serve` command."""

import difflib
import os
import sys
from importlib import import_module

import click

from render_serve.protocol.errors import ServeError, SetupError

_COMMANDS = ("serve", "router", "worker", "up", "render", "samples", "fingerprint", "diff", "bench")


class _Root(click.Group):
    """Imports a command's module only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"{__package__}.{cmd_name}").command if cmd_name in _COMMANDS else None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] not in (*_COMMANDS, "-h", "--help", "--version"):
            # A model is followed by flags only, so a second word means that the first is a command.
            two_words = len(args) > 1 and not (args[0].startswith("-") or args[1].startswith("-"))
            near = args[0].isalpha() and difflib.get_close_matches(args[0], _COMMANDS, cutoff=0.8)
            if two_words or (near and not os.path.isdir(args[0])):
                close = difflib.get_close_matches(args[0], _COMMANDS, 1)
                hint = f" Did you mean {close[0]!r}?" if close else ""
                ctx.fail(f"No such command {args[0]!r}.{hint}")
            args = ["serve", *args]
        return super().parse_args(ctx, args)


root = _Root(
    "render-serve",
    help="Render chat requests to token IDs, route them and generate.\n\n"
    "`render-serve MODEL` is short for `render-serve serve MODEL`. MODEL is a hub name or a "
    "folder. Each flag can be set as RENDER_SERVE_<FLAG>.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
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
