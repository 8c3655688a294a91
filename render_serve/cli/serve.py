"""`render-serve MODEL`: the render service."""

import os
import socket
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import click

from render_serve.api.server_options import ServerOptions
from render_serve.cli.added_models import ModelSpec, add_model_flag, model_specs
from render_serve.cli.flags import flags, gather
from render_serve.protocol.flags import option, positive_int
from render_serve.render.options import RenderOptions


@dataclass(frozen=True, kw_only=True)
class ScaleOptions:
    api_server_count: int = option(
        1, "Server processes. Each uses one core and has its own cache.", parse=positive_int
    )


@click.command("serve")
@click.argument("model")
@add_model_flag
@flags(ServerOptions, ScaleOptions, RenderOptions)
def command(model: str, **values: Any) -> None:
    """Run the render service: no weights, no torch, no GPU."""
    options, specs = gather(ServerOptions, values), model_specs(model, values)
    if (count := gather(ScaleOptions, values).api_server_count) == 1:
        _serve(specs, options)
    else:
        _serve_many(specs, options, count)


def _serve(
    specs: Sequence[ModelSpec], options: ServerOptions, listener: socket.socket | None = None
) -> None:
    from render_serve.api.server import serve, set_up
    from render_serve.api.service import Service
    from render_serve.cli.served_model import load_models

    listener = set_up(options, listener)
    serve(Service(role="renderer", options=options, models=load_models(specs)), listener)


def _serve_many(specs: Sequence[ModelSpec], options: ServerOptions, count: int) -> None:
    from render_serve.api.listener import bind
    from render_serve.api.logs import configure_logging
    from render_serve.cli.supervisor import Child, Supervisor
    from render_serve.render.loading.model_files import locate

    configure_logging(options)
    with (
        bind(options.host, options.port) as listener,
        tempfile.TemporaryDirectory(prefix="render-serve-metrics-") as metrics,
    ):
        for spec in specs:  # One download, not one for each process.
            with spec.named_in_errors():
                locate(spec.model, spec.options.revision)
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = metrics
        run = partial(_serve, specs, options, listener)
        children = [Child(f"server-{index}", run) for index in range(count)]

        def is_listening() -> bool:
            return bool(listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))

        # Left open here, the port would queue new clients all through the drain and then drop them.
        Supervisor(
            [children], options.drain_timeout, on_death=_forget_gauges, on_stop=listener.close
        ).run(is_listening)


def _forget_gauges(pid: int) -> None:
    from prometheus_client.multiprocess import mark_process_dead

    mark_process_dead(pid)  # type: ignore[no-untyped-call]
