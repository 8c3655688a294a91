"""Takes prompts from a pool of render services, and from the router's own renderer failing that."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable, Sequence

import orjson
from xxhash import xxh3_64_intdigest

from render_serve.api.context import current_trace
from render_serve.api.prompts import PromptSource, RenderJob
from render_serve.protocol.conversation import Completion, Prompt
from render_serve.protocol.rendered import Rendered
from render_serve.render import budget
from render_serve.render.dialects.render_reply import DATE_HEADER, IDS_HEADER, read_render_reply
from render_serve.render.dialects.table import DIALECTS
from render_serve.render.renderer import Renderer, utc_today
from render_serve.router import metrics
from render_serve.router.transport import Transport, WorkerFault

log = logging.getLogger(__name__)

_REST_S = 5.0  # How long a service is left alone after it failed.
_KEY_CHARS = 2048


def conversation_key(prompt: Prompt) -> int:
    """The same for every turn of a conversation: it stands for the first thing the user said."""
    if isinstance(prompt, Completion):
        opening = str(prompt.prompt[:_KEY_CHARS])
    else:
        opening = str(next((m.content for m in prompt.messages if m.role == "user"), ""))
    return xxh3_64_intdigest(opening.encode("utf-8", "surrogatepass"))


class RemotePrompts:
    def __init__(
        self,
        urls: Sequence[str],
        renderer: Renderer,
        local: PromptSource,
        transport: Transport,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._urls = urls
        self._renderer = renderer
        self._local = local
        self._transport = transport
        self._clock = clock
        self._resting: dict[str, tuple[float, str]] = {}  # Until when, and why.

    async def render(self, job: RenderJob) -> list[Rendered]:
        if not self._suits(job):
            return await self._local.render(job)
        now, key = self._clock(), conversation_key(job.call.prompts[0])
        awake = [url for url in self._urls if self._resting.get(url, (now,))[0] <= now]
        result, rendered = "unavailable", None
        if awake:
            # Rendezvous hashing: when a service goes, only its own conversations move.
            url = max(awake, key=lambda url: xxh3_64_intdigest(url.encode(), key))
            if url in self._resting:  # One request finds out, as it may wait out a timeout.
                self._rest(url, self._resting[url][1])
            result, rendered = await self._ask(url, job)
            if result in ("ok", "refused"):
                self._resting.pop(url, None)
        metrics.REMOTE_RENDERS.labels(result).inc()
        return rendered or await self._local.render(job)

    def _suits(self, job: RenderJob) -> bool:
        """A service's context length is its own, so whatever depends on one is rendered here."""
        call, context = job.call, self._renderer.max_model_len or math.inf
        if job.path not in DIALECTS or not job.check_length or call.trims_history:
            return False
        return bool(call.prompts) and all(
            (not isinstance(prompt, Completion) or isinstance(prompt.prompt, str))
            and (prompt.truncation is None or 0 < prompt.truncation.keep <= context)
            for prompt in call.prompts
        )

    async def _ask(self, url: str, job: RenderJob) -> tuple[str, list[Rendered] | None]:
        date = job.date or utc_today()
        headers = {**current_trace(), DATE_HEADER: date.isoformat(), IDS_HEADER: "base64"}
        try:
            status, data = await self._transport.fetch(f"{url}{job.path}/render", job.body, headers)
            if status in (400, 413):  # Limits may differ, and it is the router's that count.
                return "refused", None
            if status != 200:
                raise WorkerFault("failed", "", status)
            if len(job.call.prompts) > 1 and budget.json_cost(data) > budget.left():
                return "refused", None  # It repeats the settings for each prompt.
            reply = orjson.loads(data)
            items = reply if isinstance(reply, list) else [reply]
            if len(items) != len(job.call.prompts) or not all(type(i) is dict for i in items):
                raise ValueError("it has the wrong shape")
            rendered = [read_render_reply(item) for item in items]
        except (WorkerFault, ValueError) as error:
            why = error.summary if isinstance(error, WorkerFault) else f"a bad reply: {error}"
            self._rest(url, why)
            return "failed", None
        digests, limit = {item.fingerprint for item in rendered}, self._renderer.max_model_len
        if None in digests or (limit and any(len(item.ids) >= limit for item in rendered)):
            return "refused", None
        if not all(self._renderer.fingerprint.accepts(digest or "") for digest in digests):
            metrics.MISMATCHES.labels("render_service").inc()
            self._rest(url, "it has another fingerprint; `render-serve diff` shows how")
            return "mismatch", None
        return "ok", [_without_context(item) for item in rendered]

    def _rest(self, url: str, why: str) -> None:
        if self._resting.get(url, (0, ""))[1] != why:
            log.warning("rendering without %s: %s", url, why)
        self._resting[url] = self._clock() + _REST_S, why


def _without_context(rendered: Rendered) -> Rendered:
    """The route fits `max_tokens` to the router's context, and says so itself."""
    warnings = tuple(w for w in rendered.warnings if w.code != "max_tokens_lowered")
    return dataclasses.replace(rendered, warnings=warnings)
