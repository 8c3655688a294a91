"""Bodies that hold token IDs."""

import datetime
from typing import Literal

from pydantic import Field

from render_serve.dialects.chat.schema import ChatMessage, ChatPrompt, ChatRequest, Tool
from render_serve.dialects.common_schema import (
    Count,
    Int64,
    LogprobCount,
    Object,
    Open,
    Salt,
    Sampling,
    Stop,
    StreamOptions,
    TemplateOptions,
    TokenId,
)
from render_serve.dialects.completions.schema import CompletionRequest


class SamplingParams(Sampling):
    n: Count | None = None
    max_tokens: Count | None = Field(None, description="Absent: fill the context.")
    stop: Stop | None = None
    logprobs: LogprobCount | None = None
    extra_args: Object | None = None


class GenerateRequest(Open):
    """Send `token_ids` or `token_ids_b64`."""

    token_ids: list[TokenId] | None = None
    token_ids_b64: str | None = Field(None, description="Base64 of little-endian uint32.")
    sampling_params: SamplingParams | None = None
    fingerprint: str | None = Field(None, description="The digest of the renderer of these IDs.")
    request_id: str | None = None
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    cache_salt: Salt | None = None
    priority: Int64 | None = None
    return_token_ids: bool | None = None
    output_mode: Literal["tokens", "text", "derender"] | None = None


class ReplyWarning(Open):
    code: str
    message: str
    param: str | None = Field(None, description="The field of the request that it is about.")


class RenderReply(GenerateRequest):
    """A `GenerateRequest` that can be posted unchanged."""

    schema_version: int
    date: datetime.date
    warnings: list[ReplyWarning]
    render_info: Object
    parse_context: Object | None
    reasoning_ended: bool | None
    prompt_text: str | None = None


class DetokenizeRequest(Open):
    tokens: list[TokenId]
    skip_special_tokens: bool | None = None


class GeneratedChoice(Open):
    index: int | None = None
    token_ids: list[TokenId] | None = None
    finish_reason: Literal["stop", "length", "abort"] | None = None
    logprobs: Object | None = None


class Generated(Open):
    request_id: str | None = None
    choices: list[GeneratedChoice]


class Derender(Open):
    """With `stream`, send one `generate_chunk` and the `stream_state` of the last reply."""

    model: str | None = None
    stream: bool | None = None
    generate_chunk: Generated | None = None
    stream_state: Object | None = None


class ChatDerenderRequest(Derender):
    generate_response: Generated | None = None
    chat_request: ChatRequest | None = None
    prompt_tokens: int | None = None
    prompt_token_ids: list[TokenId] | None = None


class CompletionDerenderRequest(Derender):
    generate_responses: list[Generated] | None = None
    completion_request: CompletionRequest | None = None
    prompt_tokens: list[int] | int | None = None
    prompt_token_ids: list[list[TokenId]] | list[TokenId] | None = None


class TokenizeRequest(TemplateOptions):
    """Send `prompt` or `messages`."""

    prompt: str | None = None
    messages: list[ChatMessage] | None = None
    tools: list[Tool] | None = None
    return_token_strs: bool | None = None


class TruncateRequest(ChatPrompt):
    messages_to_retain: list[ChatMessage] | None = None
