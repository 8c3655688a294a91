"""How an engine picks tokens for one sequence. Names and defaults are vLLM's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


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


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingParams:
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
    # The last this-many prompt tokens are earlier output of a request that moved here from a
    # failed worker. Penalties and the grammar treat them as output; `max_tokens` and
    # `min_tokens` count new tokens only.
    resumed_tokens: int = 0
