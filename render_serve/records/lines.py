"""One line of a record: a finished sequence, less the start that it shares with an earlier line."""

from typing import Annotated

from msgspec import Meta, Struct

VERSION = 1
FILE_NAME = "rollouts-{}.jsonl"

_Count = Annotated[int, Meta(ge=0, lt=2**32)]


class Sampling(Struct, frozen=True, kw_only=True, gc=False):
    """What made the distribution that was sampled differ from the model's own."""

    temperature: float
    top_p: float
    top_k: int
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    min_tokens: int
    has_logit_bias: bool
    has_grammar: bool


class Image(Struct, frozen=True, gc=False):
    start: _Count
    end: _Count
    sha256: Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]


class Line(Struct, kw_only=True, omit_defaults=True, gc=False):
    version: int
    id: str
    base: str | None
    base_tokens: _Count
    time: float
    reply_id: str
    choice: _Count
    finish_reason: str
    tenant: str | None
    model: str
    adapter: str | None
    fingerprint: str | None
    weights: str | None
    adapter_weights: str | None
    sampling: Sampling
    logprobs_mode: str | None
    prompt_ids: list[_Count]  # Those after the first `base_tokens`.
    sampled_ids: Annotated[list[_Count], Meta(min_length=1)]
    logprobs: list[float] | None
    images: tuple[Image, ...] = ()  # All those of the prompt.
