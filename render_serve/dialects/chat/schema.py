"""The request, as the OpenAPI document shows it."""

from typing import Any, Literal

from pydantic import Field

from render_serve.dialects.common_schema import (
    ChoiceMode,
    ChoiceOptions,
    Count,
    LogprobCount,
    Name,
    Object,
    Open,
    Part,
    TemplateOptions,
)


class CalledFunction(Open):
    name: str
    arguments: Any = Field(None, description="JSON text, or the value itself.")


class ToolCall(Open):
    id: str | None = None
    type: Literal["function"] | None = None
    function: CalledFunction


class ChatMessage(Open):
    role: Name
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class Function(Open):
    name: Name
    description: str | None = None
    parameters: Object | None = None


class Tool(Open):
    type: Literal["function"] | None = None
    function: Function


class ChatPrompt(TemplateOptions):
    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[Tool] | None = None
    tool_choice: ChoiceMode | Object | None = None


class ChatRequest(ChoiceOptions, ChatPrompt):
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: LogprobCount | None = None
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None
