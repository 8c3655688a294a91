"""How an operator names a worker: a URL, then optional settings after commas."""

import re
from dataclasses import dataclass
from urllib.parse import urlsplit

ENGINES = ("render-serve", "vllm", "sglang", "trtllm", "llama.cpp")
_SETTINGS = ("engine", "digest", "events", "replay")


@dataclass(frozen=True)
class Target:
    url: str
    engine: str | None = None  # None: detect it.
    digest: str | None = None  # The operator's word, for a worker that cannot be probed.
    events: str | None = None  # ZMQ endpoints, where the worker does not report its own.
    replay: str | None = None


def parse_url(text: str) -> str:
    """Raises `ValueError` unless this is a server's base URL. `host:port` stands for http."""
    url = text if "://" in text else f"http://{text}"
    try:
        parts = urlsplit(url)
        good = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        good = False
    if "@" in url:
        raise ValueError("a URL must not hold a user or password: use --worker-api-key")
    if not good or not re.fullmatch(r"[!-~]+", url) or parts.query or parts.fragment:
        raise ValueError(f"{text!r} is not a URL such as http://127.0.0.1:8001")
    return url.rstrip("/").removesuffix("/v1")


def parse_target(text: str) -> Target:
    """Reads `URL[,engine=NAME][,digest=DIGEST][,events=tcp://*:PORT][,replay=tcp://*:PORT]`."""
    address, *items = (item.strip() for item in text.split(","))
    url, settings = parse_url(address), {}
    for item in items:
        name, _, value = item.partition("=")
        if name not in _SETTINGS or not value:
            raise ValueError(f"{item!r} is not one of {', '.join(s + '=...' for s in _SETTINGS)}")
        if name == "engine" and value not in ENGINES:
            raise ValueError(f"{value!r} is not one of the engines {', '.join(ENGINES)}")
        if name in ("events", "replay") and not re.fullmatch(r"tcp://\S+:\d{1,5}", value):
            raise ValueError(f"{value!r} is not an endpoint such as tcp://*:5557")
        settings[name] = value
    return Target(url, **settings)
