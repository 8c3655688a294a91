"""The first steps of every route that renders: read the body, the headers and the prompts."""

import datetime
from typing import NamedTuple

from starlette.requests import Request

from render_serve.api.bodies import Body
from render_serve.api.metrics import observe_render
from render_serve.api.prompts import RenderJob
from render_serve.api.service import Service, TextSide
from render_serve.protocol.call import Call
from render_serve.protocol.conversation import Notice
from render_serve.protocol.errors import NotFound
from render_serve.protocol.rendered import Rendered
from render_serve.render.dialects.fields import Rules, quoted, refuse
from render_serve.render.dialects.render_reply import DATE_HEADER

_DATE_HEADER = DATE_HEADER.encode()


class Intake(NamedTuple):
    """What the routes of a process that has a tokenizer are built from."""

    service: Service
    text: TextSide
    rules: Rules

    async def render(
        self,
        request: Request,
        path: str,
        body: Body,
        call: Call,
        *,
        check_length: bool = True,
        omit_media: bool = False,
    ) -> list[Rendered]:
        job = RenderJob(
            call=call,
            path=path,
            body=body.raw,
            date=_date(request),
            check_length=check_length,
            omit_media=omit_media,
        )
        results = await self.text.prompts.render(job)
        for rendered in results:
            observe_render(rendered)
        return results


def service_rules(service: Service) -> Rules:
    options, text = service.options, service.text
    match_vllm = text is not None and text.renderer.options.match == "vllm"
    return Rules(options.max_messages, options.max_tools, options.max_n, match_vllm)


def all_warnings(body: Body, call: Call, *results: Rendered) -> list[Notice]:
    return [*body.warnings, *call.warnings, *(w for result in results for w in result.warnings)]


def check_model(service: Service, model: str | None) -> None:
    if model and model not in service.model_names:
        served = ", ".join(service.model_names)
        raise NotFound(f"the model {quoted(model)} is not served here: use {served}", param="model")


def header(request: Request, name: bytes) -> str | None:
    for key, value in request.scope["headers"]:
        if key == name:
            return str(value, "latin-1")
    return None


def _date(request: Request) -> datetime.date | None:
    text = header(request, _DATE_HEADER)
    if text is None:
        return None
    try:
        return datetime.date.fromisoformat(text)
    except ValueError:
        refuse(DATE_HEADER, f"must be a date such as 2026-01-31, not {quoted(text)}")
