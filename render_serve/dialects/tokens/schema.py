"""Bodies that hold token IDs."""

import datetime
from typing import Literal

from pydantic import Field

from render_serve.dialects.chat.schema import ChatMessage, ChatPrompt, ChatRequest, ToolOptions
from render_serve.dialects.common_schema import (
    Amount,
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
    TrainingOptions,
    needs_one_of,
)
from render_serve.dialects.completions.schema import CompletionRequest, Ids


class SamplingParams(Sampling):
    n: Count | None = None
    max_tokens: Count | None = Field(None, description="Absent: fill the context.")
    stop: Stop | None = None
    logprobs: LogprobCount | None = None
    extra_args: Object | None = None


class Placeholder(Open):
    offset: Amount
    length: Count
    is_embed: list[bool] | None = Field(None, description="Null: the image fills every token.")


class Features(Open):
    mm_hashes: dict[str, list[str]] = Field(description="The SHA-256 of each image's file.")
    mm_placeholders: dict[str, list[Placeholder]]


class ImagePart(Open):
    type: Literal["image_url"]
    url: str = Field(description="A data URL.")


class GenerateRequest(Open):
    model_config = needs_one_of("token_ids", "token_ids_b64")

    token_ids: Ids | None = None
    token_ids_b64: str | None = Field(None, description="Base64 of little-endian uint32.")
    features: Features | None = None
    content_parts: list[ImagePart] | None = Field(None, description="The images of features.")
    sampling_params: SamplingParams | None = None
    fingerprint: str | None = Field(None, min_length=1, max_length=256, description="Its digest.")
    request_id: str | None = Field(None, min_length=1, max_length=512)
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    cache_salt: Salt | None = None
    priority: Int64 | None = None
    return_token_ids: bool | None = None
    output_mode: Literal["tokens", "text", "derender"] | None = None
    parse_context: ToolOptions | None = Field(None, description="Read if output_mode is derender.")


class ReplyWarning(Open):
    code: str
    message: str
    param: str | None = Field(None, description="The field of the request that it is about.")


class MessageSpan(Open):
    path: str = Field(description="Where the request holds the message, such as messages[2].")
    role: str
    start: Amount
    end: Amount = Field(description="One past its last token.")


class RenderReply(GenerateRequest):
    """A `GenerateRequest` that can be posted unchanged, once any images are added to it."""

    schema_version: int
    date: datetime.date
    warnings: list[ReplyWarning]
    render_info: Object
    reasoning_ended: bool | None
    prompt_text: str | None = None
    assistant_tokens_mask: list[Literal[0, 1]] | None = None
    message_spans: list[MessageSpan] | None = None


class DetokenizeRequest(Open):
    tokens: list[TokenId]
    skip_special_tokens: bool | None = None


class Logprob(Open):
    logprob: float
    rank: Amount | None = None


class TokenLogprob(Logprob):
    token_id: TokenId


class ChosenLogprob(TokenLogprob):
    top_logprobs: list[TokenLogprob] | None = None


class Logprobs(Open):
    content: list[ChosenLogprob] | None = None


class GeneratedChoice(Open):
    index: Amount | None = None
    token_ids: list[TokenId] | None = None
    finish_reason: Literal["stop", "length", "abort", "error", "repetition"] | None = None
    logprobs: Logprobs | None = None


class PromptDetails(Open):
    cached_tokens: Amount | None = None


class Usage(Open):
    prompt_tokens: Amount | None = None
    prompt_tokens_details: PromptDetails | None = None


class Generated(Open):
    request_id: str | None = None
    choices: list[GeneratedChoice]
    usage: Usage | None = None
    prompt_logprobs: list[dict[str, Logprob] | None] | None = None


class Derender(Open):
    """With `stream`, send one `generate_chunk` and the `stream_state` of the last reply."""

    model: str | None = None
    stream: bool | None = None
    generate_chunk: Generated | None = None
    stream_state: Object | None = None


class ChatDerenderRequest(Derender):
    model_config = needs_one_of("generate_response", "generate_chunk")

    generate_response: Generated | None = None
    chat_request: ChatRequest | None = None
    prompt_tokens: Amount | None = None
    prompt_token_ids: list[TokenId] | None = None


class CompletionDerenderRequest(Derender):
    model_config = needs_one_of("generate_responses", "generate_chunk")

    generate_responses: list[Generated] | None = Field(None, min_length=1)
    completion_request: CompletionRequest | None = None
    prompt_tokens: list[Amount] | Amount | None = None
    prompt_token_ids: list[list[TokenId]] | list[TokenId] | None = None


class TokenizeRequest(TrainingOptions, ToolOptions, TemplateOptions):
    model_config = needs_one_of("prompt", "messages")

    prompt: str | None = None
    messages: list[ChatMessage] | None = Field(None, min_length=1)
    return_token_strs: bool | None = None


class TruncateRequest(ChatPrompt):
    messages_to_retain: list[ChatMessage] | None = None
