"""Which dialect routes a process gets."""

from fastapi import APIRouter, Request, Response

from render_serve.api.bodies import json_response, read_body
from render_serve.api.prompts import RenderJob
from render_serve.api.service import Service
from render_serve.render.dialects.chat import read_chat


def dialect_routes(service: Service) -> list[APIRouter]:
    routes = APIRouter()
    if (text := service.text) is not None:

        @routes.post("/v1/chat/completions/render")
        async def render_chat(request: Request) -> Response:
            body = await read_body(request, service.options)
            job = RenderJob(call=read_chat(body.json), path="/v1/chat/completions", body=body.raw)
            (rendered,) = await text.prompts.render(job)
            return json_response({"token_ids": rendered.ids, "fingerprint": rendered.fingerprint})

    return [routes]
