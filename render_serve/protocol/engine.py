"""The seam between the routes and whatever generates: one sequence in, token deltas out."""

import datetime
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from render_serve.protocol.conversation import Notice
from render_serve.protocol.images import ImageSpan
from render_serve.protocol.outline import Outline
from render_serve.protocol.rendered import Feature, Segment, TokenIds

FinishReason: TypeAlias = Literal["stop", "length", "abort"]
# JSON has no infinity. This is the logprob that OpenAI and vLLM write for an impossible token.
IMPOSSIBLE = -9999.0
NOT_STRICT = Notice(
    "strict_not_enforced",
    "No grammar held this reply to the strict tools' schemas. A forced call or a format would.",
    "tools",
)


@dataclass(frozen=True, slots=True, kw_only=True)
class StructuredOutputs:
    """A constraint on the output. Exactly one of the first five fields is set."""

    json: Mapping[str, Any] | None = None
    json_object: bool = False
    regex: str | None = None
    choice: tuple[str, ...] | None = None
    grammar: str | None = None  # llguidance's Lark dialect.
    # The output is free until it has held these IDs in a row: the end of the reasoning.
    after_token_ids: tuple[int, ...] = ()
    structural_tag: str | None = None  # Says what `grammar` says, for an engine with xgrammar.

    @property
    def schema(self) -> dict[str, Any] | None:
        """None unless the output is to be JSON."""
        if self.json is not None:
            return dict(self.json)
        return {"type": "object"} if self.json_object else None


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingParams:
    """Names and defaults are vLLM's."""

    max_tokens: int | None = None  # None fills the context; a larger value is cut to it.
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1 turns it off.
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    ignore_eos: bool = False
    stop_token_ids: tuple[int, ...] = ()  # In addition to the model's own.
    logprobs: int | None = None  # How many alternatives to report beside each token.
    prompt_logprobs: int | None = None
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs"
    structured_outputs: StructuredOutputs | None = None
    # A grammar for calls as the model writes them. An engine that can take it uses it in place of
    # `structured_outputs`, and any other leaves it.
    own_syntax: StructuredOutputs | None = None
    # After a mid-stream failover, the last this-many prompt tokens are earlier output. Penalties
    # and the grammar treat them as such; `max_tokens` and `min_tokens` count new tokens only.
    resumed_tokens: int = 0

    @property
    def fallback_warnings(self) -> tuple[Notice, ...]:
        """What to tell the caller if `own_syntax` is left."""
        return (NOT_STRICT,) if self.own_syntax and not self.structured_outputs else ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Origin:
    """The caller's own request, for workers that must render it themselves."""

    path: str
    body: bytes
    date: datetime.date
    features: frozenset[Feature]
    escaped: bool = False
    exact: bool = True  # False: the IDs only measure the prompt and must never be forwarded.
    trimmed: bool = False  # Old turns or media were left out, as an engine would not have done.
    relayable: bool = True  # False once another sequence of the same call runs as token IDs.
    # A field of the body that a stock engine would drop in silence. It rules out text mode.
    needs_ids: str | None = None
    outline: Outline | None = field(default=None, repr=False)  # Of a chat, on a router.


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class TokenRequest:
    """One sequence. `n`, stop strings and all text belong to the routes."""

    request_id: str
    token_ids: TokenIds
    sampling: SamplingParams
    # Those that `token_ids` begins with, if known. An engine may use and keep what they hold.
    segments: Sequence[Segment] = field(default=(), repr=False)
    images: Sequence[ImageSpan] = field(default=(), repr=False)  # In order, and disjoint.
    model: str | None = None  # Its first name. None: the engine's first model.
    adapter: str | None = None  # A LoRA adapter of that model.
    fingerprint: str | None = None  # None: the caller's own IDs.
    cache_salt: str | None = None
    priority: int = 0  # Lower runs first.
    stop_hints: Sequence[str] = ()  # Stop strings, which the routes check. An engine may too.
    origin: Origin | None = None  # None for token-array prompts and pre-rendered requests.
    trace_headers: Mapping[str, str] = field(default_factory=dict)

    def with_one_constraint(self, own_syntax: bool) -> "TokenRequest":
        """The request with `own_syntax` as its `structured_outputs`, or else without it."""
        if (own := self.sampling.own_syntax) is None:
            return self
        shape = own if own_syntax else self.sampling.structured_outputs
        sampling = replace(self.sampling, structured_outputs=shape, own_syntax=None)
        # Going on from where an engine saw a stop string would reset the constraint.
        return replace(self, sampling=sampling, stop_hints=() if shape else self.stop_hints)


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

    @staticmethod
    def join(deltas: "Sequence[TokenDelta]") -> "TokenDelta":
        """What has piled up, as one delta."""
        if len(deltas) == 1:
            return deltas[0]
        return TokenDelta(
            [token for delta in deltas for token in delta.token_ids],
            deltas[-1].finish_reason,
            deltas[-1].stop_reason,
            [item for delta in deltas for item in delta.logprobs or ()] or None,
            next((d.cached_tokens for d in reversed(deltas) if d.cached_tokens is not None), None),
            next((d.prompt_logprobs for d in deltas if d.prompt_logprobs is not None), None),
        )


class TokenStream(Protocol):
    @property
    def headers(self) -> Mapping[str, str]:
        """Response headers that say how the request was served."""

    @property
    def warnings(self) -> Sequence[Notice]:
        """What the engine has left undone so far."""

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

    async def truncate_cache(
        self,
        token_ids: TokenIds,
        keep: int,
        cache_salt: str | None,
        model: str | None = None,
        images: Sequence[ImageSpan] = (),
    ) -> None:
        """Frees the cached blocks of this prompt that lie past its first `keep` tokens.

        `model` is the first name of a model, or an adapter's.
        """

    def health(self) -> Health: ...

    def describe(self) -> Mapping[str, Any]:
        """Keys to add to `/server_info`."""
