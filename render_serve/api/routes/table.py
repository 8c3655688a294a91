"""Which dialect routes a process gets."""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from render_serve.api.bodies import json_response
from render_serve.api.direct import DirectRoute
from render_serve.api.errors import error_body
from render_serve.api.id_json import ReplyWriter
from render_serve.api.routes import generating, rendering, tokens
from render_serve.api.routes.intake import Intake, service_rules
from render_serve.api.service import Service
from render_serve.protocol.wire import requests
from render_serve.protocol.wire import tokens as token_bodies
from render_serve.render.dialects.generate import GENERATE_PATH
from render_serve.render.dialects.messages import ThreadRefusal
from render_serve.render.dialects.table import CHAT, COMPLETIONS, MESSAGES, RESPONSES

_DIALECTS = (
    (CHAT, requests.ChatRequest, "an OpenAI chat"),
    (COMPLETIONS, requests.CompletionRequest, "an OpenAI completion"),
    (RESPONSES, requests.ResponsesRequest, "an OpenAI Responses"),
    (MESSAGES, requests.MessagesRequest, "an Anthropic Messages"),
)
_ERRORS = {"description": "An error, in the shape of the dialect that was called."}


def dialect_routes(service: Service) -> list[APIRouter]:
    routes = APIRouter(route_class=DirectRoute)
    add = partial(_add, routes)
    engine, rules = service.engine, service_rules(service)
    if engine is not None:
        handler = partial(generating.generate_from_ids, service, engine, rules)
        add(GENERATE_PATH, handler, token_bodies.GenerateRequest, "Generate from token IDs")
    if service.text is None:
        return [routes]
    intake = Intake(service, service.text, rules)
    writer = ReplyWriter(service.text.renderer.options)
    for dialect, body, name in _DIALECTS:
        if engine is not None:
            handler = partial(generating.generate, intake, engine, dialect)
            add(dialect.path, handler, body, f"Answer {name} request")
        reply = token_bodies.RenderReply
        add(
            f"{dialect.path}/render",
            partial(rendering.render, intake, writer, dialect),
            body,
            f"Render {name} request to token IDs",
            list[reply] if dialect is COMPLETIONS else reply,  # type: ignore[valid-type]
        )
    add(
        f"{MESSAGES.path}/count_tokens",
        partial(tokens.count_tokens, intake),
        requests.MessagesRequest,
        "Count the tokens of an Anthropic Messages request",
    )
    add("/tokenize", partial(tokens.tokenize, intake), requests.TokenizeRequest, "Tokenize")
    handler = partial(tokens.detokenize, intake)
    add("/detokenize", handler, token_bodies.DetokenizeRequest, "Detokenize")
    add(
        f"{CHAT.path}/derender",
        partial(tokens.derender, intake, True),
        token_bodies.ChatDerenderRequest,
        "Turn generated token IDs into a chat completion",
    )
    add(
        f"{COMPLETIONS.path}/derender",
        partial(tokens.derender, intake, False),
        token_bodies.CompletionDerenderRequest,
        "Turn generated token IDs into a completion",
    )
    if engine is not None:
        add(
            "/_resource_governor/truncate",
            partial(tokens.truncate_cache, intake, engine),
            requests.TruncateRequest,
            "Free the cached blocks of a conversation past the part to retain",
        )
    return [routes]


def _add(
    routes: APIRouter,
    path: str,
    handler: Callable[[Request], Awaitable[Response]],
    body: type[BaseModel],
    summary: str,
    reply: Any = None,
) -> None:
    async def endpoint(request: Request) -> Response:
        try:
            return await handler(request)
        except ThreadRefusal as refusal:
            answer = error_body(path, refusal)
            answer["error"]["details"] = {"error_code": refusal.error_code}
            return json_response(answer, refusal.status)

    parameter = inspect.Parameter("body", inspect.Parameter.KEYWORD_ONLY, annotation=body)
    endpoint.__signature__ = inspect.Signature([parameter])  # type: ignore[attr-defined]
    routes.add_api_route(
        path,
        endpoint,
        methods=["POST"],
        summary=summary,
        operation_id=path.strip("/_").replace("/", "_"),
        response_model=reply,
        responses={"default": _ERRORS},
    )
