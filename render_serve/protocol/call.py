"""A request after its dialect has read it: what to render, and what to generate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from render_serve.protocol.conversation import Notice, Prompt
from render_serve.protocol.rendered import KeptPrefix


class ReplyOptions(NamedTuple):
    """What the caller wants to see in the reply. None of it changes a token."""

    include_usage: bool = False
    continuous_usage: bool = False
    include_reasoning: bool = True
    parallel_tool_calls: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    echo: bool = False
    prompt_only: bool = False  # Echo with `max_tokens: 0`: the one generated token is discarded.
    return_token_ids: bool = False
    return_prompt_text: bool = False
    tokens_as_ids: bool = False  # Logprobs name tokens as `token_id:N`.
    return_assistant_tokens_mask: bool = False


class Sources(NamedTuple):
    """Where the caller's body holds the parts of its `Conversation`. Empty: at the same paths."""

    messages: Sequence[str] = ()  # One path for each message.
    tools: Sequence[str] = ()
    tool_schema: str = ""  # The key of a tool's schema.
    fields: Sequence[tuple[str, str]] = ()  # A chat path and the caller's; longest first.


@dataclass(slots=True, kw_only=True)
class Call:
    prompts: Sequence[Prompt]  # Several only for a batch of completions.
    model: str | None = None
    request_id: str | None = None
    # Only the `SamplingParams` fields that the caller set. The model's defaults fill the rest.
    sampling: Mapping[str, Any] = field(default_factory=dict)
    # vLLM's sampling fields that no engine of ours honours. A render reply carries them to an
    # engine that does, and the routes that generate refuse them.
    foreign_sampling: Mapping[str, Any] = field(default_factory=dict)
    # The field to blame when `max_tokens` exceeds the whole context. None: lower it instead.
    max_tokens_param: str | None = None
    n: int = 1
    stop: Sequence[str] = ()
    stream: bool = False
    priority: int = 0
    reply: ReplyOptions = ReplyOptions()
    warnings: Sequence[Notice] = ()
    sources: Sources = Sources()
    trims_history: bool = False  # Old turns may be left out so that the prompt and a reply fit.
    prefix: KeptPrefix | None = None  # Of a conversation.
