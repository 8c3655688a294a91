"""The listening socket."""

import socket

from render_serve.api.server_options import ServerOptions
from render_serve.protocol.errors import SetupError

BACKLOG = 4096


def bind(host: str, port: int) -> socket.socket:
    """Takes the port without listening, so that callers are refused until the server is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, UnicodeError, TypeError) as error:
        listener.close()
        raise _cannot_listen(host, port, error) from error
    return listener


def listen(listener: socket.socket, options: ServerOptions) -> None:
    try:
        listener.listen(BACKLOG)
    except OSError as error:
        raise _cannot_listen(options.host, options.port, error) from error


def local_url(listener: socket.socket, options: ServerOptions) -> str:
    """Where a client on this machine reaches the server."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(options.host, options.host)
    scheme = "https" if options.ssl_certfile else "http"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


def _cannot_listen(host: str, port: int, error: Exception) -> SetupError:
    cause = error.strerror if isinstance(error, OSError) else error
    return SetupError(f"cannot listen on {host}:{port}: {cause} (see --host and --port)")
