"""Turns a request into the sequences that an engine runs, and the writer of their reply."""

import dataclasses
import os
import sys
from collections.abc import Mapping

from render_serve.dialects.fields import INT64_MAX, Rules
from render_serve.dialects.logprobs import TokenNames
from render_serve.dialects.registry import MESSAGES, RESPONSES, Dialect
from render_serve.dialects.sampling import write_sampling_params
from render_serve.dialects.tokens.reader import read_generate
from render_serve.dialects.tokens.writer import GenerateWriter
from render_serve.dialects.training import MASK, PREFIX
from render_serve.dialects.writing import Reply, json_bytes, new_id
from render_serve.pipeline.body import Body
from render_serve.pipeline.generation import Generation, Run
from render_serve.pipeline.model import ModelIdentity, ServedModel
from render_serve.pipeline.prepare import Prepared
from render_serve.protocol.call import Call
from render_serve.protocol.conversation import Completion, Conversation, Prompt, ToolChoice
from render_serve.protocol.engine import Origin, SamplingParams, TokenRequest
from render_serve.protocol.errors import refuse
from render_serve.protocol.rendered import Feature, Rendered
from render_serve.protocol.reply import Usage
from render_serve.render import budget
from render_serve.render.adapt.media import MEDIA_REPLACED
from render_serve.render.loading.tokenizer import ModelTokenizer
from render_serve.render.options import RenderOptions
from render_serve.reply.reader import ReadOptions
from render_serve.reply.reply_format import ReplyFormat
from render_serve.reply.sequence import SequenceReader

_SEQUENCES = "the prompt, its logprobs and the sampling settings, repeated for each sequence"


def generation_for(dialect: Dialect, prepared: Prepared, trace: Mapping[str, str]) -> Generation:
    model, call, results = prepared.model, prepared.call, prepared.rendered
    defaults = model.renderer.sampling_defaults
    reply = Reply(
        id=dialect.id_prefix + call.request_id if call.request_id else new_id(dialect.id_prefix),
        model=model.names[0],
        call=call,
        names=TokenNames(model.replies.token_bytes, call.reply.tokens_as_ids),
        usage=Usage(prepared.prompt_tokens),
        request=prepared.body.json,
        prompt_ids=[rendered.ids for rendered in results],
        rendered=results,
        max_tokens=call.sampling.get("max_tokens", defaults.get("max_tokens")),
        warnings=prepared.warnings(*results),
    )
    if call.reply.echo or call.reply.return_prompt_text:
        pairs = zip(call.prompts, results, strict=True)
        reply.prompt_texts = [_prompt_text(*pair, model.renderer.tokenizer) for pair in pairs]
    features, escaped = results[0].features, results[0].escaped
    for rendered in results[1:]:
        features, escaped = features | rendered.features, escaped or rendered.escaped
    origin = Origin(
        path=dialect.path,
        body=prepared.body.raw,
        date=results[0].date,
        features=features,
        escaped=escaped,
        exact=Feature.MEDIA not in features,
        trimmed=prepared.trimmed or any(w.code == MEDIA_REPLACED for w in results[0].warnings),
        needs_ids=_needs_ids(dialect, call),
        outline=prepared.outline,
    )
    has_text = not any(map(_is_ids, call.prompts))
    sequences: list[Run] = []
    for prompt, rendered, sampling in zip(call.prompts, results, prepared.sampling, strict=True):
        request = TokenRequest(
            request_id=_sequence_name(reply.id),
            token_ids=rendered.ids,
            segments=rendered.segments,
            images=rendered.images,
            sampling=sampling,
            model=model.base,
            adapter=model.adapter,
            fingerprint=None if _is_ids(prompt) else rendered.fingerprint,
            cache_salt=prompt.cache_salt,
            priority=call.priority,
            stop_hints=call.stop,
            origin=origin if has_text else None,
            trace_headers=trace,
        )
        _add_sequences(sequences, request, reply, model.replies, read_options(call, prompt))
    call_prefix = "toolu_" if dialect is MESSAGES else "call_"
    return Generation(sequences, dialect.writer(reply), call_prefix=call_prefix)


def _needs_ids(dialect: Dialect, call: Call) -> str | None:
    if call.prefix is not None:
        return PREFIX
    if call.reply.return_assistant_tokens_mask:
        return MASK
    if call.reply.return_token_ids and dialect in (RESPONSES, MESSAGES):
        return "return_token_ids"
    return None


def generation_from_ids(
    model: ModelIdentity, body: Body, limits: Rules, trace: Mapping[str, str]
) -> Generation:
    renderer = model.renderer if isinstance(model, ServedModel) else None
    asked = read_generate(body.json, limits, renderer.options if renderer else RenderOptions())
    call, mode, options = asked.call, asked.output_mode, None
    given = asked.request
    request = dataclasses.replace(
        given,
        request_id=_sequence_name(given.request_id),
        images=renderer.check_images(given.token_ids, given.images) if renderer else given.images,
        model=model.base,
        adapter=model.adapter,
        stop_hints=call.stop,
        trace_headers=trace,
    )
    replies = model.replies if isinstance(model, ServedModel) else None
    if call.stop or mode != "tokens":
        if replies is None:
            param = "sampling_params.stop" if call.stop else "output_mode"
            refuse(param, "needs a tokenizer, and this worker runs on token IDs alone")
        options = read_options(call, asked.parse_context)
    reply = Reply(
        id=given.request_id,
        model=model.names[0],
        call=call,
        names=TokenNames(replies.token_bytes if replies else lambda _: b""),
        usage=Usage(len(request.token_ids)),
        prompt_ids=[request.token_ids],
        warnings=[*body.warnings, *call.warnings],
    )
    sequences: list[Run] = []
    _add_sequences(sequences, request, reply, replies, options)
    return Generation(sequences, GenerateWriter(reply, mode), reports_abort=True)


def read_options(call: Call, prompt: Prompt | None) -> ReadOptions:
    chat = prompt if isinstance(prompt, Conversation) else None
    return ReadOptions(
        parse=chat is not None,
        tools=chat.tools if chat else (),
        tool_choice=chat.tool_choice if chat else ToolChoice(),
        stop=call.stop,
        min_tokens=call.sampling.get("min_tokens", 0),
        include_stop_str_in_output=call.reply.include_stop_str_in_output,
        skip_special_tokens=call.reply.skip_special_tokens,
    )


def _add_sequences(
    sequences: list[Run],
    first: TokenRequest,
    reply: Reply,
    replies: ReplyFormat | None,
    options: ReadOptions | None,
) -> None:
    """Appends the `n` sequences of one prompt."""
    call, sampling, origin = reply.call, first.sampling, first.origin
    budget.spend(call.n * _sequence_cost(first, reply, options), _SEQUENCES)
    if not call.stream and sampling.logprobs is not None:
        _require_logprobs(sampling, call)
    own_stops = call.sampling.get("stop_token_ids", ())
    for i in range(call.n):
        if sequences and origin is not None:
            origin = dataclasses.replace(origin, relayable=False)
        if i and sampling.seed is not None:  # One seed would make them all alike.
            sampling = dataclasses.replace(sampling, seed=(sampling.seed + 1) % (INT64_MAX + 1))
        request = first
        if sequences:
            name = _sequence_name(reply.id)
            request = dataclasses.replace(first, request_id=name, sampling=sampling, origin=origin)
        reader = replies.reader(first.token_ids, options) if replies and options else None
        steps = SequenceReader(len(sequences), reader, call.reply, reply.usage, own_stops, i == 0)
        sequences.append((request, steps))


def _sequence_name(reply_id: str) -> str:
    """The caller's own ID need not be unique: one render reply may be posted twice."""
    return f"{reply_id[:300]}-{os.urandom(4).hex()}"


def _sequence_cost(request: TokenRequest, reply: Reply, options: ReadOptions | None) -> int:
    """Each sequence goes to a worker as a request of its own, and has its own part of the reply."""
    call, sampling, length = reply.call, request.sampling, len(request.token_ids)
    size = length * budget.TOKEN_BYTES + len(options.tools if options else ()) * budget.VALUE_BYTES
    size += sum([len(image.file.url) for image in request.images])
    if call.n > 1 or len(call.prompts) > 1:
        forms = (False, True) if sampling.own_syntax else (False,)  # A worker gets one of them.
        size += max(_sampling_cost(request.with_one_constraint(own).sampling) for own in forms)
    if sampling.prompt_logprobs is not None:
        size += length * (sampling.prompt_logprobs + 1) * budget.LOGPROB_BYTES
    if call.reply.echo:
        size += sum(map(len, reply.prompt_texts)) * budget.CHAR_BYTES // len(reply.prompt_ids)
    return size


def _sampling_cost(sampling: SamplingParams) -> int:
    params = write_sampling_params(sampling)
    # A worker only holds a schema, which takes far less than a template's copies of it.
    size = budget.json_cost(json_bytes(params.pop("structured_outputs", None))) // 4
    return size + 2 * budget.json_cost(json_bytes(params))  # The router's copy, and the worker's.


def _require_logprobs(sampling: SamplingParams, call: Call) -> None:
    """Output is paid for as it comes, but what is sure to come need not be generated first."""
    runs_on = sampling.ignore_eos and not (call.stop or sampling.stop_token_ids)
    certain = sampling.min_tokens
    if runs_on and sampling.structured_outputs is None:
        certain = sampling.max_tokens or certain
    count = call.n * max(len(call.prompts), 1) * certain * ((sampling.logprobs or 0) + 1)
    budget.require(count * budget.LOGPROB_BYTES, "the reply, which takes less as a stream")


def _is_ids(prompt: Prompt) -> bool:
    return isinstance(prompt, Completion) and not isinstance(prompt.prompt, str)


def _prompt_text(prompt: Prompt, rendered: Rendered, tokenizer: ModelTokenizer) -> str:
    text = prompt.prompt if isinstance(prompt, Completion) else rendered.text
    if isinstance(text, str) and prompt.truncation is None:
        return text
    text = tokenizer.decode(rendered.token_ids)
    budget.spend(sys.getsizeof(text), "the text of the token IDs", "prompt")
    return text
