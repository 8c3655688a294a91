"""`render-serve diff A B`: would two renderers give the same token IDs?"""

import shlex
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from render_serve.cli.fingerprint_options import (
    refuse_model_flag,
    refuse_render_flags,
    target_flags,
    typed_values,
)
from render_serve.protocol.errors import SetupError

if TYPE_CHECKING:
    from render_serve.cli.diff_findings import Findings

_side_flags = target_flags(click.Command("", add_help_option=False))


@click.command("diff")
@click.argument("a")
@click.argument("b")
@click.option(
    "--requests",
    type=click.File("rb"),
    help="Also compare these request bodies: JSON or JSON Lines.",
)
@click.option("--a-flags", default="", metavar="FLAGS", help="Any of the flags below, for A alone.")
@click.option("--b-flags", default="", metavar="FLAGS", help="The same for B.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, for a pipeline.")
@target_flags
@click.pass_context
def command(ctx: click.Context, /, as_json: bool, **values: Any) -> None:
    """Compare two models, manifest files or running servers.

    Exits with 0 if they agree, 1 if they differ, and 2 if they could not be compared. A router
    also needs a worker that takes token IDs.
    """
    from render_serve.cli.diff_findings import Findings

    found = Findings(None if as_json else click.echo)
    try:
        found.facts["same"] = _compare(ctx, found, **values)
    except SetupError as error:
        found.facts["error"] = str(error)
        raise
    finally:
        if as_json:
            click.echo(found.to_json())
    ctx.exit(0 if found.facts["same"] else 1)


def _compare(
    ctx: click.Context,
    found: "Findings",
    /,
    a: str,
    b: str,
    requests: BinaryIO | None,
    a_flags: str,
    b_flags: str,
    **values: Any,
) -> bool:
    import asyncio

    from render_serve.cli.diff_report import compare_targets, read_probes
    from render_serve.cli.fingerprint_targets import is_model, is_url, open_target, settle

    if not is_model(a) and not is_model(b):
        refuse_render_flags(ctx, f"{a} or {b}")
    if not is_url(a) and not is_url(b):
        refuse_model_flag(ctx, f"{a} or {b}")
    sides = []
    for name, flag, text in ((a, "--a-flags", a_flags), (b, "--b-flags", b_flags)):
        own = _parse(flag, text)
        if not is_model(name):
            refuse_render_flags(own, name)
        if not is_url(name):
            refuse_model_flag(own, name)
        sides.append((name, values | typed_values(own)))
    bodies = None if requests is None else read_probes(requests)

    async def run() -> bool:
        async with AsyncExitStack() as stack:
            first, second = [await open_target(name, own, stack) for name, own in sides]
            first, second = await settle(first, second), await settle(second, first)
            return await compare_targets(first, second, bodies, found)

    return asyncio.run(run())


def _parse(flag: str, text: str) -> click.Context:
    try:
        return _side_flags.make_context(flag, shlex.split(text))
    except click.ClickException as error:
        raise SetupError(f"{flag}: {error.format_message()}") from error
    except ValueError as error:
        raise SetupError(f"{flag}: {error}") from error
