"""The routes that generate: from a dialect's request, or from token IDs."""

import dataclasses
import secrets
import sys
import time
from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from render_serve.api.bodies import Body, json_bytes, read_body
from render_serve.api.context import current_trace
from render_serve.api.offload import offload
from render_serve.api.routes.generation import Generation, Planned
from render_serve.api.routes.intake import Intake, all_warnings, check_model
from render_serve.api.service import Service
from render_serve.protocol.call import Call
from render_serve.protocol.conversation import Completion, Conversation, Prompt
from render_serve.protocol.engine import Origin, TokenEngine, TokenRequest
from render_serve.protocol.errors import RenderError
from render_serve.protocol.rendered import Feature, Rendered
from render_serve.protocol.reply import Usage
from render_serve.protocol.sampling import SamplingParams
from render_serve.render import budget
from render_serve.render.dialects.fields import Rules, check_count, refuse
from render_serve.render.dialects.generate import read_generate
from render_serve.render.dialects.logprobs import TokenNames
from render_serve.render.dialects.plan import nth_sampling, plan_sampling, read_options
from render_serve.render.dialects.sampling import refuse_foreign_sampling, write_sampling_params
from render_serve.render.dialects.sequence import SequenceReader
from render_serve.render.dialects.sources import locate_refusal
from render_serve.render.dialects.table import Dialect
from render_serve.render.dialects.writers.base import Reply, Writer, new_id
from render_serve.render.dialects.writers.generate import GenerateWriter
from render_serve.render.output.reader import ReadOptions
from render_serve.render.output.reply_format import ReplyFormat
from render_serve.render.tokenizer import ModelTokenizer

_SEQUENCES = "the prompt, its logprobs and the sampling settings, repeated for each sequence"


async def generate(
    intake: Intake, engine: TokenEngine, dialect: Dialect, request: Request
) -> Response:
    started = time.perf_counter()
    service = intake.service
    body, call = await intake.read(request, dialect.read)
    check_model(service, call.model)
    call.warnings = [*call.warnings, *refuse_foreign_sampling(call.foreign_sampling)]
    check_count("prompt", len(call.prompts) * call.n, intake.rules.max_n, "--max-n")
    is_router = service.role == "router"
    results = await intake.render(request, dialect.path, body, call, omit_media=is_router)
    if not is_router and any(Feature.MEDIA in rendered.features for rendered in results):
        raise RenderError("the request holds media, which this worker cannot read")
    sequences, writer = await offload(lambda: _plan(intake, dialect, body, call, results))
    locate = partial(locate_refusal, call=call)
    return Generation(engine, sequences, writer, stream=call.stream, started=started, locate=locate)


def _plan(
    intake: Intake, dialect: Dialect, body: Body, call: Call, results: list[Rendered]
) -> tuple[list[Planned], Writer]:
    service, text = intake.service, intake.text
    warnings = all_warnings(body, call, *results)
    reply = Reply(
        id=dialect.id_prefix + call.request_id if call.request_id else new_id(dialect.id_prefix),
        model=service.model_names[0],
        created=int(time.time()),
        call=call,
        names=TokenNames(text.replies.token_bytes, call.reply.tokens_as_ids),
        usage=Usage(sum(len(result.ids) - result.uncounted_tokens for result in results)),
        request=body.json,
        prompt_ids=[rendered.ids for rendered in results],
        warnings=warnings,
    )
    if call.reply.echo or call.reply.return_prompt_text:
        reply.prompt_texts = [
            _prompt_text(prompt, rendered, text.renderer.tokenizer)
            for prompt, rendered in zip(call.prompts, results, strict=True)
        ]
    origin = None if any(map(_is_ids, call.prompts)) else _origin(dialect.path, body.raw, results)
    sequences: list[Planned] = []
    for prompt, rendered in zip(call.prompts, results, strict=True):
        sampling, notices = plan_sampling(call, prompt, rendered.ids, text.renderer, text.replies)
        warnings += notices
        if isinstance(prompt, Conversation):
            warnings += text.replies.warnings(prompt)
        template = TokenRequest(
            request_id=reply.id,
            token_ids=rendered.ids,
            sampling=sampling,
            fingerprint=None if _is_ids(prompt) else rendered.fingerprint,
            cache_salt=prompt.cache_salt,
            priority=call.priority,
            origin=origin,
        )
        _add_sequences(sequences, template, reply, text.replies, read_options(call, prompt))
    return sequences, dialect.writer(reply)


async def generate_from_ids(
    service: Service, engine: TokenEngine, rules: Rules, request: Request
) -> Response:
    started = time.perf_counter()
    body = await read_body(request, service.options)
    sequences, writer = await offload(lambda: _plan_from_ids(service, rules, body))
    stream = writer.reply.call.stream
    return Generation(engine, sequences, writer, stream=stream, started=started, reports_abort=True)


def _plan_from_ids(service: Service, rules: Rules, body: Body) -> tuple[list[Planned], Writer]:
    asked = read_generate(body.json, rules)
    call, template, mode = asked.call, asked.request, asked.output_mode
    check_model(service, call.model)
    replies = None
    if service.text is not None:
        replies = service.text.replies
    elif call.stop or mode != "tokens":
        param = "sampling_params.stop" if call.stop else "output_mode"
        refuse(param, "needs a tokenizer, and this worker runs on token IDs alone")
    options = None
    if call.stop or mode != "tokens":
        options = dataclasses.replace(
            read_options(call, None),
            parse=mode == "derender",
            tools=asked.tools,
            tool_choice=asked.tool_choice,
        )
    reply = Reply(
        id=template.request_id,
        model=service.model_names[0],
        created=int(time.time()),
        call=call,
        names=TokenNames(replies.token_bytes if replies else lambda _: b""),
        usage=Usage(len(template.token_ids)),
        prompt_ids=[template.token_ids],
        warnings=all_warnings(body, call),
    )
    sequences: list[Planned] = []
    _add_sequences(sequences, template, reply, replies, options)
    return sequences, GenerateWriter(reply, mode)


def _add_sequences(
    sequences: list[Planned],
    template: TokenRequest,
    reply: Reply,
    replies: ReplyFormat | None,
    options: ReadOptions | None,
) -> None:
    """Appends the `n` sequences of one prompt."""
    call = reply.call
    budget.spend(call.n * _sequence_cost(template, reply, options), _SEQUENCES)
    if not call.stream and template.sampling.logprobs is not None:
        _require_logprobs(template.sampling, call)
    for i in range(call.n):
        origin = template.origin
        if sequences and origin is not None:
            origin = dataclasses.replace(origin, relayable=False)
        request = dataclasses.replace(
            template,
            # The caller's own ID need not be unique: one render reply may be posted twice.
            request_id=f"{template.request_id[:300]}-{secrets.token_hex(4)}",
            sampling=nth_sampling(template.sampling, i),
            origin=origin,
            trace_headers=current_trace(),
        )
        reader = SequenceReader(
            len(sequences),
            replies.reader(template.token_ids, options) if replies and options else None,
            call.reply,
            reply.usage,
            stop_token_ids=call.sampling.get("stop_token_ids", ()),
            counts_cache=i == 0,
        )
        sequences.append(Planned(request, reader))


def _sequence_cost(request: TokenRequest, reply: Reply, options: ReadOptions | None) -> int:
    """Each sequence goes to a worker as a request of its own, and has its own part of the reply."""
    call, sampling, length = reply.call, request.sampling, len(request.token_ids)
    size = length * budget.TOKEN_BYTES + len(options.tools if options else ()) * budget.VALUE_BYTES
    if call.n > 1 or len(call.prompts) > 1:
        params = write_sampling_params(sampling)
        # A worker only holds a schema, which takes far less than a template's copies of it.
        size += budget.json_cost(json_bytes(params.pop("structured_outputs", None))) // 4
        size += 2 * budget.json_cost(json_bytes(params))  # The router's copy, and the worker's.
    if sampling.prompt_logprobs is not None:
        size += length * (sampling.prompt_logprobs + 1) * budget.LOGPROB_BYTES
    if call.reply.echo:
        size += sum(map(len, reply.prompt_texts)) * budget.CHAR_BYTES // len(reply.prompt_ids)
    return size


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


def _origin(path: str, body: bytes, results: list[Rendered]) -> Origin:
    features = frozenset[Feature]().union(*(rendered.features for rendered in results))
    return Origin(
        path=path,
        body=body,
        date=results[0].date,
        features=features,
        escaped=any(rendered.escaped for rendered in results),
        exact=Feature.MEDIA not in features,
    )


def _prompt_text(prompt: Prompt, rendered: Rendered, tokenizer: ModelTokenizer) -> str:
    text = prompt.prompt if isinstance(prompt, Completion) else rendered.text
    if isinstance(text, str) and prompt.truncation is None:
        return text
    text = tokenizer.decode(rendered.token_ids)
    budget.spend(sys.getsizeof(text), "the text of the token IDs", "prompt")
    return text
