"""Runs a service on a socket until it is told to stop."""

import asyncio
import contextlib
import gc
import logging
import math
import resource
import signal
import socket
import ssl
import time
from collections.abc import Sequence

import uvicorn
import uvloop
from fastapi import APIRouter, FastAPI

from render_serve.api.acceptor import Acceptor
from render_serve.api.app import create_app
from render_serve.api.connection import Connection
from render_serve.api.listener import bind, listen, local_url
from render_serve.api.logs import configure_logging
from render_serve.api.server_options import ServerOptions
from render_serve.api.service import Service
from render_serve.protocol.errors import SetupError
from render_serve.render.malloc import limit_idle_heap

logger = logging.getLogger(__name__)

# Longer than the 90 s after which Go clients drop idle connections. If the server closes first,
# a request that is just being sent is lost.
_KEEP_ALIVE_S = 95
_LAST_WORDS_S = 1


def set_up(options: ServerOptions, listener: socket.socket | None = None) -> socket.socket:
    """Sets up logging and takes the port. Call it first, so that bad settings fail fast.

    A supervisor passes the `listener` that it has bound already.
    """
    configure_logging(options)
    _check_tls(options)
    return listener or bind(options.host, options.port)


def _check_tls(options: ServerOptions) -> None:
    if options.ssl_certfile is None:
        if options.ssl_keyfile or options.ssl_ca_certs:
            raise SetupError("--ssl-keyfile and --ssl-ca-certs need --ssl-certfile")
        return
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    what = f"the certificate {options.ssl_certfile} and its key"
    try:
        context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile)
        if options.ssl_ca_certs:
            what = options.ssl_ca_certs
            context.load_verify_locations(options.ssl_ca_certs)
    except OSError as error:
        raise SetupError(f"cannot load {what}: {error.strerror}") from error


def serve(
    service: Service, listener: socket.socket, extra_routes: Sequence[APIRouter] = ()
) -> None:
    """Starts the engine, serves until SIGTERM or SIGINT, drains, and stops the engine."""
    app = create_app(service, extra_routes)
    server = _Server(app, listener, service.options)
    _tune_process()

    def stop(*_: object) -> None:
        server.should_exit = True

    # Uvicorn raises the signal again once it has drained. This makes that a clean exit.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)

    async def run() -> None:
        # Entered here and not by Uvicorn, which would turn a SetupError into a traceback.
        async with app.router.lifespan_context(app):
            listen(listener, service.options)
            logger.info(
                "%s for %s is ready at %s",
                service.role,
                service.models[0].names[0],
                local_url(listener, service.options),
                extra={"fields": {"fingerprint": service.models[0].manifest.digest[:12]}},
            )
            await server.serve()
            # Uvicorn cancels what outlasts the drain, and does not wait for its error to be sent.
            if cancelled := server.server_state.tasks:
                await asyncio.wait(cancelled, timeout=_LAST_WORDS_S)

    uvloop.run(run())


class _Server(uvicorn.Server):
    """Uvicorn's, with connections that come from an `Acceptor`."""

    def __init__(self, app: FastAPI, listener: socket.socket, options: ServerOptions) -> None:
        super().__init__(_config(app, options))
        self._listener = listener
        self._options = options

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        timeout_s = self._options.client_timeout
        self._acceptor = Acceptor(self._listener, self._connection, self.config.ssl, timeout_s)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = time.monotonic() + self._options.drain_timeout
        # Closing the socket resets whatever waits in its backlog, so that is emptied first.
        while not self._acceptor.accept() and time.monotonic() < deadline:
            for connection in list(self.server_state.connections):
                connection.shutdown()  # To free descriptors.
            await asyncio.sleep(0.1)
        await self._acceptor.close()
        self.config.timeout_graceful_shutdown = max(1, math.ceil(deadline - time.monotonic()))
        await super().shutdown()

    def _connection(self) -> Connection:
        connection = Connection(self.config, self.server_state, self.lifespan.state)
        connection.timeout_s = self._options.client_timeout
        return connection


def _config(app: FastAPI, options: ServerOptions) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http=Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        ssl_certfile=options.ssl_certfile,
        ssl_keyfile=options.ssl_keyfile,
        ssl_ca_certs=options.ssl_ca_certs,
        ssl_cert_reqs=ssl.CERT_REQUIRED if options.ssl_ca_certs else ssl.CERT_NONE,
    )


def _tune_process() -> None:
    # A stream holds two sockets on a router, and the usual soft limit is 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 1 << 16 if hard == resource.RLIM_INFINITY else min(hard, 1 << 16)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    limit_idle_heap()
    # What exists now lives for ever, and one parsed body would otherwise start several collections.
    gc.freeze()
    gc.set_threshold(20_000)
