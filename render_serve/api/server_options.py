"""Settings that all three servers share."""

from dataclasses import dataclass
from typing import Literal

from render_serve.protocol.flags import byte_size, header_key, option, positive_int, seconds


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise ValueError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = option("127.0.0.1", "The address to listen on.")
    port: int = option(8000, "The port to listen on; 0 takes a free one.", parse=_port)
    served_model_name: tuple[str, ...] = option(
        (), "The model's name in the API, in place of MODEL. Repeat it for aliases."
    )
    api_key: str | None = option(
        None, "Require this key, as a Bearer token or in x-api-key.", parse=header_key
    )
    admin_key: str | None = option(
        None,
        "Require this key for cache control. It opens every other route too.",
        parse=header_key,
    )
    ssl_certfile: str | None = option(None, "Serve TLS with this certificate chain.")
    ssl_keyfile: str | None = option(None, "The certificate's private key.")
    ssl_ca_certs: str | None = option(None, "Require client certificates signed by these CAs.")
    max_body_size: int = option(32 << 20, "The largest request body.", parse=byte_size)
    max_request_memory: int | None = option(
        None,
        "The memory that one request may take as it is read, rendered and answered. By default "
        "256MiB, or 8 times --max-body-size if that is more.",
        parse=byte_size,
    )
    max_json_depth: int = option(128, "The deepest nesting in a body.", parse=positive_int)
    max_messages: int = option(20_000, "Messages or prompts in a request.", parse=positive_int)
    max_tools: int = option(2048, "Tools in a request.", parse=positive_int)
    max_n: int = option(128, "Sequences that one request may generate.", parse=positive_int)
    max_requests: int = option(4096, "Requests in flight at once.", parse=positive_int)
    client_timeout: float = option(
        30.0,
        "Seconds that a client may take to send a request, or to accept more of a reply.",
        parse=seconds,
    )
    drain_timeout: float = option(
        30.0,
        "Seconds that open streams get to finish after SIGTERM.",
        parse=seconds,
    )
    log_level: Literal["debug", "info", "warning", "error"] = option("info", "What to log.")
    log_format: Literal["auto", "text", "json"] = option(
        "auto", "'auto' is text on a terminal and JSON elsewhere."
    )
    access_log: bool = option(
        False, "Log requests that succeed too, except health checks and scrapes."
    )
    otlp_traces_endpoint: str | None = option(
        None,
        "Send OpenTelemetry spans to this collector, such as grpc://localhost:4317.",
        metavar="URL",
    )

    @property
    def request_memory(self) -> int:
        return self.max_request_memory or max(256 << 20, 8 * self.max_body_size)
