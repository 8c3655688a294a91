"""The request, as the OpenAPI document shows it."""

from typing import Literal

from render_serve.dialects.common_schema import (
    CallOptions,
    ChoiceMode,
    Count,
    Effort,
    LogprobCount,
    Object,
    Open,
    Stop,
    TemplateOptions,
)


class Reasoning(Open):
    effort: Effort | None = None


class ResponsesRequest(CallOptions, TemplateOptions):
    input: str | list[Object]
    instructions: str | None = None
    tools: list[Object] | None = None
    tool_choice: ChoiceMode | Object | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: Count | None = None
    reasoning: Reasoning | None = None
    text: Object | None = None
    truncation: Literal["auto", "disabled"] | None = None
    include: list[str] | None = None
    top_logprobs: LogprobCount | None = None
    stop: Stop | None = None
