"""The router's settings, and how an operator names a worker."""

import re
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

from render_serve.protocol.flags import byte_size, header_key, option, positive_int, seconds

_SETTINGS = ("engine", "digest", "events", "replay", "role")
_ROLES = ("prefill", "decode")


@dataclass(frozen=True)
class Target:
    url: str
    engine: str | None = None  # None: detect it.
    digest: str | None = None  # The operator's word, for a worker that cannot be probed.
    events: str | None = None  # ZMQ endpoints, where the worker does not report its own.
    replay: str | None = None
    role: str | None = None  # None: it does both.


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
    """Reads `URL[,SETTING=VALUE...]`. The settings are the other fields of `Target`."""
    from render_serve.backends.registry import ENGINES  # Slow to import, and `--help` is not.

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
        if name == "role" and value not in _ROLES:
            raise ValueError(f"{value!r} is not one of the roles {', '.join(_ROLES)}")
        settings[name] = value
    return Target(url, **settings)


def _seconds_or_zero(text: str) -> float:
    return 0.0 if re.fullmatch(r"0+\.?0*", text.strip()) else seconds(text)


def _share(text: str) -> float:
    if not re.fullmatch(r"0|1|0?\.\d+|1\.0*", text.strip()):
        raise ValueError(f"{text!r} is not a share from 0 to 1")
    return float(text)


def _count(text: str) -> int:
    if not text.strip().isdecimal():
        raise ValueError(f"{text!r} is not a whole number")
    return int(text)


@dataclass(frozen=True, kw_only=True)
class RouterOptions:
    worker: tuple[Target, ...] = option(
        (),
        "A worker; repeat it for more. After the URL may come ,engine=NAME ,digest=DIGEST "
        ",events=tcp://*:PORT ,replay=tcp://*:PORT and ,role=prefill or decode.",
        parse=parse_target,
        metavar="URL",
    )
    worker_file: str | None = option(
        None, "A file with one worker a line. It is read again as it changes.", metavar="FILE"
    )
    worker_dns: tuple[Target, ...] = option(
        (),
        "Like --worker, but each address of the host name is a worker, as for a headless Service.",
        parse=parse_target,
        metavar="URL",
    )
    worker_api_key: str | None = option(
        None,
        "The key for workers and render services. The caller's is never passed on.",
        parse=header_key,
    )
    worker_admin_key: str | None = option(
        None,
        "The key for workers' cache control, if it is not --worker-api-key.",
        parse=header_key,
    )
    render_url: tuple[str, ...] = option(
        (),
        "Take prompts from this render service; repeat it for more.",
        parse=parse_url,
        metavar="URL",
    )
    on_mismatch: Literal["fallback", "refuse"] = option(
        "fallback",
        "When no matching worker can take a request: send another its text, or answer 503.",
    )
    strict_match: bool = option(
        False, "Send IDs only to workers that give the very same IDs: no 'compatible' grade."
    )
    require_fingerprint: bool = option(
        False, "Refuse token IDs that carry no digest, rather than send them with the router's."
    )
    policy: Literal["kv", "least-loaded", "round-robin"] = option(
        "kv", "How to choose a worker. 'kv' weighs cached prefix against load."
    )
    split_min_tokens: int = option(
        512,
        "A role=decode worker that lacks this much of a prompt gets it from a role=prefill worker.",
        parse=positive_int,
    )
    max_worker_requests: int = option(
        1024, "Sequences that this router runs on one worker at once.", parse=positive_int
    )
    max_queue: int = option(
        1024, "Sequences that may wait for one model's workers; more get 429.", parse=_count
    )
    queue_timeout: float = option(
        30.0, "How long a request waits for a busy worker.", parse=seconds
    )
    outage_wait: float = option(
        2.0,
        "How long a request waits when every worker that could take it is down.",
        parse=_seconds_or_zero,
        metavar="SECONDS",
    )
    max_retries: int = option(
        3, "Further tries for a request that fails without progress.", parse=_count
    )
    worker_timeout: float = option(
        600.0, "How long a healthy worker may leave a request silent.", parse=seconds
    )
    health_interval: float = option(
        1.0, "The time between checks of a worker's health and load.", parse=seconds
    )
    health_timeout: float = option(
        5.0,
        "A worker that is silent this long is ejected. After twice that, requests fail over.",
        parse=seconds,
    )
    recheck_rate: float = option(
        0.01,
        "The share of requests that a stock worker renders too, to catch drift.",
        parse=_share,
        metavar="SHARE",
    )
    spot_check_interval: float = option(
        600.0,
        "The time between comparisons of the logprobs of a model's workers. 0 turns them off.",
        parse=_seconds_or_zero,
        metavar="SECONDS",
    )
    prediction_ttl: float = option(
        600.0, "How long a worker without KV events is taken to keep a prompt.", parse=seconds
    )
    max_index_blocks: int = option(
        2_000_000, "KV blocks in the index, at about 220 bytes each.", parse=positive_int
    )
    keep_sampled_tokens: bool = option(
        False, "Start a conversation's next prompt with the token IDs that were sampled for it."
    )
    sampled_tokens_memory: int = option(
        1 << 30,
        "The memory for --keep-sampled-tokens. The conversations that rested longest go first.",
        parse=byte_size,
    )
    record: str | None = option(
        None,
        "Write the token IDs of every finished sequence to this folder, for `render-serve "
        "samples`. It implies --keep-sampled-tokens.",
        metavar="DIR",
    )
