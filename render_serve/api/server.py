"""Runs a service on a socket until it is told to stop."""

import asyncio
import logging
import signal
import socket
import ssl
import time
from collections.abc import Sequence

import uvloop
from fastapi import APIRouter
from starlette.types import ASGIApp

from render_serve.api.acceptor import Acceptor
from render_serve.api.app import create_app
from render_serve.api.connection import Connection, Site
from render_serve.api.listener import bind, listen, local_url
from render_serve.api.logs import configure_logging
from render_serve.api.otel_extra import check_tracing
from render_serve.api.server_options import ServerOptions
from render_serve.api.service import Service
from render_serve.api.tuning import tune_process
from render_serve.protocol.errors import SetupError

logger = logging.getLogger(__name__)

_POLL_S = 0.1
_LAST_WORDS_S = 1


def set_up(options: ServerOptions, listener: socket.socket | None = None) -> socket.socket:
    """Sets up logging and takes the port. Call it first, so that bad settings fail fast.

    A supervisor passes the `listener` that it has bound already.
    """
    configure_logging(options)
    _tls_context(options)
    check_tracing(options)
    return listener or bind(options.host, options.port)


def _tls_context(options: ServerOptions) -> ssl.SSLContext | None:
    if options.ssl_certfile is None:
        if options.ssl_keyfile or options.ssl_ca_certs:
            raise SetupError("--ssl-keyfile and --ssl-ca-certs need --ssl-certfile")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    what = f"the certificate {options.ssl_certfile} and its key"
    try:
        context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile)
        if options.ssl_ca_certs:
            what = options.ssl_ca_certs
            context.load_verify_locations(options.ssl_ca_certs)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise SetupError(f"cannot load {what}: {error.strerror}") from error
    return context


def serve(
    service: Service, listener: socket.socket, extra_routes: Sequence[APIRouter] = ()
) -> None:
    """Starts the engine, serves until SIGTERM or SIGINT, drains, and stops the engine."""
    app = create_app(service, extra_routes)
    server = Server(app.serve_http, listener, service.options)
    tune_process()

    def stop(number: int, _: object) -> None:
        server.stop(at_once=server.stopping and number == signal.SIGINT)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)

    async def run() -> None:
        async with app.router.lifespan_context(app):
            listen(listener, service.options)
            logger.info(
                "%s for %s is ready at %s",
                service.role,
                ", ".join(model.names[0] for model in service.catalog.bases),
                local_url(listener, service.options),
                extra={"fields": {"fingerprint": service.models[0].manifest.digest[:12]}},
            )
            await server.serve()

    uvloop.run(run())


class Server:
    """HTTP/1.1 for an ASGI application, which begins each request without a task (`Runner`)."""

    def __init__(self, app: ASGIApp, listener: socket.socket, options: ServerOptions) -> None:
        self._site = Site(app, options)
        self._listener = listener
        self._tls = _tls_context(options)
        self.stopping = False
        self._at_once = False

    def stop(self, *, at_once: bool = False) -> None:
        """Safe in a signal handler, and in another thread."""
        self.stopping = True
        self._at_once |= at_once

    async def serve(self) -> None:
        """Returns once it has been stopped, and has drained."""
        site, pending = self._site, self._site.runner.pending
        timeout_s = site.options.client_timeout
        acceptor = Acceptor(self._listener, lambda: Connection(site), self._tls, timeout_s)
        while not self.stopping:
            await asyncio.sleep(_POLL_S)
        deadline = time.monotonic() + site.options.drain_timeout
        # Closing the socket resets whatever waits in its backlog, so that is emptied first.
        while not acceptor.accept() and time.monotonic() < deadline:
            await self._drain_a_while()  # To free descriptors.
        await acceptor.close()
        deadline = max(deadline, time.monotonic() + _LAST_WORDS_S)
        while (site.connections or pending) and not self._at_once and time.monotonic() < deadline:
            await self._drain_a_while()
        if pending:
            logger.error("cancelling %d requests that outlasted the drain", len(pending))
        for waiter in list(pending):
            waiter.cancel()
        deadline = time.monotonic() + _LAST_WORDS_S
        while pending and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_S)

    async def _drain_a_while(self) -> None:
        for connection in list(self._site.connections):
            connection.shutdown()
        await asyncio.sleep(_POLL_S)
