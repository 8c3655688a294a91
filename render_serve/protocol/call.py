"""A request after its dialect has read it: what to render, and what to generate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from render_serve.protocol.conversation import Notice, Prompt


@dataclass(slots=True, kw_only=True)
class Call:
    prompts: Sequence[Prompt]  # Several only for a batch of completions.
    model: str | None = None
    request_id: str | None = None
    # Only the `SamplingParams` fields that the caller set. The model's defaults fill the rest.
    sampling: Mapping[str, Any] = field(default_factory=dict)
    n: int = 1
    stop: Sequence[str] = ()
    stream: bool = False
    priority: int = 0
    warnings: Sequence[Notice] = ()
