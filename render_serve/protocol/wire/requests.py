"""Requests that hold text."""

from typing import Annotated, Any, Literal

from pydantic import Field

from render_serve.protocol.wire.shared import (
    CallOptions,
    ChoiceMode,
    ChoiceOptions,
    Count,
    Effort,
    LogprobCount,
    Name,
    Object,
    Open,
    PromptOptions,
    Stop,
    TemplateOptions,
    TokenId,
)


class Part(Open):
    type: str
    text: str | None = None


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


class CompletionRequest(ChoiceOptions, PromptOptions):
    prompt: str | Annotated[list[TokenId] | list[str | list[TokenId]], Field(min_length=1)]
    max_tokens: int | None = Field(16, ge=0, le=2**31 - 1, description="0 needs echo.")
    logprobs: LogprobCount | None = None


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


class TokenizeRequest(TemplateOptions):
    """Send `prompt` or `messages`."""

    prompt: str | None = None
    messages: list[ChatMessage] | None = None
    tools: list[Tool] | None = None
    return_token_strs: bool | None = None


class TruncateRequest(ChatPrompt):
    messages_to_retain: list[ChatMessage] | None = None
