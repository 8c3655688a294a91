"""Takes a body through its route's own steps, and stops short of the engine."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Protocol, runtime_checkable

from fastapi import Request

from render_serve.api.offload import offload
from render_serve.api.routes.generate import plan_generation
from render_serve.api.service import Service, stated_date
from render_serve.dialects.registry import Dialect
from render_serve.dialects.training import write_mask
from render_serve.dialects.writing import write_warnings
from render_serve.pipeline.body import Body
from render_serve.pipeline.field_paths import locate_refusal
from render_serve.pipeline.model import ServedModel
from render_serve.pipeline.prepare import Prepared, PrepareOptions, prepare, prepare_call
from render_serve.protocol.conversation import Conversation, Json
from render_serve.protocol.engine import TokenRequest
from render_serve.protocol.errors import RenderError, ServeError
from render_serve.render import budget


@runtime_checkable
class Forecaster(Protocol):
    """A `TokenEngine` that can tell what it would do with a request, without doing it."""

    def forecast(self, request: TokenRequest) -> str | None:
        """Why it would go as text, if it would. Raises `ServeError` if it would be refused."""


@dataclasses.dataclass
class Rehearsal:
    options: PrepareOptions
    prepared: Prepared | None = None
    refusal: ServeError | None = None  # A prompt beside it is one that no model would see.
    as_text: str | None = None  # Why a router would pass on the body in place of these IDs.


def route_of(service: Service, dialect: Dialect) -> str:
    return dialect.path if service.engine else f"{dialect.path}/render"


async def rehearse(
    service: Service, request: Request, dialect: Dialect, body: Body, default: str | None
) -> Rehearsal:
    """Not through `Service.prepare`, which would count the request and claim its kept tokens."""
    generates = service.engine is not None
    options = PrepareOptions(
        purpose="generate" if generates else "render",
        limits=service.limits,
        date=stated_date(request),
        omit_media=service.role == "router",
        memory=service.memory,
    )
    result, model, before = Rehearsal(options), None, budget.spent()
    try:
        model = await service.select(request, body.json, strict=generates, default=default)
        assert isinstance(model, ServedModel)
        result.prepared = await _slowly(partial(prepare, model, dialect.path, body, options))
        if generates:
            result.as_text = await _admit(service, dialect, result.prepared)
    except ServeError as error:
        result.refusal = error
    # Among several models, an unknown name does not say whose tokens to show.
    if result.prepared is None and (model or not service.catalog.has_several):
        budget.refund_to(before)
        model = model or service.find(default)
        assert isinstance(model, ServedModel)
        lenient = options._replace(purpose="inspect")
        result.prepared = await _if_possible(partial(prepare, model, dialect.path, body, lenient))
    return result


async def _admit(service: Service, dialect: Dialect, prepared: Prepared) -> str | None:
    engine = service.engine
    generation = await plan_generation(service, dialect, prepared)
    try:
        first = generation.sequences[0][0]
        return engine.forecast(first) if isinstance(engine, Forecaster) else None
    except RenderError as error:
        raise locate_refusal(error, prepared.call) from None


async def _slowly(work: Callable[[], Prepared]) -> Prepared:
    return await offload(work, is_slow=True)


async def _if_possible(work: Callable[[], Prepared]) -> Prepared | None:
    try:
        return await _slowly(work)
    except RenderError:
        return None


def mask_fields(prepared: Prepared, options: PrepareOptions) -> Json:
    """The mask and the spans of this very prompt, or `mask_error`, which says why it has none.

    The body's own field would not do: it also drops the generation prompt after a last reply.
    """
    call, (rendered,) = prepared.call, prepared.rendered
    if rendered.assistant_tokens_mask is not None:
        return write_mask(rendered)
    if not isinstance(call.prompts[0], Conversation):
        return {"mask_error": "a completion has no messages"}
    call = dataclasses.replace(call, reply=call.reply._replace(return_assistant_tokens_mask=True))
    options = options._replace(purpose="inspect")
    try:
        (masked,) = prepare_call(prepared.model, prepared.body, call, options).rendered
        fields = write_mask(masked)
    except RenderError as error:
        return {"mask_error": error.message}
    if masked.token_ids != rendered.token_ids:  # The date, or the kept tokens, have just changed.
        return {"mask_error": "the prompt changed while it was inspected"}
    added = [notice for notice in masked.warnings if notice not in rendered.warnings]
    return {**fields, "mask_warnings": write_warnings(added)}
