"""`render-serve up MODEL`: a router and its workers on this machine."""

import contextlib
import json
import logging
import os
import secrets
import shlex
import socket
import urllib.parse
import urllib.request
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from render_serve.api.listener import bind, local_url
from render_serve.api.logs import configure_logging
from render_serve.api.otel_extra import check_tracing
from render_serve.api.server_options import ServerOptions
from render_serve.cli import router, worker
from render_serve.cli.flags import flags, gather
from render_serve.cli.supervisor import Child, Supervisor
from render_serve.engine_worker.engine_options import EngineOptions
from render_serve.protocol.flags import option, positive_int
from render_serve.render.options import RenderOptions
from render_serve.router.router_options import RouterOptions, parse_target

if TYPE_CHECKING:
    from render_serve.engine_worker.service.engine_process import Loaded

logger = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_SET_BY_UP = ("worker", "worker_file", "worker_dns", "worker_api_key", "worker_admin_key")


@dataclass(frozen=True, kw_only=True)
class UpOptions:
    workers: int = option(1, "Workers to start. They share the cores or GPUs.", parse=positive_int)


@click.command("up", cls=worker.EngineCommand)
@click.argument("model")
@flags(UpOptions, ServerOptions, EngineOptions, RouterOptions, RenderOptions, omit=_SET_BY_UP)
def command(model: str, **values: Any) -> None:
    """Run a router on --port and its workers, and restart any that dies."""
    worker.require_engine_extra()
    worker.check_adapter_names(model, values)
    options, count = gather(ServerOptions, values), gather(UpOptions, values).workers
    configure_logging(options)
    check_tracing(options)
    with contextlib.ExitStack() as held:
        front = held.enter_context(bind(options.host, options.port))
        url, port = local_url(front, options), front.getsockname()[1]
        logger.info("fetching %s", model)
        # One download, not one for each worker.
        worker.fetch_weights(model, values["revision"], gather(EngineOptions, values).lora_modules)
        ports = [held.enter_context(bind(_LOOPBACK, 0)).getsockname()[1] for _ in range(count)]

    # The workers are as closed as the router, under a key that only the router knows.
    key = secrets.token_urlsafe() if options.api_key or options.admin_key else None
    private = {"host": _LOOPBACK, "api_key": key, "admin_key": None}
    private |= dict.fromkeys(("ssl_certfile", "ssl_keyfile", "ssl_ca_certs"))
    workers = [
        Child(f"worker-{i}", partial(_worker, model, values | private | {"port": own}, i, count))
        for i, own in enumerate(ports)
    ]
    targets = tuple(parse_target(f"http://{_LOOPBACK}:{own}") for own in ports)
    routing = values | {"port": port, "worker": targets, "worker_api_key": key}
    logger.info("starting a router and %d worker%s", count, "s" * (count > 1))
    Supervisor(
        [[Child("router", partial(_router, model, routing))], workers], options.drain_timeout
    ).run(
        is_ready=lambda: _is_ready(url, ports, options),
        announce=lambda: click.echo(_welcome(url, options)),
    )


def _router(model: str, values: dict[str, Any]) -> None:
    assert router.command.callback is not None
    router.command.callback(model, **values)


def _worker(model: str, values: dict[str, Any], index: int, count: int) -> None:
    worker.run(model, values, partial(_load_share, index, count), supervised=True)


def _load_share(index: int, count: int, plan: worker.EnginePlan) -> "Loaded":
    """In the engine's process, since only that one has torch."""
    import torch

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    share = worker_share(
        gather(EngineOptions, plan.values), index, count, cores or 1, torch.cuda.device_count()
    )
    return worker.load_planned(replace(plan, values={**plan.values, **share}))


def worker_share(
    options: EngineOptions, index: int, count: int, cores: int, gpus: int
) -> dict[str, Any]:
    """The settings that give one of `count` workers its part of the machine."""
    share: dict[str, Any] = {"threads": options.threads or max(1, cores // count)}
    if gpus and options.device != "cpu":
        neighbours = count
        if options.device in ("auto", "cuda"):
            share["device"] = f"cuda:{index % gpus}"
            neighbours = len(range(index % gpus, count, gpus))
        share["gpu_memory_utilization"] = options.gpu_memory_utilization / neighbours
    return share


def _is_ready(url: str, ports: list[int], options: ServerOptions) -> bool:
    address = urllib.parse.urlsplit(url)
    listeners = [*((_LOOPBACK, port) for port in ports), (address.hostname, address.port or 0)]
    request = urllib.request.Request(f"{url}/workers", headers={"x-api-key": options.api_key or ""})
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        for listener in listeners:  # A server listens only once it has loaded.
            socket.create_connection(listener, timeout=1).close()
        if options.ssl_certfile:
            return True  # The certificate need not be valid for this address.
        with direct.open(request, timeout=5) as reply:
            workers = json.load(reply)["workers"]
    except OSError:
        return False
    return [entry["state"] for entry in workers] == ["up"] * len(ports)


def _welcome(url: str, options: ServerOptions) -> str:
    body = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
    key = ' -H "Authorization: Bearer $RENDER_SERVE_API_KEY"' if options.api_key else ""
    return (
        f"\nReady at {url}, with the prompt inspector at {url}/ui. Ctrl-C stops it. Try:\n\n"
        f"  curl {shlex.quote(f'{url}/v1/chat/completions')}{key} "
        f"-d {shlex.quote(json.dumps(body | {'max_tokens': 64}))}\n"
    )
