"""`render-serve MODEL`: the render service."""

from typing import Any

import click

from render_serve.api.options import ServerOptions
from render_serve.cli.flags import flags, gather
from render_serve.render.options import RenderOptions


@click.command("serve")
@click.argument("model")
@flags(ServerOptions, RenderOptions)
def command(model: str, **values: Any) -> None:
    """Run the render service: no weights, no torch, no GPU."""
    from render_serve.api.server import prepare, serve
    from render_serve.api.service import Service
    from render_serve.cli.wiring import load_text_side, model_names

    options = gather(ServerOptions, values)
    listener = prepare(options)
    text = load_text_side(model, gather(RenderOptions, values))
    service = Service(
        role="renderer",
        model_names=model_names(model, options),
        manifest=text.renderer.fingerprint,
        options=options,
        text=text,
    )
    serve(service, listener)
