"""The request, as the OpenAPI document shows it."""

from typing import Literal, TypeAlias

from pydantic import Field

from render_serve.dialects.common_schema import (
    CallOptions,
    Count,
    Effort,
    JsonSchema,
    Name,
    Object,
    Open,
    Stop,
    TemplateOptions,
    TrainingOptions,
    Typed,
    other_than,
)


class TextBlock(Open):
    type: Literal["text"]
    text: str


class Source(Typed):
    data: str | list[Typed] | None = None


class DocumentBlock(Open):
    type: Literal["document"]
    source: Source


class OtherBlock(Open):
    type: str = other_than("text", "document", "thinking", "tool_use", "tool_result")


Block: TypeAlias = TextBlock | DocumentBlock | OtherBlock


class ThinkingBlock(Open):
    type: Literal["thinking"]
    thinking: str


class ToolUseBlock(Open):
    type: Literal["tool_use"]
    id: str | None = None
    name: Name
    input: Object | None = None


class ToolResultBlock(Open):
    type: Literal["tool_result"]
    tool_use_id: Name
    content: str | list[Block] | None = None
    is_error: bool | None = None


class AnthropicMessage(Open):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block | ThinkingBlock | ToolUseBlock | ToolResultBlock]


class AnthropicTool(Open):
    type: str | None = None
    name: Name
    description: str | None = None
    input_schema: Object | None = None


class ServerTool(Open):
    type: str = other_than("custom")
    input_schema: None = None


class AnthropicChoice(Open):
    type: Literal["auto", "none", "any", "tool"] | None = None
    disable_parallel_tool_use: bool | None = None


class OutputFormat(JsonSchema):
    type: Literal["json_schema"] | None = None


class OutputConfig(Open):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesRequest(TrainingOptions, CallOptions, TemplateOptions):
    messages: list[AnthropicMessage] = Field(min_length=1)
    system: str | list[Block] | None = None
    tools: list[AnthropicTool | ServerTool] | None = None
    tool_choice: AnthropicChoice | None = None
    max_tokens: Count | None = None
    stop_sequences: Stop | None = None
    logprobs: bool | None = Field(None, description="Adds token_ids and token_logprobs.")
    output_config: OutputConfig | None = None
