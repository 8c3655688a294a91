"""The routes that count, tokenize, detokenize and derender, and the one that frees cache."""

import functools

import numpy as np
from starlette.requests import Request
from starlette.responses import Response

from render_serve.api.bodies import json_response, read_body
from render_serve.api.id_json import json_with_ids
from render_serve.api.offload import offload
from render_serve.api.routes.intake import Intake, all_warnings, check_model
from render_serve.protocol.conversation import Json
from render_serve.protocol.engine import TokenEngine
from render_serve.render import budget
from render_serve.render.dialects.derender import Derender
from render_serve.render.dialects.fields import Fields
from render_serve.render.dialects.messages import read_anthropic
from render_serve.render.dialects.tokenize import read_detokenize, read_tokenize, read_truncate
from render_serve.render.dialects.writers.base import write_warnings

# Work that is done token by token leaves the event loop above a few thousand of them.
_INLINE_BYTES = 32 << 10


async def count_tokens(intake: Intake, request: Request) -> Response:
    body, call = await intake.read(request, read_anthropic)
    (rendered,) = await intake.render(
        request, request.scope["path"], body, call, check_length=False, omit_media=True
    )
    reply: Json = {"input_tokens": len(rendered.ids)}
    if warnings := all_warnings(body, call, rendered):
        reply["warnings"] = write_warnings(warnings)
    return json_response(reply)


async def tokenize(intake: Intake, request: Request) -> Response:
    renderer = intake.text.renderer
    body, call = await intake.read(request, read_tokenize)
    wants_pieces = Fields(body.json).flag("return_token_strs")
    (rendered,) = await intake.render(
        request, request.scope["path"], body, call, check_length=False
    )
    pieces = None
    if wants_pieces:
        budget.spend(
            len(rendered.ids) * budget.VALUE_BYTES, "the text of each token", "return_token_strs"
        )
        name = functools.cache(renderer.tokenizer.id_to_token)
        pieces = await offload(lambda: [name(i) for i in rendered.token_ids])
    reply = {
        "count": len(rendered.ids),
        "max_model_len": renderer.max_model_len,
        "tokens": rendered.ids,
        "token_strs": pieces,
        "fingerprint": rendered.fingerprint,
        "warnings": write_warnings(all_warnings(body, call, rendered)),
    }
    return Response(await json_with_ids(reply, "tokens"), media_type="application/json")


async def detokenize(intake: Intake, request: Request) -> Response:
    tokenizer = intake.text.renderer.tokenizer
    body = await read_body(request, intake.service.options)

    def decode() -> Response:
        ids, skip_special_tokens = read_detokenize(body.json, tokenizer.vocab_size)
        text = tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)
        return json_response({"prompt": text})

    return await offload(decode, is_slow=len(body.raw) >= _INLINE_BYTES)


async def derender(intake: Intake, chat: bool, request: Request) -> Response:
    service, text = intake.service, intake.text
    body = await read_body(request, service.options)

    def work() -> Response:
        job = Derender(body.json, text.renderer, text.replies, intake.rules, chat=chat)
        return json_response(job.run(service.model_names[0]))

    return await offload(work, is_slow=len(body.raw) >= _INLINE_BYTES)


async def truncate_cache(intake: Intake, engine: TokenEngine, request: Request) -> Response:
    body, call = await intake.read(request, read_truncate)
    check_model(intake.service, call.model)
    whole, *retained = await intake.render(
        request, request.scope["path"], body, call, check_length=False
    )
    keep = 0
    if retained:  # A template may end the last turn in its own way: only shared tokens count.
        keep = min(len(whole.ids), len(retained[0].ids))
        differences = np.flatnonzero(whole.ids[:keep] != retained[0].ids[:keep])
        keep = int(differences[0]) if len(differences) else keep
    await engine.truncate_cache(whole.ids, keep, call.prompts[0].cache_salt)
    return Response()
