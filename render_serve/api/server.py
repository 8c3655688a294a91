"""Binds the port and runs the application."""

import logging
import socket
from collections.abc import Sequence

import uvicorn
from fastapi import APIRouter

from render_serve.api.app import create_app
from render_serve.api.options import ServerOptions
from render_serve.api.service import Service
from render_serve.protocol.errors import SetupError


def prepare(options: ServerOptions) -> socket.socket:
    """Sets up logging and takes the port. Call it first, so that a busy port fails fast."""
    logging.basicConfig(level=options.log_level.upper())
    try:
        return socket.create_server((options.host, options.port), backlog=4096)
    except OSError as error:
        raise SetupError(f"cannot listen on {options.host}:{options.port}: {error}") from error


def serve(
    service: Service, listener: socket.socket, extra_routes: Sequence[APIRouter] = ()
) -> None:
    """Starts the engine, serves until SIGTERM or SIGINT, drains, and stops the engine."""
    config = uvicorn.Config(create_app(service, extra_routes), access_log=False)
    uvicorn.Server(config).run([listener])
