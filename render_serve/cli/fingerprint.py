"""`render-serve fingerprint TARGET`: show or export a fingerprint."""

import json
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any

import click

from render_serve.cli.fingerprint_options import (
    refuse_model_flag,
    refuse_render_flags,
    target_flags,
)
from render_serve.protocol.errors import SetupError

if TYPE_CHECKING:
    from render_serve.cli.fingerprint_targets import Target
    from render_serve.fingerprint.manifest import Manifest


@click.command("fingerprint")
@click.argument("target")
@click.option("--json", "as_json", is_flag=True, help="Write the manifest, for diff or a worker.")
@target_flags
@click.pass_context
def command(ctx: click.Context, /, target: str, as_json: bool, **values: Any) -> None:
    """Show the fingerprint of a model, a manifest file or a running server."""
    import asyncio

    from render_serve.cli.fingerprint_targets import is_model, is_url, open_target, settle

    async def read() -> "Target":
        async with AsyncExitStack() as stack:
            return await settle(await open_target(target, values, stack))

    if not is_model(target):
        refuse_render_flags(ctx, target)
    if not is_url(target):
        refuse_model_flag(ctx, target)
    opened = asyncio.run(read())
    if (manifest := opened.manifest) is None:
        raise SetupError(f"{opened} can only be probed: run `render-serve diff MODEL {target}`")
    click.echo(_export(manifest) if as_json else "\n".join(_summary(manifest, opened.digests[1:])))


def _export(manifest: "Manifest") -> str:
    """Indented for reading and for version control, but with the samples on one line."""
    value = manifest.to_json(samples=True)
    samples = value.pop("samples", None)
    text = json.dumps(value, indent=2)
    if samples is None:
        return text
    return f'{text[:-2]},\n  "samples": {json.dumps(samples, separators=(",", ":"))}\n}}'


def _summary(manifest: "Manifest", others: tuple[str, ...]) -> list[str]:
    from render_serve.fingerprint.differences import abridge, printable

    lines = [manifest.digest, *(f"also takes {digest}" for digest in others)]
    if not manifest.complete:
        lines.append(f"INCOMPLETE, so it matches nothing: {manifest.info.get('incomplete')}")
    for name, facts in manifest.parts.items():
        lines += ["", f"{name:<12}{manifest.hashes[name][:12]}"]
        if name == "behaviour":
            refused = [probe for probe, value in facts.items() if value == "refused"]
            lines.append(f"  {len(facts)} probes; refused: {', '.join(refused) or 'none'}")
        else:
            lines += [f"  {fact}: {abridge(value)}" for fact, value in facts.items()] or ["  none"]
    lines += ["", "outside the digest", *(f"  {k}: {v}" for k, v in manifest.info.items())]
    return [printable(line) for line in lines]
