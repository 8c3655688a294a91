"""The request, as the OpenAPI document shows it."""

from typing import Literal

from pydantic import Field

from render_serve.dialects.common_schema import (
    CallOptions,
    Count,
    Name,
    Object,
    Open,
    Part,
    Stop,
    TemplateOptions,
)


class AnthropicMessage(Open):
    role: Literal["user", "assistant", "system"]
    content: str | list[Part]


class AnthropicTool(Open):
    name: Name
    description: str | None = None
    input_schema: Object | None = None


class MessagesRequest(CallOptions, TemplateOptions):
    messages: list[AnthropicMessage] = Field(min_length=1)
    system: str | list[Part] | None = None
    tools: list[AnthropicTool] | None = None
    tool_choice: Object | None = None
    max_tokens: Count | None = None
    stop_sequences: Stop | None = None
    output_config: Object | None = None
