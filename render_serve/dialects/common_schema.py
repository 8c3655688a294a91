"""The fields that several dialects have in common, as the OpenAPI document shows them.

The readers do the checking, since these models would copy a whole history on every turn. A test
shows that the two accept the same bodies, apart from rules that tie one field to another.
"""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field

Object: TypeAlias = dict[str, Any]
TokenId: TypeAlias = Annotated[int, Field(ge=0, le=2**31 - 1)]
Count: TypeAlias = Annotated[int, Field(ge=1, le=2**31 - 1)]
Int64: TypeAlias = Annotated[int, Field(ge=-(2**63), le=2**63 - 1)]
Name: TypeAlias = Annotated[str, Field(min_length=1)]
Amount: TypeAlias = Annotated[int, Field(ge=0, le=2**31 - 1)]
Salt: TypeAlias = Annotated[str, Field(min_length=1, max_length=1024)]
LogprobCount: TypeAlias = Annotated[int, Field(ge=0, le=20)]
StopString: TypeAlias = Annotated[str, Field(min_length=1, max_length=1024)]
Stop: TypeAlias = StopString | Annotated[list[StopString], Field(max_length=64)]
Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ChoiceMode: TypeAlias = Literal["auto", "none", "required"]


def other_than(*kinds: str) -> Any:
    """The `type` of what is left out of the prompt, with a warning."""
    return Field(json_schema_extra={"not": {"enum": [*kinds]}})


def needs_one_of(*names: str) -> ConfigDict:
    given: Any = [{"required": [n], "properties": {n: {"not": {"type": "null"}}}} for n in names]
    return ConfigDict(json_schema_extra={"anyOf": given})


class Open(BaseModel):
    """Unknown fields are accepted, and null is the same as absent."""

    model_config = ConfigDict(extra="allow", protected_namespaces=(), defer_build=True)


class StructuredOutputs(Open):
    """Set exactly one."""

    json_: Object | str | None = Field(None, alias="json", description="A JSON schema.")
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1)
    grammar: str | None = Field(None, description="In llguidance's Lark dialect.")


class StreamOptions(Open):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Sampling(Open):
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=2**31 - 1)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, gt=0, le=100)
    seed: Int64 | None = None
    min_tokens: Amount | None = None
    ignore_eos: bool | None = None
    stop_token_ids: list[TokenId] | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)] | None] | None = Field(
        None, json_schema_extra={"propertyNames": {"pattern": "^[0-9]{1,10}$"}}
    )
    prompt_logprobs: LogprobCount | None = None
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] | None = None
    structured_outputs: StructuredOutputs | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None


class Typed(Open):
    type: str


class PlainFormat(Open):
    type: Literal["text", "json_object"]


class JsonSchema(Open):
    schema_: Object = Field(alias="schema")


class SchemaFormat(Open):
    type: Literal["json_schema"]
    json_schema: JsonSchema


class PromptOptions(Open):
    model: str | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Count | Literal[-1] | None = None
    truncation_side: Literal["left", "right"] | None = None
    cache_salt: Salt | None = None


class TemplateOptions(PromptOptions):
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: list[Object] | None = None
    reasoning_effort: Effort | None = None
    thinking: bool | Typed | None = None
    enable_thinking: bool | None = None
    chat_template: str | None = Field(None, description="Needs --trust-request-chat-template.")
    chat_template_kwargs: Object | None = None


class TrainingOptions(Open):
    prefix_token_ids: list[TokenId] | None = Field(
        None, description="The last prompt and what was sampled. The new prompt starts with these."
    )
    return_assistant_tokens_mask: bool | None = Field(
        None, description="Adds assistant_tokens_mask and message_spans."
    )


class CallOptions(Sampling):
    request_id: str | None = Field(None, min_length=1, max_length=256)
    priority: Int64 | None = Field(None, description="Lower runs first.")
    stream: bool | None = None
    vllm_xargs: Object | None = None
    return_prompt_text: bool | None = None
    return_token_ids: bool | None = None


class ChoiceOptions(CallOptions):
    n: Count | None = None
    stop: Stop | None = None
    echo: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: PlainFormat | SchemaFormat | None = None
    return_tokens_as_token_ids: bool | None = None
