"""`render-serve router MODEL --worker URL ...`"""

from typing import Any

import click

from render_serve.api.server_options import ServerOptions
from render_serve.cli.added_models import add_model_flag, model_specs
from render_serve.cli.flags import flags, gather
from render_serve.render.options import RenderOptions
from render_serve.router.router_options import RouterOptions


@click.command("router")
@click.argument("model")
@add_model_flag
@flags(RouterOptions, ServerOptions, RenderOptions)
def command(model: str, **values: Any) -> None:
    """Render requests, and send each to the best worker with the same vocabulary and template."""
    from render_serve.api.server import serve, set_up
    from render_serve.api.service import Service
    from render_serve.cli.served_model import load_models
    from render_serve.router.pool.discovery import Discovery
    from render_serve.router.render_services import RenderServices
    from render_serve.router.rollouts.recorder import Recorder
    from render_serve.router.router import Router
    from render_serve.router.routes import router_routes

    options, routing = gather(ServerOptions, values), gather(RouterOptions, values)
    specs, discovery = model_specs(model, values), Discovery(routing)
    listener = set_up(options)
    recorder = None if routing.record is None else Recorder(routing.record)
    first, *added = load_models(specs)
    router = Router(first, routing, discovery, added, recorder)
    pool = RenderServices(routing.render_url, router.transport) if routing.render_url else None
    service = Service(
        role="router",
        options=options,
        models=router.models,
        engine=router,
        render_pool=pool,
        refresh_models=router.refresh_models,
        memory=router.memory,
        recorder=recorder,
    )
    serve(service, listener, [router_routes(router.report)])
