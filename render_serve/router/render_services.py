"""Takes prompts from a pool of render services. Failing that, the router renders them itself."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple
from urllib.parse import quote

import orjson
from xxhash import xxh3_64_intdigest

from render_serve.api.logs import current_trace
from render_serve.api.timeline import Visit, current_timeline
from render_serve.backends.client import Transport, WorkerFault
from render_serve.dialects.tokens.writer import (
    DATE_HEADER,
    IDS_HEADER,
    MODEL_HEADER,
    read_render_reply,
)
from render_serve.pipeline.body import Body
from render_serve.pipeline.model import ServedModel
from render_serve.pipeline.prepare import PrepareOptions
from render_serve.protocol.call import Call
from render_serve.protocol.conversation import Completion, Prompt
from render_serve.protocol.rendered import Rendered
from render_serve.render import budget
from render_serve.render.images.reading import inline_images
from render_serve.render.renderer import utc_today
from render_serve.router import metrics

log = logging.getLogger(__name__)

_REST_S = 5.0  # How long a service is left alone after it failed.
_KEY_CHARS = 2048


class _Use(NamedTuple):
    """A service that lacks one model may be good for another."""

    url: str
    model: str


def conversation_key(prompt: Prompt) -> int:
    """The same for every turn of a conversation: it stands for the first thing the user said."""
    if isinstance(prompt, Completion):
        opening = str(prompt.prompt[:_KEY_CHARS])
    else:
        opening = str(next((m.content for m in prompt.messages if m.role == "user"), ""))
    return xxh3_64_intdigest(opening.encode("utf-8", "surrogatepass"))


@dataclasses.dataclass
class RenderServices:
    urls: Sequence[str]
    transport: Transport
    clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        self._resting: dict[_Use, tuple[float, str]] = {}  # Until when, and why.

    async def render(
        self, model: ServedModel, path: str, body: Body, call: Call, options: PrepareOptions
    ) -> Sequence[Rendered]:
        if options.purpose not in ("generate", "render") or not _suits(model, call):
            return ()
        now, key = self.clock(), conversation_key(call.prompts[0])
        uses = (_Use(url, model.base) for url in self.urls)
        awake = [use for use in uses if self._resting.get(use, (now,))[0] <= now]
        result, rendered = "unavailable", list[Rendered]()
        if awake:
            # Rendezvous hashing: when a service goes, only its own conversations move.
            use = max(awake, key=lambda use: xxh3_64_intdigest(use.url.encode(), key))
            if use in self._resting:  # One request finds out, as it may wait out a timeout.
                self._rest(use, self._resting[use][1])
            date = (options.date or utc_today()).isoformat()
            # The service knows no adapters, and may know the model by another alias.
            headers = {DATE_HEADER: date, MODEL_HEADER: quote(model.base)}
            timeline = current_timeline()
            rendering = timeline.stages[-1] if timeline.stages else None
            visit = timeline.visit("render service", use.url, parent=rendering)
            result, rendered = await self._ask(use, visit, path, body, len(call.prompts), headers)
            if result == "ok":
                result = self._verdict(use, model, rendered)
            if result in ("ok", "refused"):
                self._resting.pop(use, None)
            else:
                visit.failure = result
            visit.finish()
        metrics.REMOTE_RENDERS.labels(result).inc()
        return rendered if result == "ok" else ()

    async def _ask(
        self, use: _Use, visit: Visit, path: str, body: Body, count: int, headers: dict[str, str]
    ) -> tuple[str, list[Rendered]]:
        headers = {**current_trace(), **visit.headers, **headers, IDS_HEADER: "base64"}
        url = f"{use.url}{path}/render"
        try:
            status, data = await self.transport.fetch(url, body.raw, headers)
            visit.status = status
            if status in (400, 413):  # Limits may differ, and it is the router's that count.
                return "refused", []
            if status != 200:
                raise WorkerFault("failed", "", status)
            if count > 1 and budget.json_cost(data) > budget.left():
                return "refused", []  # It repeats the settings for each prompt.
            reply = orjson.loads(data)
            items = reply if isinstance(reply, list) else [reply]
            if len(items) != count or not all(type(i) is dict for i in items):
                raise ValueError("it has the wrong shape")
            return "ok", [_without_context(read_render_reply(item)) for item in items]
        except (WorkerFault, ValueError) as error:
            why = error.summary if isinstance(error, WorkerFault) else f"a bad reply: {error}"
            self._rest(use, why)
            return "failed", []

    def _verdict(self, use: _Use, model: ServedModel, rendered: Sequence[Rendered]) -> str:
        digests, limit = {item.fingerprint for item in rendered}, model.renderer.max_model_len
        if None in digests or (limit and any(len(item.ids) >= limit for item in rendered)):
            return "refused"
        if not all(model.manifest.accepts(digest or "") for digest in digests):
            metrics.MISMATCHES.labels("render_service").inc()
            self._rest(use, "it has another fingerprint; `render-serve diff` shows how")
            return "mismatch"
        return "ok"

    def _rest(self, use: _Use, why: str) -> None:
        if self._resting.get(use, (0, ""))[1] != why:
            log.warning("rendering without %s for %s: %s", *use, why)
        self._resting[use] = self.clock() + _REST_S, why


def _suits(model: ServedModel, call: Call) -> bool:
    """A service's context length is its own, so whatever depends on one is rendered here."""
    if call.prefix is not None or call.reply.return_assistant_tokens_mask:
        return False  # A service of an older release would ignore these, under the same digest.
    if model.renderer.image_processor and any(inline_images(call.prompts[0])):
        return False  # The worker needs the files, and sending them costs more than reading them.
    context = model.renderer.max_model_len or math.inf
    return not call.trims_history and all(
        (not isinstance(prompt, Completion) or isinstance(prompt.prompt, str))
        and (prompt.truncation is None or 0 < prompt.truncation.keep <= context)
        for prompt in call.prompts
    )


def _without_context(rendered: Rendered) -> Rendered:
    """The route fits `max_tokens` to the router's context, and says so itself."""
    warnings = tuple(w for w in rendered.warnings if w.code != "max_tokens_lowered")
    return dataclasses.replace(rendered, warnings=warnings)
