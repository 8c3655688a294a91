"""The request, as the OpenAPI document shows it."""

from typing import Any, Literal, TypeAlias

from pydantic import Field

from render_serve.dialects.chat.reader import MEDIA_KINDS
from render_serve.dialects.common_schema import (
    ChoiceMode,
    ChoiceOptions,
    Count,
    LogprobCount,
    Name,
    Object,
    Open,
    TemplateOptions,
    TrainingOptions,
)


class TextPart(Open):
    type: Literal["text", "input_text", "output_text", ""] | None = None
    text: str


class RefusalPart(Open):
    type: Literal["refusal"]
    refusal: str


class ThinkingPart(Open):
    type: Literal["thinking"]
    thinking: str


class MediaPart(Open):
    type: str = Field(json_schema_extra={"enum": [*MEDIA_KINDS]})


Part: TypeAlias = str | TextPart | RefusalPart | MediaPart


class CalledFunction(Open):
    name: str
    arguments: Any = Field(None, description="JSON text, or the value itself.")


class ToolCall(Open):
    id: str | None = None
    type: Literal["function"] | None = None
    function: CalledFunction


class ChatMessage(Open):
    role: Name
    content: str | list[Part | ThinkingPart] | None = None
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


class Named(Open):
    name: Name


class NamedChoice(Open):
    type: Literal["function"] | None = None
    function: Named


class ToolOptions(Open):
    tools: list[Tool] | None = None
    tool_choice: ChoiceMode | NamedChoice | None = None


class ChatPrompt(ToolOptions, TemplateOptions):
    messages: list[ChatMessage] = Field(min_length=1)


class ChatRequest(TrainingOptions, ChoiceOptions, ChatPrompt):
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: LogprobCount | None = None
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None
    kv_transfer_params: Object | None = None
