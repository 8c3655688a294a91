"""The request, as the OpenAPI document shows it."""

from typing import Literal

from render_serve.dialects.chat.schema import Named, Part
from render_serve.dialects.common_schema import (
    CallOptions,
    ChoiceMode,
    Count,
    Effort,
    JsonSchema,
    LogprobCount,
    Name,
    Object,
    Open,
    Stop,
    TemplateOptions,
    TrainingOptions,
    needs_one_of,
    other_than,
)


class MessageItem(Open):
    type: Literal["message", ""] | None = None
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[Part]


class CallItem(Named):
    type: Literal["function_call", "custom_tool_call"]
    call_id: Name


class OutputItem(Open):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: Name
    output: str | list[Part]


class Thought(Open):
    text: str


class ReasoningItem(Open):
    type: Literal["reasoning"]
    content: list[Thought] | None = None
    summary: list[Thought] | None = None


class OtherItem(Open):
    type: str = other_than(
        *("", "message", "reasoning", "item_reference", "function_call", "function_call_output"),
        *("custom_tool_call", "custom_tool_call_output"),
    )


class FunctionTool(Named):
    type: Literal["function", "custom", ""] | None = None
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None


class OtherTool(Open):
    type: str = other_than("", "function", "custom", "namespace")


class Namespace(Named):
    type: Literal["namespace"]
    tools: list[FunctionTool | OtherTool] | None = None


class FunctionChoice(Named):
    type: Literal["function", "custom"] | None = None


class TextFormat(Open):
    type: Literal["text", "json_object"] | None = None


class JsonFormat(JsonSchema):
    type: Literal["json_schema"]


class TextOptions(Open):
    format: TextFormat | JsonFormat | None = None


class Reasoning(Open):
    effort: Effort | None = None


class ResponsesRequest(TrainingOptions, CallOptions, TemplateOptions):
    model_config = needs_one_of("input", "instructions")

    input: str | list[MessageItem | CallItem | OutputItem | ReasoningItem | OtherItem] | None = None
    instructions: str | None = None
    tools: list[FunctionTool | Namespace | OtherTool] | None = None
    tool_choice: ChoiceMode | FunctionChoice | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: Count | None = None
    reasoning: Reasoning | None = None
    text: TextOptions | None = None
    truncation: Literal["auto", "disabled"] | None = None
    include: list[str] | None = None
    top_logprobs: LogprobCount | None = None
    stop: Stop | None = None
