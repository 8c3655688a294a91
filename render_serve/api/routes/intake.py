"""The first steps of every route that renders: read the body, the headers and the prompts."""

import datetime
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from starlette.requests import Request

from render_serve.api.bodies import Body, read_body
from render_serve.api.metrics import observe_render
from render_serve.api.offload import offload
from render_serve.api.prompts import RenderJob
from render_serve.api.service import Service, TextSide
from render_serve.protocol.call import Call
from render_serve.protocol.conversation import Json, Notice
from render_serve.protocol.errors import NotFound, RenderError
from render_serve.protocol.rendered import Rendered
from render_serve.render import budget
from render_serve.render.dialects.fields import Rules, quoted, refuse
from render_serve.render.dialects.render_reply import DATE_HEADER
from render_serve.render.dialects.sources import locate_error, locate_notices
from render_serve.render.dialects.trimming import cut_points, reply_room, trimmed
from render_serve.render.lengths import check_fits

_DATE_HEADER = DATE_HEADER.encode()


class Intake(NamedTuple):
    """What the routes of a process that has a tokenizer are built from."""

    service: Service
    text: TextSide
    rules: Rules

    async def read(
        self, request: Request, read: Callable[[Json, Rules], Call]
    ) -> tuple[Body, Call]:
        body = await read_body(request, self.service.options)
        return body, await offload(lambda: read(body.json, self.rules))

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
        """Errors and warnings name the fields of the caller's own body."""
        job = RenderJob(
            call=call,
            path=path,
            body=body.raw,
            date=_date(request),
            check_length=check_length,
            omit_media=omit_media,
        )
        context = self.text.renderer.max_model_len
        if call.trims_history and check_length and context is not None:
            results = [await self._render_to_fit(replace(job, check_length=False), context)]
        else:
            results = await self._render(job)
        for rendered in results:
            observe_render(rendered)
        return results

    async def _render(self, job: RenderJob) -> list[Rendered]:
        sources = job.call.sources
        try:
            results = await self.text.prompts.render(job)
        except RenderError as error:
            raise locate_error(error, sources) from None
        if not sources.messages:
            return results
        return [replace(r, warnings=locate_notices(r.warnings, sources)) for r in results]

    async def _render_to_fit(self, job: RenderJob, context: int) -> Rendered:
        """Bisects for the longest history that leaves room, or else takes the shortest."""
        before = budget.spent()
        (best,) = await self._render(job)
        total = len(best.ids)
        most, starts = context - reply_room(job.call, context), cut_points(job.call)
        while total > most and starts:
            budget.refund_to(before)
            middle = len(starts) // 2
            (tried,) = await self._render(replace(job, call=trimmed(job.call, starts[middle])))
            fits = len(tried.ids) <= most
            if fits or len(best.ids) > most:
                best = tried
            starts = starts[:middle] if fits else starts[middle + 1 :]
        check_fits(len(best.ids), context, "input")
        if (dropped := total - len(best.ids)) <= 0:
            return best
        why = f"left out the oldest turns, {dropped} of {total} tokens, to fit the context"
        return replace(best, warnings=(*best.warnings, Notice("truncated", why)))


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
