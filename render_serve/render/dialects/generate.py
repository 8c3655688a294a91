"""vLLM's `/inference/v1/generate`: its requests, and its stream as a client reads it.

`writers.generate` writes the replies.
"""

import secrets
from dataclasses import dataclass

import msgspec
import orjson

from render_serve.protocol.call import Call
from render_serve.protocol.conversation import Json, ToolChoice
from render_serve.protocol.engine import FinishReason, TokenDelta, TokenRequest
from render_serve.protocol.errors import (
    FingerprintMismatch,
    Overloaded,
    RenderError,
    ServeError,
    Unavailable,
)
from render_serve.protocol.sampling import SamplingParams
from render_serve.render.dialects.chat import read_choice, read_tools
from render_serve.render.dialects.fields import DEFAULT_RULES, Fields, Rules, check_count, refuse
from render_serve.render.dialects.logprobs import read_prompt_logprobs, read_token_logprobs
from render_serve.render.dialects.options import read_cache_salt, read_priority, read_reply_options
from render_serve.render.dialects.sampling import (
    read_foreign_sampling,
    read_sampling_params,
    read_stop,
    refuse_foreign_sampling,
    write_sampling_params,
)
from render_serve.render.dialects.token_ids import encode_ids, id_list, read_ids

GENERATE_PATH = "/inference/v1/generate"
SCHEMA_VERSION = 1

_FINISH_REASONS: dict[str, FinishReason] = {
    "stop": "stop",
    "length": "length",
    "abort": "abort",
    "error": "abort",
    "repetition": "length",
}
_ERRORS = {error.status: error for error in (RenderError, FingerprintMismatch, Overloaded)}


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerateCall:
    request: TokenRequest
    call: Call  # It has no prompts: only `n`, stop strings and the options of the reply.
    output_mode: str
    tools: list[Json]
    tool_choice: ToolChoice


def read_generate(json: Json, rules: Rules = DEFAULT_RULES) -> GenerateCall:
    body = Fields(json)
    body.unsupported("features", "content_parts", why="this server reads no media")
    body.integer("schema_version", 1, SCHEMA_VERSION)
    ids = read_ids(body)
    if body.child("render_info").flag("approximate"):
        refuse("token_ids", "were rendered without the request's media, and serve for routing only")
    params = body.child("sampling_params")
    foreign = read_foreign_sampling(params, "extra_args")
    warnings = refuse_foreign_sampling(foreign, "sampling_params.")
    sampling = read_sampling_params(params)
    if sampling.resumed_tokens >= len(ids):
        refuse("sampling_params.extra_args.resumed_tokens", "must be less than the prompt's length")
    n = params.integer("n", 1) or 1
    check_count("sampling_params.n", n, rules.max_n, "--max-n")
    request = TokenRequest(
        request_id=body.short_text("request_id", 512) or secrets.token_hex(16),
        token_ids=ids,
        sampling=sampling,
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
    context = Fields({})
    if mode == "derender":
        if call.stream:
            refuse("output_mode", "'derender' cannot be streamed")
        context = body.child("parse_context")
        call.reply = call.reply._replace(
            include_reasoning=context.flag("include_reasoning", True),
            parallel_tool_calls=context.flag("parallel_tool_calls", True),
        )
    return GenerateCall(
        request=request,
        call=call,
        output_mode=mode,
        tools=read_tools(context, rules),
        tool_choice=read_choice(context),
    )


def write_generate(
    request: TokenRequest, *, model: str | None = None, packed: bool = True
) -> bytes:
    """The body that streams `request`. Only our own servers read `packed`, base64 IDs."""
    body: Json = {
        "request_id": request.request_id,
        "model": model,
        "sampling_params": write_sampling_params(request.sampling),
        "fingerprint": request.fingerprint,
        "cache_salt": request.cache_salt,
        "priority": request.priority,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if packed:
        body["token_ids_b64"] = encode_ids(request.token_ids)
    else:
        body["token_ids"] = request.token_ids.tolist()
    return msgspec.json.encode(body)  # A schema may hold integers too wide for orjson.


def read_choice_delta(choice: Fields, logprobs: int | None) -> TokenDelta:
    """One choice of a reply or a chunk. `logprobs` is how many alternatives were asked for."""
    ids = id_list(choice.optional("token_ids", list) or [], choice.param("token_ids"))
    finish = choice.one_of("finish_reason", _FINISH_REASONS)
    stop_reason = choice.json.get("stop_reason")
    positions = None
    if choice.json.get("logprobs") is not None:
        positions = read_token_logprobs(choice.child("logprobs"), logprobs)
        if len(positions) != len(ids):
            refuse(choice.param("logprobs"), "must have one entry for each token")
    return TokenDelta(
        ids,
        _FINISH_REASONS[finish] if finish else None,
        stop_reason if type(stop_reason) is int else None,
        positions,
    )


def read_cached_tokens(reply: Fields) -> int | None:
    return reply.child("usage").child("prompt_tokens_details").integer("cached_tokens", 0)


class DeltaDecoder:
    """Turns the bytes of the stream that answers `write_generate` into deltas.

    The delta that finishes the sequence is given out at `[DONE]`, since vLLM reports cached tokens
    after it. A stream that ends with `done` still false was cut short.
    """

    def __init__(self, sampling: SamplingParams) -> None:
        self._sampling = sampling
        self._pending: list[bytes] = []
        self._last: TokenDelta | None = None
        self.done = False

    def feed(self, data: bytes) -> list[TokenDelta]:
        """Raises `ServeError` for an error event, and `Unavailable` for a damaged stream.

        Deltas that share `data` with the fault are lost, as if the stream had broken before them.
        """
        self._pending.append(data)
        if b"\n" not in data:
            return []
        *lines, rest = b"".join(self._pending).split(b"\n")
        self._pending = [rest]
        deltas = []
        for line in lines:
            if line.startswith(b"data:") and (delta := self._event(line[5:].strip())) is not None:
                deltas.append(delta)
        return deltas

    def _event(self, data: bytes) -> TokenDelta | None:
        if data == b"[DONE]":
            last, self._last = self._last, None
            self.done = self.done or last is not None
            return last
        try:
            chunk = Fields(orjson.loads(data))
            if chunk.json.get("error") is None:
                return self._chunk(chunk)
            error = chunk.child("error")
        except ValueError as fault:
            raise Unavailable(f"the worker's stream is damaged: {fault}") from fault
        raise _error(error.json)

    def _chunk(self, chunk: Fields) -> TokenDelta | None:
        choices = chunk.children("choices")
        delta = read_choice_delta(choices[0], self._sampling.logprobs) if choices else self._last
        if delta is None:
            return None
        if chunk.json.get("usage") and (cached := read_cached_tokens(chunk)) is not None:
            delta = delta._replace(cached_tokens=cached)
        if chunk.json.get("prompt_logprobs") is not None:
            prompt = read_prompt_logprobs(chunk, self._sampling.prompt_logprobs)
            delta = delta._replace(prompt_logprobs=prompt)
        if delta.finish_reason is None:
            return delta
        self._last = delta
        return None


def _error(error: Json) -> ServeError:
    code, param = error.get("code"), error.get("param")
    kind = _ERRORS.get(code, Unavailable) if isinstance(code, int) else Unavailable
    return kind(str(error.get("message")), param=param if isinstance(param, str) else None)
