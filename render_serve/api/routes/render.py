"""The routes that generate nothing: they render, count, detokenize, derender or free cache."""

import functools

import numpy as np
from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from render_serve.api.bodies import json_response
from render_serve.api.exchange import JsonReply
from render_serve.api.metrics import observe_output
from render_serve.api.offload import client, offload
from render_serve.api.service import Service, header, remember
from render_serve.dialects.fields import Fields, quoted
from render_serve.dialects.registry import (
    COMPLETIONS,
    FREE_CACHE_PATH,
    MESSAGES,
    TOKENIZE_PATH,
    Dialect,
)
from render_serve.dialects.tokens.images import write_features
from render_serve.dialects.tokens.reader import read_detokenize
from render_serve.dialects.tokens.writer import IDS_HEADER, json_with_ids, write_render_reply
from render_serve.dialects.training import write_mask
from render_serve.dialects.writing import Reply, json_bytes, new_id, write_warnings
from render_serve.pipeline.derender import Derender
from render_serve.pipeline.prepare import Prepared
from render_serve.protocol.conversation import Conversation, Json
from render_serve.protocol.engine import TokenEngine
from render_serve.protocol.errors import refuse
from render_serve.render import budget, deadline, turns

_IDS_HEADER = IDS_HEADER.encode()
_NAME_A_MODEL = ("chat_request", "completion_request", "generate_response", "generate_chunk")
_REPLY_COPIES = 4  # On its way to the socket.
# Work that is done token by token leaves the event loop above a few thousand of them.
_INLINE_BYTES = 32 << 10


class _RenderReply(JsonReply):
    """Keeping a long history, or freeing it, can wait until the reply is on its way."""

    def __init__(self, parts: list[bytes], prepared: Prepared) -> None:
        super().__init__(*parts)
        self._prepared = prepared

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await super().__call__(scope, receive, send)
        client.set(None)  # It may leave now.
        await remember(self._prepared)


async def render(service: Service, dialect: Dialect, request: Request) -> Response:
    prepared = await service.prepare(request, dialect.path, "render", keep=False)
    if (form := header(request, _IDS_HEADER)) not in (None, "base64"):
        refuse(IDS_HEADER, f"must be 'base64', not {quoted(form or '')}")
    model, call, results = prepared.model, prepared.call, prepared.rendered
    name = dialect.id_prefix + call.request_id if call.request_id else new_id(dialect.id_prefix)

    def reply_to(i: int) -> Json:
        prompt, rendered, sampling = call.prompts[i], results[i], prepared.sampling[i]
        reply: Json = {
            "request_id": f"{name}-{i}" if len(results) > 1 else name,
            "model": model.names[0],
        }
        reply |= write_render_reply(call, prompt, rendered, sampling, packed=form is not None)
        if (context := model.renderer.max_model_len) is not None:  # As vLLM fills it in.
            reply["sampling_params"].setdefault("max_tokens", context - len(rendered.ids))
        if rendered.images and (processor := model.renderer.image_processor):
            reply["features"] = write_features(rendered.images, rendered.ids, processor.modality)
        is_chat = isinstance(prompt, Conversation)
        reply["reasoning_ended"] = model.replies.reasoning_ended(rendered.ids) if is_chat else None
        reply["warnings"] = write_warnings(prepared.warnings(rendered))
        if (transfer := prepared.body.json.get("kv_transfer_params")) and type(transfer) is dict:
            reply["kv_transfer_params"] = transfer
        return reply

    def batch() -> list[bytes]:
        if len(results) > 1:
            own = dict.fromkeys(("token_ids", "token_ids_b64", "prompt_text"))
            size = len(results) * len(json_bytes(reply_to(0) | own)) * _REPLY_COPIES
            budget.spend(size, "the request's settings, repeated for each prompt", "prompt")
        # Copied at once: orjson's result keeps the room that it reserved, many times its length.
        data = bytearray()
        for i, rendered in enumerate(results):
            deadline.expect(0)
            data += b"," if i else b"["
            data += b"".join(json_with_ids(reply_to(i), "token_ids", rendered.segments))
        data += b"]"
        return [bytes(data)]

    def single() -> list[bytes]:
        return json_with_ids(reply_to(0), "token_ids", results[0].segments)

    write = (
        batch if dialect is COMPLETIONS else functools.partial(turns.within, prepared.turn, single)
    )
    parts = await offload(write) if len(results) > 1 or budget.is_large() else write()
    return _RenderReply(parts, prepared)


async def count_tokens(service: Service, request: Request) -> Response:
    prepared = await service.prepare(request, MESSAGES.path, "count", omit_media=True)
    reply: Json = {"input_tokens": prepared.prompt_tokens, **write_mask(prepared.rendered[0])}
    if warnings := prepared.warnings(*prepared.rendered):
        reply["warnings"] = write_warnings(warnings)
    return json_response(reply)


async def tokenize(service: Service, request: Request) -> Response:
    prepared = await service.prepare(request, TOKENIZE_PATH, "count")
    (rendered,), renderer = prepared.rendered, prepared.model.renderer
    name = functools.cache(renderer.tokenizer.id_to_token)
    if wants_pieces := Fields(prepared.body.json).flag("return_token_strs"):
        size = len(rendered.ids) * budget.VALUE_BYTES
        budget.spend(size, "the text of each token", "return_token_strs")

    def write() -> list[bytes]:
        reply = {
            "count": len(rendered.ids),
            "max_model_len": renderer.max_model_len,
            "tokens": rendered.ids,
            "token_strs": [name(i) for i in rendered.token_ids] if wants_pieces else None,
            "fingerprint": rendered.fingerprint,
            "warnings": write_warnings(prepared.warnings(rendered)),
            **write_mask(rendered),
        }
        return json_with_ids(reply, "tokens", rendered.segments)

    return JsonReply(*await offload(write))


async def detokenize(service: Service, request: Request) -> Response:
    model, body = await service.read(request)

    def decode() -> Response:
        tokenizer = model.renderer.tokenizer
        ids, skip = read_detokenize(body.json, tokenizer.vocab_size)
        return json_response({"prompt": tokenizer.decode(ids, skip_special_tokens=skip)})

    return await offload(decode, is_slow=len(body.raw) >= _INLINE_BYTES)


async def derender(service: Service, chat: bool, request: Request) -> Response:
    model, body = await service.read(request, _NAME_A_MODEL)

    def work() -> tuple[Response, Reply]:
        written, reply = Derender(model, body.json, service.limits, chat=chat).run()
        return json_response(written), reply

    response, reply = await offload(work, is_slow=len(body.raw) >= _INLINE_BYTES)
    observe_output(reply.output_warnings.values())
    return response


async def free_cache(service: Service, engine: TokenEngine, request: Request) -> Response:
    prepared = await service.prepare(request, FREE_CACHE_PATH, "count")
    whole, *retained = (rendered.ids for rendered in prepared.rendered)
    keep, images = 0, prepared.rendered[0].images
    if retained:  # A template may end the last turn in its own way: only shared tokens count.
        keep = min(len(whole), len(retained[0]))
        differences = np.flatnonzero(whole[:keep] != retained[0][:keep])
        keep = int(differences[0]) if len(differences) else keep
        pairs = zip(images, prepared.rendered[1].images, strict=False)
        keep = min([keep, *(a.start for a, b in pairs if a.file.digest != b.file.digest)])
    salt = prepared.call.prompts[0].cache_salt
    await engine.truncate_cache(whole, keep, salt, prepared.model.names[0], images)
    return Response()
