"""What every adapter provides, and the parts that stock engines share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import orjson

from render_serve.protocol.conversation import Json
from render_serve.protocol.engine import TokenDelta, TokenRequest
from render_serve.protocol.sampling import SamplingParams, StructuredOutputs
from render_serve.router.probing.peer import Peer
from render_serve.router.profile import Profile
from render_serve.router.transport import Transport, WorkerFault


class Report(NamedTuple):
    """A healthy worker's account of itself. Zero stands for load that it does not report."""

    requests: int = 0
    prefill_tokens: int = 0
    boot_id: str | None = None
    next_event_seq: int = 0


class Decoder(Protocol):
    done: bool  # The worker has sent its last event.

    def feed(self, data: bytes) -> Sequence[TokenDelta]:
        """Raises `ServeError` or `WorkerFault`. No delta follows one with a finish reason."""


class TokenCall(NamedTuple):
    path: str
    body: bytes
    decoder: Decoder


class Adapter(ABC):
    """Made anew each time that a worker is inspected."""

    # The Prometheus gauges that add up to its running and waiting requests.
    load_gauges: tuple[str, ...] = ()
    reuses_connections = True

    def __init__(self, peer: Peer, transport: Transport) -> None:
        self.peer = peer
        self.url = peer.url
        self.transport = transport
        self.model = peer.models[0] if peer.models else ""

    @abstractmethod
    async def describe(self) -> Profile:
        """All but the grade. Raises `WorkerFault`."""

    @abstractmethod
    def call(self, request: TokenRequest, whole_cache: bool) -> TokenCall:
        """`whole_cache` is false while the index lacks blocks that the worker's events assume."""

    async def poll(self) -> Report:
        """Raises `WorkerFault` unless the worker is ready for requests."""
        await self.transport.get(self.url + "/health")
        if not self.load_gauges:
            return Report()
        try:
            text = await self.transport.get(self.url + "/metrics")
        except WorkerFault:  # They are optional, and llama.cpp answers only between batches.
            return Report()
        requests = sum(float(value) for name in self.load_gauges for value in _samples(text, name))
        started = min(_samples(text, "process_start_time_seconds"), default=None)
        return Report(int(requests), boot_id=started.decode() if started else None)

    def max_tokens(self, request: TokenRequest) -> int | None:
        """Stock engines refuse a limit past their context, and default to a short one."""
        wanted = request.sampling.max_tokens
        if self.peer.max_model_len is None:
            return wanted
        room = self.peer.max_model_len - len(request.token_ids)
        return room if wanted is None else min(wanted, room)


def _samples(text: bytes, name: str) -> list[bytes]:
    pattern = rb"\n%s(?:\{[^\n]*\})? (\d{1,15}(?:\.\d+)?(?:e\+?0?\d)?)\s" % name.encode()
    return re.findall(pattern, b"\n" + text)


def shared_sampling(sampling: SamplingParams, *names: str) -> Json:
    """The fields that every engine names as OpenAI does, and any others that are asked for.

    All are sent, even at their defaults, since each engine has defaults of its own.
    """
    common = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty")
    fields = {name: getattr(sampling, name) for name in (*common, "ignore_eos", *names)}
    return {name: value for name, value in fields.items() if value is not None}


def logit_bias(sampling: SamplingParams) -> Json:
    bias = {str(token): value for token, value in sampling.logit_bias.items()}
    return {"logit_bias": bias} if bias else {}


def json_schema(shape: StructuredOutputs) -> Json | None:
    if shape.json is not None:
        return dict(shape.json)
    return {"type": "object"} if shape.json_object else None


def regex(shape: StructuredOutputs) -> str | None:
    if shape.choice is None:
        return shape.regex
    # `re.escape` also escapes spaces, which not every grammar engine accepts.
    words = (re.sub(r"[][\\^$.|?*+(){}]", r"\\\g<0>", word) for word in shape.choice)
    return f"({'|'.join(words)})"


def positive(value: Any) -> int | None:
    return value if type(value) is int and value > 0 else None


def dumps(body: Json) -> bytes:
    return orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)


def malformed(what: str, error: Exception) -> WorkerFault:
    return WorkerFault("broken", f"{what} makes no sense: {error}"[:200])
