"""The routes that render and count, and generate nothing."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response

from render_serve.api.bodies import json_bytes
from render_serve.api.id_json import ReplyWriter, json_with_ids
from render_serve.api.offload import offload
from render_serve.api.routes.intake import Intake, all_warnings, header
from render_serve.protocol.conversation import Conversation, Json
from render_serve.render import budget, hurry
from render_serve.render.dialects.fields import quoted, refuse
from render_serve.render.dialects.plan import plan_sampling
from render_serve.render.dialects.render_reply import IDS_HEADER, write_render_reply
from render_serve.render.dialects.table import COMPLETIONS, Dialect
from render_serve.render.dialects.writers.base import new_id

_IDS_HEADER = IDS_HEADER.encode()
_REPLY_COPIES = 4  # On its way to the socket.


async def render(
    intake: Intake, writer: ReplyWriter, dialect: Dialect, request: Request
) -> Response:
    service, text = intake.service, intake.text
    body, call = await intake.read(request, dialect.read)
    form = header(request, _IDS_HEADER)
    if form not in (None, "base64"):
        refuse(IDS_HEADER, f"must be 'base64', not {quoted(form)}")
    results = await intake.render(request, dialect.path, body, call)
    name = dialect.id_prefix + call.request_id if call.request_id else new_id(dialect.id_prefix)

    def reply_to(i: int) -> Json:
        prompt, rendered = call.prompts[i], results[i]
        sampling, notices = plan_sampling(
            call, prompt, rendered.ids, text.renderer, text.replies, fill_context=True
        )
        is_chat = isinstance(prompt, Conversation)
        reply = write_render_reply(
            call,
            prompt,
            rendered,
            sampling,
            request_id=f"{name}-{i}" if len(results) > 1 else name,
            model=service.model_names[0],
            reasoning_ended=text.replies.reasoning_ended(rendered.ids) if is_chat else None,
            warnings=all_warnings(body, call, rendered) + notices,
            packed=form is not None,
        )
        if (transfer := body.json.get("kv_transfer_params")) and isinstance(transfer, dict):
            reply["kv_transfer_params"] = transfer
        return reply

    def batch() -> bytes:
        own = dict.fromkeys(("token_ids", "token_ids_b64", "prompt_text"))
        repeated = json_bytes(reply_to(0) | own)
        what = "the request's settings, repeated for each prompt"
        budget.spend(len(results) * len(repeated) * _REPLY_COPIES, what, "prompt")
        # Copied at once: orjson's result keeps the room that it reserved, many times its length.
        data = bytearray()
        for i in range(len(results)):
            hurry.expect(0)
            data += (b"," if i else b"[") + json_bytes(reply_to(i))
        data += b"]"
        return bytes(data)

    if len(results) > 1:
        data = await offload(batch)
    elif dialect is COMPLETIONS:
        data = b"[%b]" % await json_with_ids(await offload(lambda: reply_to(0)), "token_ids")
    else:
        data = await writer.write(await offload(lambda: reply_to(0)), results[0])
    # Freeing a long history takes 0.1 ms, so it waits until the reply is on its way.
    asyncio.get_running_loop().call_soon(id, (body, call, results))
    return Response(data, media_type="application/json")
