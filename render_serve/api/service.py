"""What one process serves, and the first steps of every route that renders."""

import datetime
import functools
import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, Protocol
from urllib.parse import unquote

from fastapi import Request

from render_serve.api.bodies import parse_received, read_body, receive_body
from render_serve.api.catalog import Catalog, as_adapter
from render_serve.api.eager import own_task
from render_serve.api.metrics import observe_render
from render_serve.api.offload import in_thread, offload
from render_serve.api.server_options import ServerOptions
from render_serve.api.shares import Shares
from render_serve.api.timeline import current_timeline
from render_serve.dialects.fields import Rules, quoted
from render_serve.dialects.registry import FREE_CACHE_PATH
from render_serve.dialects.tokens.writer import DATE_HEADER, MODEL_HEADER
from render_serve.pipeline.body import LARGE_BYTES, Body
from render_serve.pipeline.kept_tokens import TokenMemory
from render_serve.pipeline.known_bodies import model_names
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
from render_serve.protocol.conversation import Conversation, Json
from render_serve.protocol.engine import TokenEngine
from render_serve.protocol.errors import NotFound, refuse
from render_serve.protocol.rendered import Rendered
from render_serve.protocol.rollout import RolloutSink
from render_serve.render import budget

_DATE_HEADER, _MODEL_HEADER = DATE_HEADER.encode(), MODEL_HEADER.encode()
# llama.cpp's and TensorRT-LLM's fields for adapters, whose numbers hold on one worker only.
_BY_NUMBER = ("lora", "lora_request")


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
    refresh_models: Callable[[], Awaitable[None]] | None = None  # Brings `models` up to date.
    memory: TokenMemory | None = None
    recorder: RolloutSink | None = None

    @property
    def has_tokenizer(self) -> bool:
        return all(isinstance(model, ServedModel) for model in self.models)

    @functools.cached_property
    def limits(self) -> Rules:
        return Rules(self.options.max_messages, self.options.max_tools, self.options.max_n)

    @functools.cached_property
    def catalog(self) -> Catalog:
        return Catalog(self.models)

    @functools.cached_property
    def shares(self) -> Shares:
        return Shares(self.options.max_requests, len(self.catalog.bases))

    def find(self, name: object, *, strict: bool = True, adapter: object = None) -> ModelIdentity:
        """Unless `strict`, a lone model takes any name: a gateway may render for an adapter's."""
        strict = strict or self.catalog.has_several
        if not isinstance(name, str | None) and self.catalog.has_several:
            refuse("model", "must be a string")
        if not isinstance(adapter, str | None):
            refuse("lora_path", "must be the name of one adapter")
        return self.catalog.select(
            name if isinstance(name, str) else None,
            adapter,
            any_name=not strict,
            any_adapter=not strict or self.engine is None,  # Only workers show which there are.
        )

    async def select(
        self, request: Request, fields: Json, *, strict: bool = False, default: object = None
    ) -> ModelIdentity:
        """The model of a body. `default` stands in for its `model`."""
        name, adapter = fields.get("model"), fields.get("lora_path")
        name = default if name in (None, "") else name
        if stated := self._stated_base(request):
            if base := self.catalog.get(stated):
                model, suffix = self.catalog.split(name) if isinstance(name, str) else (None, None)
                own = adapter or (suffix if model is base else None) or name
                return as_adapter(base, own) if own and isinstance(own, str) else base
            if not name and self.catalog.has_several:
                self.catalog.refuse(stated, MODEL_HEADER)
        for key in _BY_NUMBER if strict else ():
            if fields.get(key):
                refuse(key, "is not supported: name one adapter in model")
        try:
            return self.find(name, strict=strict, adapter=adapter)
        except NotFound:
            if self.refresh_models is None:
                raise
        await own_task()
        await self.refresh_models()
        return self.find(name, strict=strict, adapter=adapter)

    def _stated_base(self, request: Request) -> str | None:
        stated = header(request, _MODEL_HEADER) if self.engine is None else None
        return stated and unquote(stated)

    async def read(self, request: Request, within: Sequence[str] = ()) -> tuple[ServedModel, Body]:
        """A body that names no model goes by the first of the objects at `within` that does."""
        body = await read_body(request, self.options)
        inner = (value for key in within if isinstance(value := body.json.get(key), dict))
        default = next(filter(None, (value.get("model") for value in inner)), None)
        return _served(await self.select(request, body.json, default=default)), body

    async def read_turn(
        self, request: Request, path: str, purpose: Purpose, default: str | None = None
    ) -> tuple[ServedModel, Body]:
        strict = purpose == "generate" or path == FREE_CACHE_PATH
        raw = await receive_body(request, self.options)
        guess = _served(self._guess(request, raw, default))
        body = await parse_received(raw, self.options, recall_for(guess, path))
        model = _served(await self.select(request, body.json, strict=strict, default=default))
        if model.renderer.beginnings is not guess.renderer.beginnings:
            # It holds another model's objects, which a plug-in might change.
            body = await parse_received(raw, self.options, recall_for(model, path))
        return model, body

    def _guess(self, request: Request, raw: bytes, default: str | None) -> ModelIdentity:
        if self.catalog.has_several:
            for name in itertools.chain([self._stated_base(request)], model_names(raw), [default]):
                if name and (model := self.catalog.split(name)[0]):
                    return model
        return self.models[0]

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
        timeline = current_timeline()
        timeline.model, rendering = model.names[0], timeline.begin("render")
        date, outlines = stated_date(request), purpose == "generate" and self.role == "router"
        options = PrepareOptions(purpose, self.limits, date, omit_media, self.memory, outlines)
        work = partial(prepare, model, path, body, options)
        if self.render_pool is not None:
            call = await offload(lambda: read_request(model, path, body, options))
            if self.memory is None or not _has_replies(call):  # Only this process has the memory.
                given = await self.render_pool.render(model, path, body, call, options)
                work = partial(prepare_call, model, body, call, options, given)
        before = budget.spent()
        while True:
            prepared = await offload(work, is_slow=len(body.raw) >= LARGE_BYTES)
            if prepared.lookup is None or purpose != "generate" or prepared.lookup.claim():
                break
            budget.refund_to(before)
        rendering.finish()
        timeline.prompt_tokens = prepared.prompt_tokens
        for rendered in prepared.rendered:
            observe_render(rendered)
        if keep:
            await remember(prepared)
        return prepared


def _served(model: ModelIdentity) -> ServedModel:
    assert isinstance(model, ServedModel), "only a process with a tokenizer has such routes"
    return model


def _has_replies(call: Call) -> bool:
    chats = (prompt for prompt in call.prompts if isinstance(prompt, Conversation))
    return any(message.role == "assistant" for chat in chats for message in chat.messages)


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


def stated_date(request: Request) -> datetime.date | None:
    text = header(request, _DATE_HEADER)
    if text is None:
        return None
    try:
        return datetime.date.fromisoformat(text)
    except ValueError:
        refuse(DATE_HEADER, f"must be a date such as 2026-01-31, not {quoted(text)}")
