"""What one process serves, and the first steps of every route that renders."""

import datetime
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, Protocol, cast

from fastapi import Request

from render_serve.api.bodies import read_body
from render_serve.api.metrics import observe_render
from render_serve.api.offload import in_thread, offload
from render_serve.api.server_options import ServerOptions
from render_serve.dialects.fields import Rules, quoted
from render_serve.dialects.registry import FREE_CACHE_PATH
from render_serve.dialects.tokens.writer import DATE_HEADER
from render_serve.pipeline.body import LARGE_BYTES, Body
from render_serve.pipeline.known_bodies import Recall
from render_serve.pipeline.model import ModelIdentity, ServedModel
from render_serve.pipeline.prepare import (
    Prepared,
    PrepareOptions,
    Purpose,
    prepare,
    prepare_call,
    read_request,
    recall_for,
)
from render_serve.protocol.call import Call
from render_serve.protocol.engine import TokenEngine
from render_serve.protocol.errors import NotFound, refuse
from render_serve.protocol.rendered import Rendered

_DATE_HEADER = DATE_HEADER.encode()


class RenderPool(Protocol):
    async def render(
        self, model: ServedModel, path: str, body: Body, call: Call, options: PrepareOptions
    ) -> Sequence[Rendered]:
        """The call's prompts from a render service. Empty: this process is to render them."""


@dataclass(frozen=True, kw_only=True)
class Service:
    role: Literal["renderer", "router", "worker"]
    options: ServerOptions
    models: Sequence[ModelIdentity]  # The first serves requests that name none.
    engine: TokenEngine | None = None  # None on the render service.
    render_pool: RenderPool | None = None

    @property
    def has_tokenizer(self) -> bool:
        return all(isinstance(model, ServedModel) for model in self.models)

    @functools.cached_property
    def limits(self) -> Rules:
        return Rules(self.options.max_messages, self.options.max_tools, self.options.max_n)

    def find(self, name: object, *, strict: bool = True) -> ModelIdentity:
        """Unless `strict`, any name will do: a gateway may render for an adapter's name."""
        for model in self.models:
            if name in model.names:
                return model
        if strict and name and isinstance(name, str):
            served = ", ".join(name for model in self.models for name in model.names)
            why = f"the model {quoted(name)} is not served here: use {served}"
            raise NotFound(why, param="model")
        return self.models[0]

    async def read(
        self, request: Request, *, strict: bool = False, recall: Recall | None = None
    ) -> tuple[ServedModel, Body]:
        body = await read_body(request, self.options, recall)
        model = self.find(body.json.get("model"), strict=strict)
        assert isinstance(model, ServedModel), "only a process with a tokenizer has such routes"
        return model, body

    async def read_turn(
        self, request: Request, path: str, purpose: Purpose
    ) -> tuple[ServedModel, Body]:
        strict = purpose == "generate" or path == FREE_CACHE_PATH
        # The body names its model, so the first one's cache holds the bodies of all.
        recall = recall_for(cast("ServedModel", self.models[0]), path)
        return await self.read(request, strict=strict, recall=recall)

    async def prepare(
        self,
        request: Request,
        path: str,
        purpose: Purpose,
        *,
        omit_media: bool = False,
        keep: bool = True,
        read: tuple[ServedModel, Body] | None = None,
    ) -> Prepared:
        """Without `keep`, the route calls `remember` once it has answered.

        `read` is the result of `read_turn`, from a route that needs the body if this raises.
        """
        model, body = read or await self.read_turn(request, path, purpose)
        options = PrepareOptions(purpose, self.limits, _date(request), omit_media)
        if self.render_pool is None:
            work = partial(prepare, model, path, body, options)
        else:
            call = await offload(lambda: read_request(model, path, body, options))
            given = await self.render_pool.render(model, path, body, call, options)
            work = partial(prepare_call, model, body, call, options, given)
        prepared = await offload(work, is_slow=len(body.raw) >= LARGE_BYTES)
        for rendered in prepared.rendered:
            observe_render(rendered)
        if keep:
            await remember(prepared)
        return prepared


async def remember(prepared: Prepared) -> None:
    if prepared.turn is None:
        return
    if len(prepared.body.raw) < LARGE_BYTES:
        prepared.keep()
    else:
        await in_thread(prepared.keep)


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
