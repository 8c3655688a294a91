"""`render-serve router MODEL --worker URL ...`"""

import dataclasses
from typing import Any

import click

from render_serve.api.options import ServerOptions
from render_serve.cli.flags import flags, gather
from render_serve.render.options import RenderOptions
from render_serve.router.options import RouterOptions


@click.command("router")
@click.argument("model")
@flags(RouterOptions, ServerOptions, RenderOptions)
def command(model: str, **values: Any) -> None:
    """Render requests, and send each to the best worker that would have made the same tokens."""
    from render_serve.api.server import prepare, serve
    from render_serve.api.service import Service
    from render_serve.cli.wiring import load_text_side, model_names
    from render_serve.router.discovery import Discovery
    from render_serve.router.engine import Router
    from render_serve.router.remote_prompts import RemotePrompts
    from render_serve.router.report import worker_routes

    options, routing = gather(ServerOptions, values), gather(RouterOptions, values)
    discovery = Discovery(routing)
    listener = prepare(options)
    text = load_text_side(model, gather(RenderOptions, values))
    names = model_names(model, options)
    router = Router(text.renderer, names, routing, discovery)
    if routing.render_url:
        prompts = RemotePrompts(routing.render_url, text.renderer, text.prompts, router.transport)
        text = dataclasses.replace(text, prompts=prompts)
    service = Service(
        role="router",
        model_names=names,
        manifest=text.renderer.fingerprint,
        options=options,
        text=text,
        engine=router,
    )
    serve(service, listener, [worker_routes(router.report)])
