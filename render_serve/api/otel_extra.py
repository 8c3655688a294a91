"""Loads `tracing`, and with it OpenTelemetry's SDK, only for a server that is asked to trace."""

import os
from typing import TYPE_CHECKING

from render_serve.api.server_options import ServerOptions
from render_serve.protocol.errors import SetupError

if TYPE_CHECKING:
    from render_serve.api.tracing import Tracing


def check_tracing(options: ServerOptions) -> None:
    """Raises the `SetupError` that would otherwise come only once the model has loaded."""
    if tracing := start_tracing(options, "check"):
        tracing.close()


def start_tracing(options: ServerOptions, role: str) -> "Tracing | None":
    if not options.otlp_traces_endpoint:
        return None
    # Or gRPC's core writes a line of its own, past the log, for each handshake that fails.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    try:
        from render_serve.api.tracing import Tracing, exporter_for
    except ImportError as error:
        raise SetupError(
            "--otlp-traces-endpoint needs OpenTelemetry: in the checkout, run pip install '.[otel]'"
        ) from error
    try:
        return Tracing(exporter_for(options.otlp_traces_endpoint), role)
    except SetupError:
        raise
    except Exception as error:  # The SDK's complaints about a setting share no narrower class.
        why = "check --otlp-traces-endpoint and the OTEL_ variables"
        raise SetupError(f"tracing cannot start ({why}): {error}") from error
