"""`TokenEngine`: token IDs in, token deltas out. A worker's engine is one, the router another."""

import datetime
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from render_serve.protocol.rendered import Feature, TokenIds
from render_serve.protocol.sampling import SamplingParams

FinishReason: TypeAlias = Literal["stop", "length", "abort"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Origin:
    """The caller's own request, for workers that must render it themselves."""

    path: str
    body: bytes
    date: datetime.date
    features: frozenset[Feature]
    escaped: bool = False
    exact: bool = True  # False: the IDs only measure the prompt and must never be forwarded.
    relayable: bool = True  # False once another sequence of the same call runs as token IDs.


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class TokenRequest:
    """One sequence. `n`, stop strings and all text belong to the routes."""

    request_id: str
    token_ids: TokenIds
    sampling: SamplingParams
    fingerprint: str | None = None  # None: the caller's own IDs.
    cache_salt: str | None = None
    priority: int = 0  # Lower runs first.
    origin: Origin | None = None  # None for token-array prompts and pre-rendered requests.
    trace_headers: Mapping[str, str] = field(default_factory=dict)


class Logprob(NamedTuple):
    token_id: int
    logprob: float
    rank: int  # From 1.


class PositionLogprobs(NamedTuple):
    chosen: Logprob
    top: Sequence[Logprob]


class TokenDelta(NamedTuple):
    """New output. The token that stopped the sequence is included; routes leave out its text."""

    token_ids: Sequence[int]
    finish_reason: FinishReason | None = None  # Set on the last delta only.
    stop_reason: int | None = None  # Which of the request's `stop_token_ids` ended it.
    logprobs: Sequence[PositionLogprobs] | None = None  # One for each token.
    cached_tokens: int | None = None  # On at least one delta, if the engine knows it.
    prompt_logprobs: Sequence[PositionLogprobs | None] | None = None  # On the first delta.


class TokenStream(Protocol):
    @property
    def headers(self) -> Mapping[str, str]:
        """Response headers that say how the request was served."""

    def __aiter__(self) -> AsyncIterator[TokenDelta]:
        """Iterate once. Raises `ServeError` if the sequence cannot be finished."""

    async def aclose(self) -> None:
        """Aborts the sequence if it still runs. Always call it; a second call does nothing."""


class RelayBody(Protocol):
    def __aiter__(self) -> AsyncIterator[bytes]: ...

    async def aclose(self) -> None: ...


@dataclass(frozen=True, slots=True)
class RelayedReply:
    """Text mode: a worker's own answer to the whole original request, to pass on unchanged."""

    status: int
    headers: Mapping[str, str]
    body: RelayBody  # Always close it.


class Health(NamedTuple):
    alive: bool  # False: restart the process.
    ready: bool  # False: send nothing for now.
    detail: str = ""


class TokenEngine(Protocol):
    async def start(self) -> None:
        """Called once, on the loop that will serve requests."""

    async def stop(self) -> None: ...

    async def generate(self, request: TokenRequest) -> TokenStream | RelayedReply:
        """Admits the request, or raises `ServeError` before any output.

        Only a request with a relayable `origin` may get a `RelayedReply`.
        """

    async def truncate_cache(self, token_ids: TokenIds, keep: int, cache_salt: str | None) -> None:
        """Frees the cached blocks of this prompt that lie past its first `keep` tokens."""

    def health(self) -> Health: ...

    def describe(self) -> Mapping[str, Any]:
        """Keys to add to `/server_info`."""
