"""Reads vLLM's generate, tokenize and detokenize requests, and TensorRT-LLM's to free cache."""

import dataclasses
import secrets
from typing import NamedTuple

from render_serve.dialects.chat.reader import (
    read_chat_conversation,
    read_choice,
    read_messages,
    read_tools,
)
from render_serve.dialects.common_fields import (
    read_cache_salt,
    read_priority,
    read_reply_options,
    read_truncation,
)
from render_serve.dialects.fields import (
    DEFAULT_RULES,
    Fields,
    Rules,
    check_count,
    check_vocabulary,
    id_list,
    read_ids,
)
from render_serve.dialects.logprobs import read_token_logprobs
from render_serve.dialects.sampling import (
    read_foreign_sampling,
    read_sampling_params,
    read_stop,
    refuse_foreign_sampling,
)
from render_serve.dialects.tokens.images import read_images
from render_serve.dialects.training import MASK, read_prefix, refuse_training_fields
from render_serve.dialects.wishes import dropped_transfer
from render_serve.protocol.call import Call, ReplyOptions
from render_serve.protocol.conversation import Completion, Conversation, Json, Prompt
from render_serve.protocol.engine import FinishReason, TokenDelta, TokenRequest
from render_serve.protocol.errors import refuse
from render_serve.render.options import RenderOptions

GENERATE_PATH = "/inference/v1/generate"
SCHEMA_VERSION = 1
_IMAGE_LIMITS = RenderOptions()

FINISH_REASONS: dict[str, FinishReason] = {
    "stop": "stop",
    "length": "length",
    "abort": "abort",
    "error": "abort",
    "repetition": "length",
}


class GenerateCall(NamedTuple):
    request: TokenRequest
    call: Call  # It has no prompts: only `n`, stop strings and the options of the reply.
    output_mode: str
    parse_context: Conversation | None  # The tools, where the output is to be parsed.


def read_generate(
    json: Json, rules: Rules = DEFAULT_RULES, image_limits: RenderOptions = _IMAGE_LIMITS
) -> GenerateCall:
    body = Fields(json)
    body.integer("schema_version", 1, SCHEMA_VERSION)
    refuse_training_fields(body, "send it with the messages to a render route")
    ids = read_ids(body)
    if body.child("render_info").flag("approximate"):
        refuse("token_ids", "were rendered without the request's media, and serve for routing only")
    params = body.child("sampling_params")
    foreign = read_foreign_sampling(params, "extra_args")
    warnings = refuse_foreign_sampling(foreign, "sampling_params.") + dropped_transfer(json)
    sampling = read_sampling_params(params)
    if sampling.resumed_tokens >= len(ids):
        refuse("sampling_params.extra_args.resumed_tokens", "must be less than the prompt's length")
    n = params.integer("n", 1) or 1
    check_count("sampling_params.n", n, rules.max_n, "--max-n")
    request = TokenRequest(
        request_id=body.short_text("request_id", 512) or secrets.token_hex(16),
        token_ids=ids,
        sampling=sampling,
        images=read_images(body, ids, image_limits),
        fingerprint=body.short_text("fingerprint", 256),
        cache_salt=read_cache_salt(body),
        priority=read_priority(body),
    )
    call = Call(
        prompts=(),
        model=body.optional("model", str),
        sampling={"stop_token_ids": sampling.stop_token_ids, "min_tokens": sampling.min_tokens},
        n=n,
        stop=read_stop(params),
        stream=body.flag("stream"),
        reply=read_reply_options(body, params),
        warnings=warnings,
    )
    mode = body.one_of("output_mode", ("tokens", "text", "derender")) or "tokens"
    chat = None
    if mode == "derender":
        if call.stream:
            refuse("output_mode", "'derender' cannot be streamed")
        context = body.child("parse_context")
        call.reply = call.reply._replace(
            include_reasoning=context.flag("include_reasoning", True),
            parallel_tool_calls=context.flag("parallel_tool_calls", True),
        )
        chat = Conversation(
            messages=(), tools=read_tools(context, rules), tool_choice=read_choice(context)
        )
    return GenerateCall(request, call, mode, chat)


def read_choice_delta(choice: Fields, logprobs: int | None) -> TokenDelta:
    """One choice of a reply or a chunk. `logprobs` is how many alternatives were asked for."""
    ids = id_list(choice.optional("token_ids", list) or [], choice.param("token_ids"))
    finish = choice.one_of("finish_reason", FINISH_REASONS)
    stop_reason = choice.json.get("stop_reason")
    positions = None
    if choice.json.get("logprobs") is not None:
        positions = read_token_logprobs(choice.child("logprobs"), logprobs)
        if len(positions) != len(ids):
            refuse(choice.param("logprobs"), "must have one entry for each token")
    return TokenDelta(
        ids,
        FINISH_REASONS[finish] if finish else None,
        stop_reason if type(stop_reason) is int else None,
        positions,
    )


def read_cached_tokens(reply: Fields) -> int | None:
    return reply.child("usage").child("prompt_tokens_details").integer("cached_tokens", 0)


def read_tokenize(json: Json, rules: Rules) -> Call:
    body = Fields(json)
    prompt: Prompt
    if json.get("messages") is None:
        refuse_training_fields(body, "it needs messages")
        prompt = Completion(
            prompt=body.required("prompt", str),
            add_special_tokens=body.flag("add_special_tokens", True),
            truncation=read_truncation(body),
            cache_salt=read_cache_salt(body),
        )
    elif json.get("prompt") is None:
        prompt = read_chat_conversation(body, rules)
    else:
        refuse("prompt", "cannot be sent together with messages")
    return Call(
        prompts=[prompt],
        model=body.optional("model", str),
        reply=ReplyOptions(return_assistant_tokens_mask=body.flag(MASK)),
        prefix=read_prefix(body),
    )


def read_detokenize(json: Json, vocab_size: int) -> tuple[list[int], bool]:
    """The IDs, and whether to leave special tokens out."""
    ids = id_list(json.get("tokens"), "tokens")
    check_vocabulary(ids, vocab_size, "tokens")
    return ids, Fields(json).flag("skip_special_tokens")


def read_truncate(json: Json, rules: Rules) -> Call:
    """The prompts are the whole conversation and, unless it is empty, the part to retain."""
    body = Fields(json)
    refuse_training_fields(body, "this route finds cached blocks from the messages alone")
    prompts = [read_chat_conversation(body, rules)]
    if retained := body.optional("messages_to_retain", list):
        check_count("messages_to_retain", len(retained), rules.max_messages, "--max-messages")
        messages = read_messages(retained, "messages_to_retain")
        prompts.append(dataclasses.replace(prompts[0], messages=messages))
    return Call(prompts=prompts, model=body.optional("model", str))
